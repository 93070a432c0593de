"""From the options of `sweep` to its cells: a study for each model, launch file, vLLM, workload and objective."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import InputError
from autotune.search.objective import objective_class
from autotune.study.setup.spec import AXES, StudySpec, build_spec, read_study_file

MOST_CELLS = 64


class Planned(NamedTuple):
    """A cell as the options state it."""

    name: str
    """The name of its folder, made of what sets it apart from the others."""
    group: str
    """Its workload and objective. Cells of one group compete."""
    spec: StudySpec


def cells_of(options: dict[str, Any], file: Path | None = None) -> list[Planned]:
    """The cells, in the order in which their values were named. An option of `AXES` may be a list."""
    stored = read_study_file(file) if file else {}
    values = {axis: _listed(options[axis] if axis in options else stored.get(axis)) for axis in AXES}
    if "vllm" in options or "image" in options:
        values |= {axis: _listed(options.get(axis)) for axis in ("vllm", "image")}
    installs = [{axis: value} for axis in ("vllm", "image") for value in values.pop(axis)]
    axes = [[{axis: value} for value in listed] or [{}] for axis, listed in values.items()] + [installs or [{}]]
    points = [{k: v for part in parts for k, v in part.items()} for parts in itertools.product(*axes)]
    # The longest context does not depend on the workload.
    points = [p for p in points if _has_workload(p.get("objective")) or p.get("workload") == points[0].get("workload")]
    if len(points) > MOST_CELLS:
        raise InputError(f"These options make {len(points):,} studies, and the limit is {MOST_CELLS}. Name fewer.")
    varying = [axis for axis in AXES if len({str(point.get(axis)) for point in points}) > 1]
    shared = {name: value for name, value in options.items() if name not in AXES}
    names = _distinct(["-".join(_short(axis, p[axis]) for axis in varying if axis in p) or "study" for p in points])
    specs = (build_spec(shared | point, file, leave_out=AXES) for point in points)
    return [Planned(name, _group(spec), spec) for name, spec in zip(names, specs, strict=True)]


def _has_workload(objective: str | None) -> bool:
    try:
        return objective is None or objective_class(objective.strip().lower()).scores_workload
    except ValueError:
        return True  # `build_spec` names the mistake.


def _listed(value: Any) -> list[str]:
    listed = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return list(dict.fromkeys(map(str, listed)))


def _group(spec: StudySpec) -> str:
    if spec.workload and _has_workload(spec.objective):
        return f"{spec.objective} under the workload {os.path.relpath(spec.workload)}"
    return spec.objective


def _short(axis: str, value: str) -> str:
    parts = [part for part in Path(value).parts if part not in ("bin", "vllm", "/")] or [value]
    last = Path(parts[-1]).stem if axis in ("from_file", "workload") else parts[-1]
    return re.sub(r"[^a-z0-9.]+", "-", last.lower()).strip("-.")[:48] or axis


def _distinct(names: Sequence[str]) -> list[str]:
    return [name + f"-{names[: at + 1].count(name)}" * (names.count(name) > 1) for at, name in enumerate(names)]
