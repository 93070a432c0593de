"""The one migration of a stored study to the present format. It is applied on reading, and stored before any write."""

import math
from pathlib import Path
from typing import Any

import optuna
from scipy.special import stdtr, stdtrit

from autotune.engine.install import Install
from autotune.search.cut import is_lossy
from autotune.search.problem import Problem
from autotune.study.storage.database import DATABASE, STUDY_NAME, storage_url, writing
from autotune.study.storage.optuna_trials import recorded, renumbered
from autotune.units import GIB
from autotune.writing import replacing

FORMAT = 3
Stored = dict[str, Any]


def current_attributes(study: optuna.Study) -> Stored:
    """The study's user attributes as the present format has them."""
    attributes = study.user_attrs
    if attributes["format"] == FORMAT:
        return attributes
    attributes = {"calibration" if name == "yardstick" else name: value for name, value in attributes.items()}
    # The answers of the old output check fit no question of today's, so the next run takes new ones.
    calibration = {name: value for name, value in attributes.get("calibration", {}).items() if name != "answers"}
    attributes["problem"] = attributes["problem"] | {"deployment": _deployment(attributes["problem"]["deployment"])}
    return attributes | {"calibration": calibration, "format": FORMAT, "progress": _progress(attributes, study)}


def migrate(old: optuna.Study, folder: Path) -> None:
    """Replace the database with a copy in the present format, in one step. Format 1 had text for every parameter."""
    with writing(folder), replacing(folder / DATABASE) as draft:
        attributes = current_attributes(old)
        storage = optuna.storages.RDBStorage(storage_url(draft, "rw"))
        new = optuna.create_study(storage=storage, study_name=STUDY_NAME, direction=old.direction)
        for name, value in attributes.items():
            new.set_user_attr(name, value)
        problem = Problem.model_validate(attributes["problem"])
        new.add_trials(renumbered(old, problem) if old.user_attrs["format"] == 1 else old.trials)
        storage.engine.dispose()


def _deployment(old: Stored) -> Stored:
    """The deployment, with what those releases assumed where a dry run now tells."""
    card: Stored = next(iter(old["gpus"]), {"name": "", "sm": 0, "total_bytes": 0})
    model, install = old["checkpoint"], Install.model_validate(old["install"])
    numbers = model.get("latent_size") if model.get("attention") == "mla" else None
    numbers = numbers or 2 * model.get("kv_heads", 0) * model.get("head_size", 0)
    model = model | {
        "mla": model.get("attention") == "mla",
        "cache": {"token_bytes": 2 * numbers * model.get("full_layers", 0)},
    }
    slow = "a100" in card["name"].lower() or (card["sm"] == 121 and install.is_from(30))
    seqs, tokens = (1024, 8192) if card["total_bytes"] >= 70 * GIB and not slow else (256 if card["sm"] else 128, 2048)
    tokens = 16384 if card["total_bytes"] >= 160 * GIB and install.is_from(35) else tokens
    factor = 2 if old["launch"].get("args", {}).get("performance-mode") == "throughput" else 1
    return {"default_seqs": seqs * factor, "default_tokens": tokens * factor} | old | {"checkpoint": model}


def _progress(attributes: Stored, study: optuna.Study) -> Stored:
    """The progress in the present format.

    Older ones had one finalist, and stored neither the due step nor the secrets.
    """
    old, launch = attributes["progress"], attributes["definition"]["launch"]
    needed = set(launch.get("withheld", ())) - set(launch.get("container", {}).get("passed_env", ()))
    progress: Stored = {"secrets": sorted(needed)} | old
    if not old.get("verdict"):
        return progress
    verdict = _verdict(old["verdict"], old.get("confirmed_from", 0), attributes, study)
    due = "search" if old.get("reopened") else "nothing"
    return progress | {"verdict": verdict, "finalists": verdict["findings"], "ended": verdict["ended"], "due": due}


def _verdict(old: Stored, since: int, attributes: Stored, study: optuna.Study) -> Stored:
    winner, finalist, gain = (old.get(name) for name in ("winner", "finalist", "gain"))
    verdict: Stored = {"ended": "exhausted", "findings": []} | old
    won = winner is not None and winner == finalist
    if "status" not in old:
        # In format 1, only a proved gain made the finalist the winner.
        no_gain = winner is not None and (gain["high"] < 1.05 if gain else verdict["ended"] == "exhausted")
        verdict["status"] = "proved" if won else "no_gain" if no_gain else "inconclusive"
    if finalist is None:
        return verdict
    trials = [trial for _, trial in recorded(study)]
    reference = next(trial for trial in trials if trial.score is not None)
    since = old.get("confirmed_from", 0 if "status" in old else since)
    finding = {"trial": finalist, "since": since, "safety": "safe" if gain else "unchecked"}
    verdict["findings"] = [finding | {"gain": gain and gain | {"chance": _chance(gain)}}]
    problem = Problem.model_validate(attributes["problem"])
    exact = [t for t in trials if not is_lossy(t.settings, problem.space.knobs, problem.deployment)]
    best = problem.objective.best(exact)
    lossless = old.get("lossless", best and best.number)
    if trials[finalist] not in exact and lossless not in (None, reference.number):
        boots = (boot for name, boot in attributes.items() if name.startswith("boot_"))
        safe = any(boot.get("confirms") == lossless and boot.get("stressed") for boot in boots)
        verdict["findings"][0] |= {"lossy": True, "rivals": [lossless]}
        verdict["findings"].append({"trial": lossless, "since": since, "safety": "safe" if safe else "unchecked"})
    return verdict | {"reason": ("limit" if reference.miss else "gain") if won else None}


def _chance(gain: Stored) -> float:
    """The chance that goes with a stored interval, whose t distribution had two degrees of freedom a pair."""
    if gain["low"] == gain["high"]:
        return float(gain["ratio"] > 1)
    freedom = 2 * max(gain["boots"], 1)
    error = math.log(gain["high"] / gain["ratio"]) / stdtrit(freedom, 0.975)
    return float(stdtr(freedom, math.log(gain["ratio"]) / error))
