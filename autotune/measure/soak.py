"""The soak: which kinds of traffic a launch must survive, for how long, and what counts against it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import Literal

from pydantic import Field

from autotune.engine.causes import Cause, Failure
from autotune.record import Record

_SHARE_OF_STUDY, LONGEST_DEFAULT = 1 / 20, 600.0
_GROWTH, _GROWING_ROUNDS = 16 * 2**20, 5
"""Memory keeps growing if the same requests take this many bytes more in so many rounds on end. An allocator that is
only warming up takes nothing when they come again."""


class Kind(StrEnum):
    """The kinds of traffic, in the order in which they are sent."""

    CONVERSATIONS = "conversations that grow"
    MIXED = "long and short prompts at once"
    ODD = "prompts of odd lengths"
    CANCELLED = "cancelled requests"
    FULL_CACHE = "a cache filled to preemption"
    TOOLS = "streamed tool calls"
    STRUCTURED = "structured output"
    IMAGES = "images"
    LOGPROBS = "log-probabilities"


FEATURES = (Kind.TOOLS, Kind.STRUCTURED, Kind.IMAGES, Kind.LOGPROBS)
"""The kinds that count against a launch only where the baseline handles them. All others are plain text."""
Handling = Literal["refused", "wrong", "unsure", "right"]
"""What a server that lives made of a round. It is `unsure` if the answer ran out of tokens too soon to be judged."""

_UNJUDGED: dict[Handling, str] = {
    "refused": "the server refuses them",
    "wrong": "the answer was wrong, as the baseline's may be",
    "unsure": "the answer ran out of tokens, so only survival was judged",
    "right": "",
}


class Round(Record):
    """One kind of traffic, sent once, with what must be known of the server to size it."""

    kind: Kind = Kind.CONVERSATIONS
    seed: int = 0
    context: int
    capacity: int | None = None
    """The tokens that the KV cache holds."""
    seqs: int = 256
    step: int = 2048
    draft_depth: int = 0
    seconds: float
    """About the most time to spend on reading long prompts."""
    reading_speed: float = 0
    """Prompt tokens a second, as the first round found."""
    judges_text: bool = True
    """Whether the answers mean anything, which those of random weights do not."""
    sure_depth: int = 0
    """The length of prompt up to which the baseline never failed to continue the pattern."""


class Pattern(Record):
    """How a server continued the pattern in which the prompts end."""

    longest: int = 0
    """The longest prompt that it continued."""
    missed: bool = False
    """Whether it missed any, as a weak model may by itself."""

    def plus(self, other: "Pattern") -> "Pattern":
        return Pattern(longest=max(self.longest, other.longest), missed=self.missed or other.missed)


class Sent(Record):
    """The result of a round."""

    handling: Handling = "right"
    evidence: str = ""
    failure: Failure | None = None
    """Why the server died or stalled."""
    requests: int = 0
    reading_speed: float = 0
    unreached: str = ""
    """What the round fell short of, such as a cache that was too large to fill."""
    free_bytes: int | None = None
    pattern: Pattern = Pattern()


class Soak(Record):
    """The result of a soak."""

    seconds: float = 0
    first_pass_seconds: float = 0
    requests: int = 0
    handled: dict[Kind, Handling] = Field(default_factory=dict)
    """The kinds that the server survived."""
    unreached: dict[Kind, str] = Field(default_factory=dict)
    free_bytes: int | None = None
    """The least GPU memory that was free."""
    first_pass_free_bytes: int | None = None
    """The same until each kind had been sent once."""
    pattern: Pattern = Pattern()
    failure: Failure | None = None

    @property
    def died_of_feature(self) -> bool:
        return self.failure is not None and self.failure.traffic in FEATURES


class Plan(Record):
    """What to send in a soak, and for how long."""

    first: Round
    kinds: tuple[Kind, ...] = tuple(Kind)
    """The kinds to send: usually all plain text, and the features that the launch offers."""
    baseline: Soak | None = None
    """The soak that decides which features count. None if this is that soak, in which only a death does."""
    free_bytes: int | None = None
    """The least GPU memory that was free under the loads before it."""
    least_seconds: float = 0
    most_seconds: float = LONGEST_DEFAULT


def default_seconds(study_seconds: float) -> float:
    return min(_SHARE_OF_STUDY * study_seconds, LONGEST_DEFAULT)


def run_soak(plan: Plan, send: Callable[[Round], Sent], clock: Callable[[], float]) -> Soak:
    return _Soaking(plan, send, clock).run()


class _Soaking:
    def __init__(self, plan: Plan, send: Callable[[Round], Sent], clock: Callable[[], float]) -> None:
        self._plan, self._send, self._clock, self._began = plan, send, clock, clock()
        theirs = plan.baseline.pattern if plan.baseline else Pattern()
        self._soak = Soak(free_bytes=plan.free_bytes)
        self._round = plan.first.but(sure_depth=0 if theirs.missed else theirs.longest)
        self._growing: dict[Kind, list[int]] = defaultdict(list)
        """For each kind, the memory that each of its latest rounds took, as long as each took some."""
        self._seeds: dict[Kind, int] = {}
        self._free: int | None = None

    def run(self) -> Soak:
        plan = self._plan
        offered = [kind for kind in Kind if kind in plan.kinds]
        kinds = [k for k in offered if k not in FEATURES or plan.baseline is None or k in plan.baseline.handled]
        for number, kind in enumerate(self._schedule(kinds)):
            if self._soak.failure:
                break
            self._run_round(kind, number)
            if number < len(kinds):
                self._soak = self._soak.but(
                    first_pass_seconds=self._elapsed(), first_pass_free_bytes=self._soak.free_bytes
                )
        unsent = (kind for kind in offered if kind not in self._soak.handled and not self._soak.failure)
        why = {k: "the time ran out" if k in kinds else "the baseline has not been seen to handle them" for k in unsent}
        return self._soak.but(seconds=self._elapsed(), unreached=self._soak.unreached | why)

    def _schedule(self, kinds: list[Kind]) -> Iterator[Kind]:
        """The kinds to send: each once, all in turn until the time is up, then those that keep taking memory."""
        yield from itertools.takewhile(lambda _: self._elapsed() < self._plan.most_seconds, kinds)
        yield from itertools.takewhile(lambda _: self._elapsed() < self._plan.least_seconds, itertools.cycle(kinds))
        for kind in kinds:
            while self._growing[kind]:
                yield kind

    def _run_round(self, kind: Kind, number: int) -> None:
        # A kind that took memory comes again with the same lengths.
        seed = self._seeds[kind] = self._seeds[kind] if self._growing[kind] else self._round.seed + number
        sent, soak = self._send(self._round.but(kind=kind, seed=seed)), self._soak
        self._round = self._round.but(reading_speed=self._round.reading_speed or sent.reading_speed)
        taken = self._free - sent.free_bytes if self._free is not None and sent.free_bytes is not None else 0
        self._growing[kind], self._free = [*self._growing[kind], taken] * (taken >= _GROWTH), sent.free_bytes
        if failure := sent.failure or self._fault(kind, sent):
            self._soak = soak.but(failure=failure.but(traffic=kind))
            return
        short = sent.unreached or _UNJUDGED[sent.handling] * (self._round.judges_text or sent.handling == "refused")
        self._soak = soak.but(
            requests=soak.requests + sent.requests,
            pattern=soak.pattern.plus(sent.pattern),
            handled={kind: sent.handling} | soak.handled,
            unreached=soak.unreached | ({kind: short} if short and kind not in soak.handled else {}),
            free_bytes=min((free for free in (soak.free_bytes, sent.free_bytes) if free is not None), default=None),
        )

    def _fault(self, kind: Kind, sent: Sent) -> Failure | None:
        """What counts against a server that has lived through a round."""
        if len(taken := self._growing[kind]) >= _GROWING_ROUNDS:
            evidence = (
                f"The same requests took more GPU memory {len(taken)} times on end, {sum(taken) >> 20} MiB in all."
            )
            return Failure(cause=Cause.MEMORY_GROWTH, evidence=evidence)
        baseline = self._plan.baseline.handled if self._plan.baseline else {}
        expected = baseline.get(kind, "refused") if kind in FEATURES else "right"
        if sent.handling == "refused" and expected != "refused":
            return Failure(cause=Cause.REQUEST_FAILED, evidence=sent.evidence)
        if sent.handling == "wrong" and expected == "right":
            return Failure(cause=Cause.WRONG_OUTPUT, evidence=sent.evidence)
        return None

    def _elapsed(self) -> float:
        return self._clock() - self._began
