"""The table of kernels, and where a step's time goes."""

from dataclasses import dataclass

from autotune.engine import knobs
from autotune.engine.gpu_time import FAMILIES
from autotune.engine.knobs import Settings
from autotune.report.result import Result
from autotune.report.verdict_text import score_text
from autotune.search.history import Profile, Trial, settings_key
from autotune.search.models.host_limit import busy_share, is_host_bound, profiles
from autotune.search.space import describe_settings
from autotune.search.survey import findings, kernels_in

KERNELS_NOTE = (
    "Predicted is by the GPU time of a few layers, against the kernels that the survey began with. "
    "Measured is the best whole boot with that kernel, whatever else it changed."
)
TIME_NOTE = "Shares of one profiled load, which is never scored. Sampling includes the output head."


@dataclass(frozen=True)
class KernelRow:
    kernel: Settings
    predicted: float | None
    """The predicted speed-up as a ratio, for a load that is GPU-bound."""
    trial: int | None
    refused: str | None


def kernel_rows(result: Result) -> list[KernelRow]:
    """Each kernel that the survey or a whole boot has tried, the most promising of each family first."""
    found, trials = findings(result.history, result.deployment.checkpoint), result.history.judged()
    booted = (kernel for trial in trials for kernel in _kernels_of(result, trial))
    kernels = {settings_key(kernel): kernel for kernel in [*(finding.kernel for finding in found.values()), *booted]}
    own = list(map(settings_key, _kernels_of(result, trials[0]))) if trials else []
    rows = []
    for key, kernel in kernels.items():
        having = [trial for trial in trials if kernel in _kernels_of(result, trial)]
        best, finding = result.objective.best(having), found.get(key)
        blamed = (t.failure for t in having if t.failure and set(t.failure.suspects) & set(kernel))
        failure = None if best else (finding and finding.failure) or next(blamed, None)
        how = "its slice failed" if finding and finding.failure and not finding.refused else "refused"
        row = KernelRow(
            kernel,
            predicted=1 / finding.gpu_time if finding and finding.gpu_time else None,
            trial=best.number if best else None,
            refused=f"{how} ({failure.cause}): {failure.evidence}" if failure else None,
        )
        rows += [row] * (key not in own and bool(finding or best or failure))
    return sorted(rows, key=lambda row: (list(row.kernel), -(row.predicted or 0)))


def kernel_table(result: Result) -> list[tuple[str, ...]]:
    """The table of kernels, with a heading unless it is empty."""

    def cells(row: KernelRow) -> tuple[str, ...]:
        changed = {name: v for name, v in row.kernel.items() if v != result.deployment.value({}, name)}
        measured = "" if row.trial is None else _score(result, result.history.trials[row.trial])
        predicted = f"{row.predicted:.2f}x" if row.predicted else ""
        return describe_settings(changed or row.kernel), predicted, measured or (row.refused or "").split(":")[0]

    rows = list(map(cells, kernel_rows(result)))
    return [("kernel", "predicted", "measured"), *rows] if rows else []


def time_shares(profile: Profile) -> dict[str, float]:
    scale = busy_share(profile) / sum(profile.gpu_seconds.values())
    return {family: seconds * scale for family, seconds in profile.gpu_seconds.items()} | {
        "idle": 1 - busy_share(profile)
    }


def profiled_sides(result: Result) -> dict[str, Profile]:
    """The profiles of the baseline and the winner, by label.

    For a trial that only plain boots have run, the nearest one with its kernels and CUDA graphs stands in.
    """
    reference, best, taken = result.reference, result.best, profiles(result.history)[::-1]

    def of(trial: Trial) -> Profile | None:
        def traits(other: Trial) -> object:
            return _kernels_of(result, other), bool(result.deployment.shape(other.settings).decode_graphs)

        alike = [profile for profile in taken if traits(result.history.trials[profile.trial]) == traits(trial)]
        return min(alike, key=lambda profile: abs(profile.trial - trial.number), default=None)

    sides = {"baseline": reference, "winner": best if best is not reference else None}
    found = {name: (trial, profile) for name, trial in sides.items() if trial and (profile := of(trial))}
    return {
        name if profile.trial == trial.number else f"{name} (as trial {profile.trial})": profile
        for name, (trial, profile) in found.items()
    }


def time_table(result: Result) -> list[tuple[str, ...]]:
    sides = {name: time_shares(profile) for name, profile in profiled_sides(result).items()}
    parts = [part for part in (*FAMILIES, "idle") if any(part in shares for shares in sides.values())]
    rows = [(part, *(f"{shares.get(part, 0):.0%}" for shares in sides.values())) for part in parts]
    return [("part of a step", *sides), *rows] if rows else []


def host_limit_remark(result: Result) -> str:
    taken = profiles(result.history)
    if not taken or not is_host_bound(profile := taken[-1]):
        return ""
    shape = result.deployment.shape(result.history.trials[profile.trial].settings)
    # Drafting is itself work for the host.
    more = " or more requests at once" if shape.drafter else ", more requests at once or speculation"
    cure = f"A faster CPU{more} would" if shape.decode_graphs else "CUDA graphs would"
    waited = f"in trial {profile.trial} the GPU waited for {1 - busy_share(profile):.0%} of the time"
    return f"The host is the limit: {waited}, so no kernel helps much. {cure}."


def _score(result: Result, trial: Trial) -> str:
    return f"{score_text(result.objective, result.figures(trial).score)} in trial {trial.number}"


def _kernels_of(result: Result, trial: Trial) -> list[Settings]:
    names = (name for name in result.problem.space.knobs if knobs.spec_of(name).family)
    return list(kernels_in({name: result.deployment.value(trial.settings, name) for name in names}).values())
