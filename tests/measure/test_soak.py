"""The soak finds each kind of late death, names the traffic, and holds nothing against a healthy server."""

import itertools
import json
from types import SimpleNamespace

import pytest

from autotune.engine.causes import Cause
from autotune.engine.endpoint import Endpoint
from autotune.measure import soak_text
from autotune.measure.soak import Kind, Plan, Round, Sent, Soak, default_seconds, run_soak
from autotune.measure.soak_rounds import send_round
from benchmarks.healthy_soaks import failure_of
from tests.rig import SMALL_LOAD
from tests.served import served, soak

LONG = ("--max-model-len", 32_768, "--kv-cache-memory-bytes", 70_000 * 2**17)
DRAFTS = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 4}')
HANDLES_ALL = Soak(handled=dict.fromkeys(Kind, "right"))
MIB = 2**20


@pytest.mark.parametrize(
    ("fault", "traffic"),
    [
        ("oom_on_growing_session", Kind.CONVERSATIONS),
        ("crash_on_fifth_turn", Kind.CONVERSATIONS),
        ("crash_on_depth", Kind.CONVERSATIONS),
        ("hang_on_two_agents", Kind.CONVERSATIONS),
        ("crash_on_mixed_batch", Kind.MIXED),
        ("oom_on_four_long", Kind.MIXED),
        ("leak_on_four_long", Kind.MIXED),
        ("crash_on_one_token_chunk", Kind.ODD),
        ("garble_on_draft_length", Kind.ODD),
        ("crash_on_cancel", Kind.CANCELLED),
        ("garble_on_full_pool", Kind.FULL_CACHE),
        ("crash_on_full_pool", Kind.FULL_CACHE),
        ("bad_tool", Kind.TOOLS),
        ("hang_on_structured", Kind.STRUCTURED),
        ("oom_on_image", Kind.IMAGES),
        ("oom_on_prompt_logprobs", Kind.LOGPROBS),
    ],
)
@pytest.mark.slow
def test_the_default_soak_finds_a_late_death(rig, fault, traffic):
    with served(rig, *LONG, *DRAFTS, fault=fault, patience=4 if "hang" in fault else 60) as endpoint:
        failure = soak(rig, endpoint, HANDLES_ALL, draft_depth=4).failure
    # A cancellation may be noticed only when the next round has begun.
    assert failure.traffic == traffic or (traffic, failure.traffic) == (Kind.CANCELLED, Kind.FULL_CACHE)
    assert (failure.cause is Cause.MEMORY_GROWTH) == ("leak" in fault)


@pytest.mark.slow
def test_a_healthy_server_gets_every_kind(rig):
    with served(rig, *LONG, fault="nothing_on_full_pool") as endpoint:
        done = soak(rig, endpoint, HANDLES_ALL)
    assert done.failure is None and done.handled == HANDLES_ALL.handled and not done.unreached


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_healthy_server_of_any_size_passes(rig, seed):
    assert failure_of(rig, seed) is None


def test_an_answer_that_runs_out_of_tokens_shows_nothing(rig):
    with served(rig, fault="thinks") as endpoint:
        done = soak(rig, endpoint, HANDLES_ALL)
    assert done.failure is None and "ran out of tokens" in done.unreached[Kind.TOOLS]


def scripted(answer, **plan):
    """A soak in which each round takes a second, and the kinds that it sent."""
    sent = []

    def send(order):
        sent.append(order.kind)
        return answer(order.kind)

    return run_soak(Plan(first=Round(context=99, seconds=1), **plan), send, lambda: len(sent)), sent


@pytest.mark.parametrize(
    ("baseline", "own", "fails"),
    [
        ("right", "wrong", True),
        ("right", "refused", True),
        ("right", "unsure", False),
        ("unsure", "wrong", False),
        ("wrong", "wrong", False),
        ("refused", "refused", False),
    ],
)
def test_a_feature_counts_only_where_the_baseline_handles_it(baseline, own, fails):
    theirs = Soak(handled=HANDLES_ALL.handled | {Kind.TOOLS: baseline})
    done, _ = scripted(lambda kind: Sent(handling=own if kind is Kind.TOOLS else "right"), baseline=theirs)
    assert bool(done.failure) == fails


def test_a_feature_that_killed_the_baseline_is_not_sent():
    done, sent = scripted(lambda _: Sent(), baseline=Soak(handled={Kind.TOOLS: "right"}))
    assert Kind.TOOLS in sent and Kind.LOGPROBS not in sent and "baseline" in done.unreached[Kind.LOGPROBS]


def test_an_allocator_that_warms_up_is_no_leak():
    free = itertools.chain(range(1880 * MIB, 1000 * MIB, -80 * MIB), itertools.repeat(1000 * MIB))
    done, sent = scripted(lambda _: Sent(free_bytes=next(free)))
    assert done.failure is None and done.free_bytes == 1000 * MIB and len(sent) > len(Kind)


def test_the_length_of_a_soak():
    assert scripted(lambda _: Sent())[1] == list(Kind)
    assert len(scripted(lambda _: Sent(), least_seconds=30)[1]) == 30
    cut, sent = scripted(lambda _: Sent(), most_seconds=2)
    assert len(sent) == 2 and cut.unreached.keys() == set(Kind) - set(sent)
    assert (default_seconds(1200), default_seconds(8 * 3600)) == (60, 600)


@pytest.mark.slow
def test_bench_soaks_only_when_asked(rig):
    with served(rig, fault="oom_on_four_long") as endpoint:
        words = ["bench", "--url", endpoint.url, *SMALL_LOAD]
        assert json.loads(rig.call(*words, "--json").stdout)["soak"] is None
        assert "failed under long and short prompts at once" in rig.call(*words, "--soak", "1m", code=1).stdout


def test_a_short_soak_follows_a_leak_to_its_end():
    free = itertools.count(9000 * MIB, -64 * MIB)
    done, _ = scripted(lambda _: Sent(free_bytes=next(free)), least_seconds=12, most_seconds=12)
    assert done.failure.cause is Cause.MEMORY_GROWTH


@pytest.mark.parametrize("damage", [" x7#q zzk", " blue yellow!!!!!!!!!!"])
@pytest.mark.parametrize(("baseline", "fails"), [("right", True), ("as odd", False), ("shorter", False)])
def test_long_prompts_that_are_always_garbled_count_where_the_baseline_answers_them(rig, damage, baseline, fails):
    def soaked(garbles, context, theirs=None):
        def stream(_, body):
            text = damage if garbles and len(body["prompt"]) > 2048 else " blue yellow black white"
            yield from ({}, {"text": text})

        endpoint.stream = stream
        plan = Plan(first=Round(context=context, seconds=60), kinds=[Kind.CONVERSATIONS], baseline=theirs)
        return run_soak(plan, lambda order: send_round(endpoint, order), itertools.count().__next__)

    with served(rig) as endpoint:
        theirs = soaked(baseline == "as odd", 2048 if baseline == "shorter" else 4096)
        assert not theirs.failure and bool(soaked(True, 4096, theirs).failure) == fails


def test_the_speed_of_reading_is_timed_to_the_first_token(rig, monkeypatch):
    stream = Endpoint.stream
    now = [0.0]

    def ticking(*arguments):
        for event in stream(*arguments):
            now[0] += bool(event)  # A server takes the request at once.
            yield event

    with served(rig, *LONG) as endpoint:
        monkeypatch.setattr(Endpoint, "stream", ticking)
        monkeypatch.setattr(soak_text, "time", SimpleNamespace(monotonic=lambda: now[0]))
        monkeypatch.setattr(soak_text, "all_at_once", lambda calls: [call() for call in calls])
        sent = send_round(endpoint, Round(context=6013, seconds=1e6))
    assert sent.reading_speed == 1000 and endpoint.answers >= sent.requests == 12
