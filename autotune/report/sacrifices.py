"""What a launch gives up against the user's own, to be set beside its gain."""

from typing import NamedTuple

from autotune.engine import knobs
from autotune.report.depths import decodes_slower, much_slower
from autotune.report.result import Result
from autotune.report.safety_text import kl_text
from autotune.search.headroom import highest_share, kept_free
from autotune.search.history import Trial
from autotune.units import GIB, format_figure

_NOISE = 1.1
"""A speed or a latency must be worse by this ratio, or the noise between boots could explain it."""
_LEAST_MEMORY = GIB / 4
_STREAM, _FIRST_TOKEN = "speed of each request", "first-token time"


class Sacrifice(NamedTuple):
    what: str
    baseline: float
    launch: float
    text: str


def sacrifices(result: Result, trial: Trial) -> list[Sacrifice]:
    if (reference := result.reference) is None or not trial.settings or trial.score is None:
        return []
    before, after, found = result.figures(reference), result.figures(trial), []

    def note(what: str, old: float | None, new: float | None, unit: str, worse_by: float = 1) -> None:
        """List a figure if it is worse. `worse_by` is the least ratio of old to new, below 1 where less is better."""
        if old and new and (old > new * worse_by if worse_by >= 1 else old < new * worse_by):
            shown = (f"{figure:,}" if isinstance(figure, int) else format_figure(figure) for figure in (old, new))
            found.append(Sacrifice(what, old, new, f"{what} ({' to '.join(shown)}{unit})"))

    if result.lossy(trial) and (quality := result.quality(trial)) and (worst := quality.worst):
        lost = f"KL divergence {kl_text(worst.kl)}; {worst.same_top:.0%} of its likeliest tokens stay the same"
        found.append(Sacrifice("quality", quality.noise, worst.kl, f"some precision ({lost})"))
    elif result.lossy(trial):
        found.append(Sacrifice("quality", 0, 0, "some precision (its effect on answers was not measured)"))
    theirs, ours = result.deployment.shape({}), result.deployment.shape(trial.settings)
    note("requests at once", theirs.admitted * theirs.engines, ours.admitted * ours.engines, "")
    if result.objective.scores_workload:
        note("throughput", before.throughput, after.throughput, " tok/s", _NOISE)
        if after.gpus > before.gpus:
            note("throughput for each GPU", before.throughput / before.gpus, after.throughput / after.gpus, " tok/s")
    note(_STREAM, before.stream_speed, after.stream_speed, " tok/s", _NOISE)
    note(_FIRST_TOKEN, before.ttft_p95_ms, after.ttft_p95_ms, " ms", 1 / _NOISE)
    if slower := much_slower(result, trial):
        own, deep = slower
        if decodes_slower(own, deep):
            note(f"speed at a depth of {deep.depth:,} tokens", own.tokens_per_second, deep.tokens_per_second, " tok/s")
        else:
            note(f"{_FIRST_TOKEN} at a depth of {deep.depth:,} tokens", own.ttft_ms, deep.ttft_ms, " ms", 1 / _NOISE)
    note(
        "context",
        theirs.length if reference.settings and result.objective.scores_workload else before.context,
        after.context,
        " tokens",
    )
    if before.free_bytes and after.free_bytes and before.free_bytes - after.free_bytes > _LEAST_MEMORY:
        note("free memory", before.free_bytes / GIB, after.free_bytes / GIB, " GiB")
    return found


def sacrifice_text(result: Result, trial: Trial) -> str:
    if result.reference is None or not trial.settings or trial.score is None:
        return ""
    found = sacrifices(result, trial)
    texts = [sacrifice.text for sacrifice in found]
    listed = " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))
    before, after = (result.figures(each).e2e_p95_ms for each in (result.reference, trial))
    # A request that streams more slowly may have waited far less for its turn.
    if any(sacrifice.what in (_STREAM, _FIRST_TOKEN) for sacrifice in found) and 0 < after * _NOISE < before:
        listed += f", but whole answers come sooner ({format_figure(before)} to {format_figure(after)} ms)"
    return f"It gives up {listed}." if listed else "It gives up nothing that was measured."


def headroom_text(result: Result, trial: Trial) -> str:
    """The context that the default headroom costs a study for the longest one. Empty if it costs none."""
    problem, shape = result.problem, result.deployment.shape(trial.settings)
    facts, knob, context = result.facts(trial), problem.space.knobs.get(knobs.SHARE), trial.context or 0
    if problem.objective.scores_workload or problem.objective.headroom is not None or not knob or shape.kv_bytes:
        return ""
    kept, free = kept_free(problem, result.history), result.figures(trial).free_bytes or 0
    highest = max((share for share in knob.values if share and share <= highest_share(problem)), default=0)
    more = (highest - shape.share) * result.deployment.gpus[0].total_bytes if result.deployment.gpus else 0
    if not (kept and facts.kv_available_gib and free - more < kept):
        return ""
    longer = int(context * (1 + min(more, free) / (facts.kv_available_gib * GIB)))
    tokens = min(longer, result.deployment.checkpoint.max_length or longer) - context
    return (
        f"Leaving {kept / GIB:.1f} GiB of the GPU free, as your launch does, costs about {tokens:,} tokens of context. "
        "--headroom 0 takes them."
    ) * (tokens > 0)
