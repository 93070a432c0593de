"""A study's trials as JSON, a DataFrame and CSV."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.report.depths import speed_by_depth
from autotune.report.kernels import kernel_rows, profiled_sides, time_shares
from autotune.report.menu import menu
from autotune.report.result import Result
from autotune.report.sacrifices import sacrifices
from autotune.report.safety_text import quality_json, soak_json
from autotune.report.summary import summarize
from autotune.search.space import value_text
from autotune.units import format_budget

if TYPE_CHECKING:
    import pandas as pd

_NESTED = ("settings", "changes", "kernels", "capacity")


def as_json(result: Result, folder: Path) -> dict[str, Any]:
    trials = [result.describe(trial) for trial in result.history.trials]
    summary, verdict, deployment = summarize(result, folder), result.verdict, result.deployment
    best, lossless = result.best, result.best_lossless()
    boot_fields = {"number", "where", "gpus", "confirms", "served", "screened", "started", "boot_seconds", "seconds"}
    return {
        "objective": result.objective.name,
        "unit": result.objective.unit,
        "sampler": result.problem.sampler,
        "after": result.state.definition.after or None,
        "finished": result.finished,
        "verdict": verdict and verdict.status,
        "reason": verdict and verdict.reason,
        "summary": summary.headline,
        "baseline": trials[0] if trials else None,
        "reference": result.reference and trials[result.reference.number],
        "best": result.best and trials[result.best.number],
        "best_lossless": trials[lossless.number] if lossless and lossless is not result.reference else None,
        "candidate": result.candidate and trials[result.candidate.number],
        "finalists": [finding.model_dump(exclude={"since"}) for finding in verdict.findings] if verdict else [],
        "gain": verdict.gain.model_dump() if verdict and verdict.gain else None,
        "gives_up": [each._asdict() for each in sacrifices(result, best)] if best else [],
        "quality": quality_json(result.quality(best) if best else None),
        "soak": soak_json(result.soak(best) if best else None),
        "speed_by_depth": {
            name: [each._asdict() for each in speed_by_depth(result, trial)] if trial else []
            for name, trial in (("baseline", result.reference), ("best", best))
        },
        "menu": [trial.number for trial in menu(result)],
        "own_launch_fails_under": (death := result.own_death()) and death.traffic,
        "settling_budget": format_budget(verdict.settling_budget) if verdict and verdict.settling_budget else None,
        "untried": [left.model_dump() for left in verdict.untried] if verdict else [],
        "kernels": list(map(asdict, kernel_rows(result))),
        "time_shares": {name.split()[0]: time_shares(profile) for name, profile in profiled_sides(result).items()},
        "warnings": summary.warnings,
        "model": deployment.launch.model,
        "vllm": deployment.install.version,
        "image_id": deployment.install.image_id or None,
        "device": deployment.device if deployment.gpus else "cpu",
        "workload": str(result.state.workload),
        "seconds": result.state.progress.spent,
        "gpu_seconds": result.state.progress.gpu_seconds,
        "trials": trials,
        "boots": len(result.history.boots),
        "boot_details": [
            boot.model_dump(include=boot_fields)
            | {"cause": boot.failure and boot.failure.cause.value, "slices": len(boot.slices)}
            for boot in result.history.boots.values()
        ],
    }


def as_frame(result: Result) -> "pd.DataFrame":
    """One row a trial. Each knob has a column, which is empty where vLLM's default held."""
    import pandas as pd

    rows = []
    for described in map(result.describe, result.history.trials):
        row = {key: value for key, value in described.items() if key not in _NESTED}
        row |= {f"{layer}_kernel": name for layer, name in described["kernels"].items()}
        row |= {name: value_text(v) if isinstance(v, dict | list) else v for name, v in described["settings"].items()}
        rows.append(row | {"missed": " ".join(row["missed"])})
    return pd.DataFrame(rows).convert_dtypes()


def as_csv(frame: "pd.DataFrame") -> str:
    def inert(cell: Any) -> Any:
        """A spreadsheet would run text that starts like a formula."""
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    return frame.astype(object).map(inert).to_csv(index=False)
