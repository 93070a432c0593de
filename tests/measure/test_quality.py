"""The measure of quality tells drift from damage, at depth and in both directions."""

import math

import pytest

from autotune.measure.exam import Answers, Exam, take_exam
from autotune.measure.passages import Passage, Question, Step
from autotune.measure.quality import (
    Divergence,
    Quality,
    kl_divergence,
    measure_quality,
    why_diverged,
    why_forgetful,
    why_garbled,
)
from autotune.measure.rows import Row
from tests.served import served

DEEP = Exam(context=2048, depth=2048)
PART = Divergence(kind="deep", depth=2048, tokens=500, kl=0, kl_margin=0, kl_p99=0, same_top=1, garbled=0)


def answers_of(rig, exam, *flags, fault=""):
    with served(rig, *flags, fault=fault) as endpoint:
        return take_exam(endpoint, exam)


def passage(truths, fact=()):
    """A question for each of these chances, which the server gives to the true token. The rest goes to one other."""
    steps = [Step(token=1 if p >= 0.5 else 2, top={1: math.log(p), 2: math.log(1 - p)}) for p in truths]
    question = Question(cut=1, steps=1, tail=fact, fact=fact)
    return Answers(passages=[Passage(kind="deep", text=(0, 1), questions=[question] * len(steps), replies=zip(steps))])


def test_kl_is_exact_for_whole_lists_and_large_for_lists_that_share_nothing():
    half, tenth, most = math.log(0.5), math.log(0.1), math.log(0.9)
    assert kl_divergence({1: half, 2: half}, {1: most, 2: tenth}) == pytest.approx(math.log(5 / 3), abs=1e-4)
    assert kl_divergence({1: half, 2: tenth}, {1: half, 2: tenth}) == pytest.approx(0)
    assert kl_divergence({1: most, 2: -4}, {3: most, 4: -9}) > 5


def test_a_change_that_is_not_lossy_may_diverge_for_the_better():
    better, worse = (measure_quality(passage([0.7] * 20), passage([p] * 20)) for p in (0.95, 0.4))
    assert better.worst.kl > 0.05 and not why_diverged(better, 0.05, lossy=False)
    assert "--max-kl" in why_diverged(better, 0.05, lossy=True)
    assert "predicts real text worse" in why_diverged(worse, 0.05, lossy=False)


@pytest.mark.parametrize(
    ("loss", "margin", "refused"), [(0.01, 0.02, False), (0.03, 0.02, True), (0.01, 0.2, True), (None, 0, True)]
)
def test_only_a_loss_that_is_known_to_be_small_excuses_a_divergence(loss, margin, refused):
    part = PART.but(kl=0.08, loss=loss, loss_margin=margin)
    assert bool(why_diverged(Quality(divergences=[part]), 0.05, lossy=False)) == refused


@pytest.mark.parametrize(
    ("garbled", "max_kl", "loss", "refused"),
    [(1, 0.05, 0, True), (1, 0.2, 0, False), (9, 0.2, 0, True), (9, 0.05, -0.3, False)],
)
def test_garbled_tokens_count_unless_the_user_allows_a_few_or_the_baseline_is_the_worse(garbled, max_kl, loss, refused):
    part = PART.but(garbled=garbled, loss=loss)
    assert ("garbled" in why_diverged(Quality(divergences=[part]), max_kl, lossy=False)) == refused


def test_text_that_is_not_predicted_and_logits_are_no_answers():
    near = Passage(kind="near", text=(0, 1), questions=[Question(cut=1, steps=1)] * 8)

    def listing(top):
        return why_garbled(Answers(passages=[near.but(replies=[(Step(token=min(top), top=top),)] * 8)]))

    assert not listing({1: -0.1}) and "plain English" in listing({5: -0.1}) and "logits" in listing({1: 7})


def test_the_limit_lies_beyond_the_noise_of_the_baseline():
    steady, moved = passage([0.7] * 20), passage([0.52] * 20)
    noisy = steady.but(repeats=passage([0.55] * 20).passages)
    assert why_diverged(measure_quality(steady, moved), 0.05, lossy=True)
    assert not why_diverged(measure_quality(noisy, moved), 0.05, lossy=True)


@pytest.mark.parametrize(("forgotten", "unsafe"), [(0, False), (3, False), (10, True)])
def test_recall_must_be_lost_surely(forgotten, unsafe):
    own = passage([0.1] * forgotten + [0.9] * (32 - forgotten), fact=(1,))
    assert bool(why_forgetful(measure_quality(passage([0.9] * 32, fact=(1,)), own))) == unsafe


@pytest.mark.slow
def test_damage_at_depth_or_in_decoding_is_refused(rig):
    rig.env["FAKE_KL"] = '{"fp8": 0.1}'
    reference = answers_of(rig, DEEP.but(is_reference=True))
    again, quick = DEEP.but(like=reference), Exam(context=2048, like=reference)

    def quality(exam, *flags, **fault):
        return measure_quality(reference, answers_of(rig, exam, *flags, **fault))

    same = quality(again)
    assert same.depth > 1950 and same.worst.kl == 0 and same.recalls[0].share == 1 and not why_garbled(reference)
    assert why_forgetful(quality(again, fault="short_window"))
    assert "garbled" in why_diverged(quality(quick, fault="garbage_decode"), 0.05, lossy=False, only_if_sure=True)
    assert not why_diverged(quality(quick, "--kv-cache-dtype", "fp8"), 0.05, lossy=True, only_if_sure=True)
    assert "at a depth of 2,0" in why_diverged(quality(again, "--kv-cache-dtype", "fp8"), 0.05, lossy=True)


def test_the_questions_use_the_template_and_own_requests_and_score_no_prompt(rig):
    rows = [Row(body={"messages": [{"role": "user", "content": f"My question {number}"}]}) for number in range(4)]
    exam = Exam(context=4096, depth=1024, rows=rows, is_reference=True)
    with served(rig, fault="oom_on_prompt_logprobs") as endpoint:
        reference = take_exam(endpoint, exam)
        template = endpoint.tokenize("'role': 'user',")[1]
        deeper = take_exam(endpoint, Exam(context=4096, depth=4096, like=reference))
    near, own, deep = reference.passages
    assert (own.kind, len(own.replies)) == ("own", 4) and template in near.text[:8] and template in deep.text[:8]
    quality = measure_quality(reference, deeper)
    assert quality.depth <= 1024 and [recall.baseline for recall in quality.recalls] == [1, None]


def test_a_slow_server_gets_few_questions_at_the_full_depth(rig):
    answers = answers_of(rig, DEEP.but(is_reference=True, seconds=0))
    assert 8 <= len(answers.passages[-1].replies) < 64 and answers.passages[-1].depth > 1950


@pytest.mark.parametrize(("deep_kl", "passes"), [(0.045, True), (0.001, False)])
def test_own_requests_are_excused_only_by_text_that_diverges_too(deep_kl, passes):
    deep = Divergence(kind="deep", depth=9, tokens=99, kl=deep_kl, kl_margin=0, kl_p99=1, same_top=1, loss=-deep_kl)
    quality = Quality(divergences=[deep, deep.but(kind="own", kl=0.06, loss=None)])
    assert (not why_diverged(quality, 0.05, lossy=False)) == passes
