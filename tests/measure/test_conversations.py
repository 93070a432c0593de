"""Conversations that grow, and agents' transcripts, checked at a server that keeps what it gets."""

import itertools
import json

import pytest

from autotune.errors import InputError
from autotune.measure.capacity import CapacitySearch
from autotune.measure.conversations import MEAN_PAUSE, Agent, Corpus
from autotune.measure.request_file import read_requests
from autotune.measure.sizing import fit_context
from autotune.measure.slo import Slo
from autotune.study.setup.definition import define, workload_of
from autotune.study.setup.spec import StudySpec
from tests.measure.test_traffic import CASES, EXPECTED, lines, received, saved, url  # noqa: F401

SMALL = ["--prompt-tokens", "200", "--turn-tokens", "100", "--output-tokens", "8", "--turns", "6", "--concurrency", "2"]
CORPUS = Corpus.of(100_000, lambda text: len(text) // 4)
TOOL_USE = {"type": "tool_use", "id": "t1", "name": "bash", "input": {"command": "ls"}}
EVENTS = [
    {"type": "summary", "summary": "Counting files"},
    {"type": "user", "sessionId": "a", "message": {"role": "user", "content": "Count the files."}},
    {"type": "assistant", "sessionId": "a", "message": {"role": "assistant", "content": [{"type": "thinking"}]}},
    {
        "type": "assistant",
        "sessionId": "a",
        "message": {"role": "assistant", "content": [TOOL_USE], "usage": {"output_tokens": 21}},
    },
    {"type": "user", "sessionId": "a", "isSidechain": True, "message": {"role": "user", "content": "Look."}},
    {
        "type": "user",
        "sessionId": "a",
        "message": {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": "a b"}]},
    },
    {"type": "assistant", "sessionId": "a", "message": {"role": "assistant", "content": "There are two files."}},
]


def coding(whole=False, **options):
    return workload_of(StudySpec(workload="coding", **options), [], whole_file=whole)


def letters(body):
    return sum(len(message["content"]) for message in body["messages"])


def test_the_preset_has_the_shape_of_public_traces():
    workload = coding()
    assert (workload.depth_at(0), workload.depth_at(32) // 1000) == (12_288, 83)
    assert 0.94 < 1 - workload.mean_read / workload.mean_prompt < 0.96
    assert coding(prompt_tokens="1K-2k", turn_tokens="1.5K", shared_prefix="0.5K").shared_tokens == 512


@pytest.mark.parametrize("agents", [1, 4, 9])
def test_a_short_load_has_the_depth_and_the_new_tokens_of_whole_conversations(agents):
    def means(workload):
        depths, new = [], []
        for lane in range(agents):
            agent = Agent(workload, CORPUS, 1, lane)
            cached = letters(filling) if (filling := agent.filling()) else 4 * workload.shared_tokens
            for _ in range(workload.requests // agents):
                depths.append(depth := letters(agent.request()))
                new.append(depth - cached)
                agent.answered("x" * 4 * 352, depth // 4, 352)
                cached = depth + 4 * 352
        return sum(depths) / len(depths) / 4, sum(new) / len(new) / 4

    short, whole = coding(concurrency=agents, requests=2 * agents), coding(whole=True, concurrency=agents)
    assert means(short) == pytest.approx(means(whole), rel=0.04)
    assert means(whole) == pytest.approx((whole.mean_prompt, whole.mean_read), rel=0.02)


def test_each_load_finds_its_history_cached_and_its_turns_new():
    one, other = (Agent(coding(), CORPUS, seed, 0) for seed in (1, 2))
    assert one.filling() == other.filling()
    first, second = one.request()["messages"], other.request()["messages"]
    assert first[:-1] == second[:-1] and first[-1]["content"][:8] != second[-1]["content"][:8]


def test_bench_plays_whole_conversations_with_the_servers_own_answers(rig, url):  # noqa: F811
    rig.call("bench", "--url", url, *SMALL, "--shared-prefix", "100")
    got = received(rig)
    assert sorted(len(body["messages"]) for body in got) == sorted([2, 4, 6, 8, 10, 12] * 2)
    one, other = [body["messages"] for body in got if len(body["messages"]) == 12]
    assert one[0] == other[0] and one[1] != other[1] and {m["content"] for m in one[2::2]} == {"a b" * 3}


@pytest.mark.slow
def test_a_study_times_a_few_turns_at_depth_and_shows_speed_by_depth(rig):
    rig.call("run", "model", "--out", "study", *SMALL, "--tune", "enforce-eager=true,false", "--", "--enforce-eager")
    study = rig.show()
    assert "2 agents in conversations of 6 turns" in study["workload"] and study["best"]["confirmed"]
    depths = {side: [each["depth"] for each in timed] for side, timed in study["speed_by_depth"].items()}
    assert depths == {"baseline": [256, 1024, 4096], "best": [256, 1024, 4096]}


def test_conversations_end_at_the_context_unless_their_turns_were_given():
    fitted = fit_context(coding(), 40_000, keep_lengths=True)
    assert 8 < fitted.turns < 33 and fitted.longest <= 40_000 and fitted.prompt_tokens == coding().prompt_tokens
    assert fit_context(coding(), 4096).longest <= 4096
    with pytest.raises(InputError, match="--turns"):
        fit_context(coding(turns=33), 40_000, keep_lengths=True)


def test_for_a_capacity_agents_pause():
    search = CapacitySearch(coding(), [Slo.parse("ttft_p50<=2s")], "users", thorough=False)
    agent = Agent(search.steady(8, 1), CORPUS, 0, 3)
    assert sum(map(agent.pause, range(1, 9))) == pytest.approx(8 * MEAN_PAUSE)
    assert not Agent(coding(), CORPUS, 0, 3).pause(1)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"turn_tokens": 100}, "needs later turns"),
        ({"workload": "coding", "rate": 2}, "--concurrency"),
        ({"shared_prefix": "1K"}, "below 512"),
        ({"workload": str(CASES / "transcript_as_message_array.json"), "turns": 3}, "in a file"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, said):
    with pytest.raises(InputError, match=said):
        define(StudySpec(model="m", **options))


def test_a_transcript_is_sent_as_its_growing_requests(rig, url):  # noqa: F811
    rig.call("bench", "--url", url, "--workload", path := CASES / "transcript_as_message_array.json")
    recorded, got = json.loads(path.read_text()), received(rig)
    assert [body["messages"] for body in got] == [recorded[:2], recorded[:4]]
    assert [body["max_tokens"] for body in got] == [4, 3]


def test_a_log_of_texts_and_microseconds_is_read():
    rows = read_requests(CASES / (name := "agent_input_output_microseconds.jsonl")).rows
    assert [row.body["prompt"] for row in rows] == EXPECTED[name]["first_user_messages"]
    assert [row.at for row in rows] == EXPECTED[name]["send_at_s"] and [row.max_tokens for row in rows] == [5, 5, 5]


def test_events_become_messages_with_their_tool_calls(saved):  # noqa: F811
    (row,) = read_requests(saved(lines(*EVENTS))).rows
    (turn,) = row.later_turns
    assert row.body["messages"] == [{"role": "user", "content": "Count the files."}] and row.answer_lengths == [21, 5]
    assert turn.messages[0]["tool_calls"][0]["function"] == {"name": "bash", "arguments": '{"command": "ls"}'}
    assert turn.messages[1] == {"role": "tool", "tool_call_id": "t1", "content": "a b"}


@pytest.mark.slow
def test_a_folder_is_a_workload_and_its_text_stays_out_of_what_is_shared(rig):
    (folder := rig.folder / "logs").mkdir()
    for name in "ab":
        turns = (
            [{"role": "user", "content": f"sesame {n} " * 20}, {"role": "assistant", "content": "ok " * 9}]
            for n in range(5)
        )
        (folder / f"{name}.json").write_text(json.dumps(list(itertools.chain(*turns))))
    (folder / "events.jsonl").write_text(lines(*EVENTS))
    (folder / "empty.jsonl").write_text(lines(EVENTS[0]))
    said = rig.call("run", "model", "--out", "study", "--workload", folder, "--trials", "1").stdout
    assert "3 own conversations" in said and "will hold text from" in said
    rig.call("report", "study")
    shared = [path.read_text() for path in (rig.folder / "study").iterdir() if path.suffix in (".html", ".sh", ".yaml")]
    assert len(shared) == 3 and not any("sesame" in text for text in [*shared, said, json.dumps(rig.show())])


def test_sessions_do_not_share_blocks(saved):  # noqa: F811
    session = {"block_size": 64, "requests": [{"t": 0, "in": 128, "out": 3, "hash_ids": [1, 2]}]}
    one, other = read_requests(saved(lines(session, session))).rows
    assert not set(one.blocks) & set(other.blocks) and one.block_tokens == 64


@pytest.mark.parametrize(("step", "seconds"), [(2, 2), (2500, None)])
def test_times_that_could_be_of_another_unit_are_refused(saved, step, seconds):  # noqa: F811
    path = saved(lines(*({"timestamp": number * step, "prompt": "hi"} for number in range(3))))
    if seconds:
        assert read_requests(path).rows[1].at == seconds
    else:
        with pytest.raises(InputError, match="timestamp_ms"):
            read_requests(path)
