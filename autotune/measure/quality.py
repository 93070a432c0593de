"""How far a server's answers are from the baseline's, and whether that is too far. docs/quality.md has the method."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit

from autotune.measure.exam import Answers
from autotune.measure.passages import Passage, Step
from autotune.record import Record

DEFAULT_MAX_KL = 0.05
LEAST_RECALL = 0.95
"""The share of the baseline's recall that a launch must keep."""
_LEAST_KNOWN = 0.15
"""A working model lists the true next token of plain prose about four times in five, and a broken one hardly ever."""
_TINY = 1e-6


class Divergence(Record):
    """How two servers differ on one passage, over the tokens that they decoded from the same text."""

    kind: Literal["near", "deep", "own"]
    depth: int
    tokens: int
    kl: float
    """The mean KL divergence from the baseline, in nats a token."""
    kl_margin: float
    kl_p99: float
    same_top: float
    """The share of the tokens at which both found the same one likeliest."""
    loss: float | None = None
    """How many nats a token more than the baseline it needs for the real text. None where no real text follows."""
    loss_margin: float = 0
    garbled: int = 0
    """The number of tokens at which neither server lists the other's choice."""


class Recall(Record):
    """The share of the tokens of facts from the start of a passage that a server repeats at its end."""

    depth: int
    facts: int
    share: float
    baseline: float | None = None
    """The baseline's share of the same facts. None beyond what the baseline was asked."""
    surely_lost: bool = False


class Quality(Record):
    """A server's answers against the baseline's."""

    divergences: tuple[Divergence, ...] = ()
    recalls: tuple[Recall, ...] = ()
    noise: float = 0
    """The baseline's KL divergence from itself under another batching."""

    @property
    def worst(self) -> Divergence | None:
        return max(self.divergences, key=lambda divergence: divergence.kl, default=None)

    @property
    def depth(self) -> int:
        """The depth to which the two were compared."""
        return max((divergence.depth for divergence in self.divergences), default=0)


class _Pair(NamedTuple):
    theirs: Step
    ours: Step
    truth: int | None


def why_garbled(answers: Answers) -> str:
    """Why these are not the answers of a working model, whatever the baseline says. Empty if they are."""
    if answers.error:
        return f"It gave no log-probabilities ({answers.error})"
    near = answers.passages[0]
    if any(sum(map(math.exp, np.minimum([*step.top.values()], 1))) > 1.05 for reply in near.replies for step in reply):
        return "It gave logits in place of log-probabilities"
    asked = [list(_pairs(near, near, number)) for number in range(len(near.replies))]
    read, decoded = [pairs[0] for pairs in asked if pairs], [pair for pairs in asked for pair in pairs[1:]]
    for pairs in (read, decoded):
        known = [pair.truth in pair.ours.top for pair in pairs if pair.truth is not None]
        if len(known) >= 8 and fmean(known) < _LEAST_KNOWN:
            return f"It cannot predict plain English: it listed the true next token {sum(known)} times in {len(known)}"
    return ""


def measure_quality(reference: Answers, answers: Answers) -> Quality:
    divergences, recalls = [], []
    for ours in answers.passages:
        asked_alike = (p for p in reference.passages if (p.text, p.questions[0]) == (ours.text, ours.questions[0]))
        theirs = next(asked_alike, None)
        divergences.append(theirs and _divergence(theirs, ours))
        recalls.append(_recall(theirs, ours))
    own = (_divergence(first, again) for first, again in zip(reference.passages, reference.repeats, strict=False))
    noise = [(divergence.kl, divergence.tokens) for divergence in own if divergence]
    return Quality(
        divergences=list(filter(None, divergences)),
        recalls=list(filter(None, recalls)),
        noise=fmean(*zip(*noise, strict=True)) if noise else 0,
    )


def why_diverged(quality: Quality, max_kl: float, lossy: bool, only_if_sure: bool = False) -> str:
    """Why the answers are too far from the baseline's. Empty if they are close enough.

    KL has no direction, so a launch that is not `lossy` may exceed the limit where it predicts real text no worse.
    """

    def exceeds(part: Divergence) -> bool:
        return not part.kl - part.kl_margin * only_if_sure - quality.noise <= max_kl

    def loss(part: Divergence, margins: float = 0) -> float:
        # The user's requests have no real text after them, so the passages that diverge too must speak for them.
        speaking = [part] if part.loss is not None else [p for p in quality.divergences if p.kl > part.kl / 4]
        known = (p.loss + p.loss_margin * (-1 if only_if_sure else margins) for p in speaking if p.loss is not None)
        return math.inf if lossy else max(known, default=math.inf)

    for part in quality.divergences:
        where = "on your requests" if part.kind == "own" else f"at a depth of {part.depth:,} tokens"
        # A large loss that the user allows may well turn one token in a hundred.
        if part.garbled > (max_kl > DEFAULT_MAX_KL) * part.tokens / 100 and not loss(part) < -max_kl:
            return f"Its answers are garbled {where}: {part.garbled} of {part.tokens} tokens are unlike the baseline's."
        # Damage costs real text as many nats as the KL, and a change for neither better nor worse costs none.
        # Too few tokens to tell those two apart are no excuse.
        if exceeds(part) and not (loss(part) < max_kl / 2 and loss(part, margins=0.5) < part.kl):
            worse = ", and it predicts real text worse" * (not lossy and part.loss is not None)
            return f"Its answers diverge by a KL of {part.kl:.2g} {where}{worse}. --max-kl allows {max_kl:g}."
    return ""


def why_forgetful(quality: Quality) -> str:
    """Why it recalls too little of what the baseline does. Empty if it may keep enough."""
    for recall in (recall for recall in quality.recalls if recall.surely_lost):
        return (
            f"At a depth of {recall.depth:,} tokens it recalls {recall.share:.0%} of earlier facts, and the baseline "
            f"{recall.baseline:.0%}."
        )
    return ""


def is_garbled(theirs: Step, ours: Step) -> bool:
    return theirs.token not in ours.top and ours.token not in theirs.top


def kl_divergence(theirs: dict[int, float], ours: dict[int, float]) -> float:
    """The least KL divergence of our distribution from theirs that the two lists of likeliest tokens allow."""
    shared = [(math.exp(theirs[token]), math.exp(ours[token])) for token in theirs.keys() & ours]
    p_rest, q_rest = (max(1 - sum(pair[side] for pair in shared), _TINY) for side in (0, 1))
    # A token that we do not list is no likelier than the last that we do.
    missing = [math.exp(theirs[token]) for token in theirs.keys() - ours]
    p_missing = min(sum(missing), p_rest)
    q_missing = min(q_rest * p_missing / p_rest, len(missing) * math.exp(min(ours.values())))
    parts = [*shared, (p_missing, q_missing), (p_rest - p_missing, q_rest - q_missing)]
    return max(sum(p * math.log(p / max(q, 1e-12)) for p, q in parts if p > _TINY), 0)


def _pairs(theirs: Passage, ours: Passage, number: int) -> Iterator[_Pair]:
    """The steps of two replies to one question, up to the first different token. After it their texts differ."""
    truth = list(theirs.truth(theirs.questions[number]))
    for expected, got in zip(theirs.replies[number], ours.replies[number], strict=False):
        yield _Pair(expected, got, truth[0] if truth else None)
        if expected.token != got.token:
            return
        truth = truth[1:] if truth[:1] == [got.token] else []


def _divergence(theirs: Passage, ours: Passage) -> Divergence | None:
    both = range(min(len(theirs.replies), len(ours.replies)))
    asked = [list(_pairs(theirs, ours, number)) for number in both if not theirs.questions[number].fact]
    if not (pairs := [pair for each in asked for pair in each]):
        return None
    kls = [[kl_divergence(pair.theirs.top, pair.ours.top) for pair in each] for each in asked]
    losses = [[_loss(pair) for pair in each if pair.truth is not None] for each in asked]
    (kl, kl_margin), (loss, loss_margin) = _pooled(kls), _pooled(losses) if any(losses) else (None, 0)
    return Divergence(
        kind=ours.kind,
        depth=ours.depth,
        tokens=len(pairs),
        kl=kl,
        kl_margin=kl_margin,
        kl_p99=np.percentile([value for each in kls for value in each], 99),
        same_top=fmean(pair.theirs.token == pair.ours.token for pair in pairs),
        loss=loss,
        loss_margin=loss_margin,
        garbled=sum(is_garbled(pair.theirs, pair.ours) for pair in pairs),
    )


def _loss(pair: _Pair) -> float:
    """Our extra surprise at the true token. One that a server does not list counts as the last that it does."""
    if pair.truth is None or pair.truth not in pair.theirs.top.keys() | pair.ours.top:
        return 0
    theirs, ours = (step.top.get(pair.truth, min(step.top.values())) for step in (pair.theirs, pair.ours))
    return theirs - max(ours, -30)


def _recall(theirs: Passage | None, ours: Passage) -> Recall | None:
    own, other = _recalled(ours), _recalled(theirs) if theirs else []
    if not other:
        return Recall(depth=ours.depth, facts=len(own), share=fmean(own)) if own else None
    own, other = own[: len(other)], other[: len(own)]
    surplus, margin = _pooled([[a - LEAST_RECALL * b] for a, b in zip(own, other, strict=True)])
    return Recall(
        depth=ours.depth, facts=len(own), share=fmean(own), baseline=fmean(other), surely_lost=surplus + margin < 0
    )


def _recalled(passage: Passage) -> list[float]:
    """For each fact that was asked for, the share of its tokens that came before the first wrong one."""
    shares = []
    for question, reply in zip(passage.questions, passage.replies, strict=False):
        if question.fact:
            right = [step.token == token for step, token in zip(reply, question.fact, strict=False)]
            shares.append([*right, False].index(False) / len(question.fact))
    return shares


def _pooled(groups: Sequence[Sequence[float]]) -> tuple[float, float]:
    """The mean of all values, and half its 95% interval. The values of one question count as one observation."""
    groups = [group for group in groups if group]
    count = sum(map(len, groups))
    mean = sum(map(sum, groups)) / count
    if len(groups) < 2:
        return mean, abs(mean)
    spread = stdev(sum(group) - mean * len(group) for group in groups)
    return mean, float(stdtrit(len(groups) - 1, 0.975)) * spread * math.sqrt(len(groups)) / count
