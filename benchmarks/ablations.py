"""Take away each prior and each constant of the search in turn, and name the first simulated case that notices.

A number that has no neutral value, such as the time of a boot, is doubled. One that no case notices is a candidate for
deletion, unless it bounds the work on large inputs or serves a machine that the simulator lacks.
"""

import argparse
import importlib
import math
import multiprocessing
import pkgutil
import re
import sys

from autotune import priors

NOTICED = 0.02
"""A case notices a change of this share in one of its figures."""
_PACKAGES = ("autotune.search", "autotune.study.decisions", "autotune.study.stages")
_ONE_IS_NEUTRAL = re.compile(
    r"AFTER_|_CURED|_SERVES|CARRIES|UNDER_SLO|AT_THE_LIMIT|SIZE_FACTOR|IN_CACHE|LOADED_|_POWER|PREFILL_MOST|RESCALING"
    r"|CHANGE_PENALTY|MARGIN$|^_SLACK|TO_SPARE|^_CLOSE|ROOM_TO|_SAFE_SHARE"
)
_HAS_NO_NEUTRAL = re.compile(
    r"HALF_|PACE|_BATCH$|LENGTH_SCALE|OVERLAP|_NOISE|^BOOT_|^SLICE_|LEVEL|LOSING|SLOWEST|CACHED_|BEST_KERNEL|REQUESTS"
    r"|LONG_PROMPT|_ACCEPTED|BEAM|_USUAL|_SECONDS|PATIENCE|FIRST_USERS|_WANTED|_OUTPUT$|_BEFORE_"
)


def taken_away(name, value):
    if _ONE_IS_NEUTRAL.search(name):
        return 1
    if re.match(r"_?(MOST|RECENT|LARGEST|LONGEST)", name):
        return 4 * value
    return 2 * value if _HAS_NO_NEUTRAL.search(name) else 0 if isinstance(value, int) else 1e-9


def cases():
    """Each case's name, and a function that gives its figures."""
    from benchmarks import capacity_budgets, layouts, random_studies, retuning, simulated_depths, simulated_search

    def arrival(name, table):
        return lambda: [simulated_search.Contest(name, 120, table).arrival(simulated_search.GUIDED)]

    def drawn(seed):
        return lambda: map(random_studies.summary_row(seed, True).get, ("used", "exported"))

    def depth(own, machine):
        return lambda: simulated_depths.study(own, 900, machine, simulated_depths.LOADS[0], 120)

    found = {f"depth {own}": depth(own, simulated_depths.MACHINES[own // 2]) for own in (0, 2, 5)}
    found |= {f"random {seed}": drawn(seed) for seed in range(100, 110)}
    found |= {name: arrival(name, "rivals") for name in retuning.NAMES[2:]}
    found |= {f"contrary {name}": arrival(name, "contrary") for name in retuning.NAMES[2:4]}
    found["layouts"] = lambda: layouts.study("capacity", "starved cache", 4, "slow", 120)
    found["capacity"] = lambda: capacity_budgets.run_one(120)
    found["retuning"] = lambda: retuning.arrivals(retuning.NAMES[0], 120).values()
    return found


def _modules():
    packages = map(importlib.import_module, _PACKAGES)
    found = (each.name for top in packages for each in pkgutil.walk_packages(top.__path__, f"{top.__name__}."))
    return list(map(importlib.import_module, found))


def _baseline():
    """The figures of every case, and the constants as (module, name)."""
    constants = [
        (module.__name__, name)
        for module in _modules()
        for name, value in vars(module).items()
        if name.isupper() and type(value) in (int, float) and re.search(rf"^[A-Z_, ]*\b{name}\b", _source(module), re.M)
    ]
    return {name: list(case()) for name, case in cases().items()}, constants


def _source(module):
    return module.__loader__.get_source(module.__name__)


def _first_to_notice(module, name, expected):
    """It runs in a process of its own, since a prior may be read while the product is imported."""
    before = getattr(importlib.import_module(module), name)
    for each in [sys.modules[module], *(_modules() if module != priors.__name__ else ())]:
        if getattr(each, name, None) is before:
            setattr(each, name, taken_away(name, before))
    for label, case in cases().items():
        try:
            figures = list(case())
        except Exception as error:
            return f"{label}: {type(error).__name__}"
        for old, new in zip(expected[label], figures, strict=True):
            if not math.isclose(old or 0, new or 0, rel_tol=NOTICED):
                return f"{label}: {old or 0:.3g} to {new or 0:.3g}"
    return "unnoticed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the numbers to take away; by default all")
    asked = parser.parse_args().names
    for library in ("optuna", "scipy.special", "pydantic", "numpy"):
        importlib.import_module(library)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        expected, constants = pool.apply(_baseline)
        guesses = [(priors.__name__, name) for name, value in vars(priors).items() if isinstance(value, priors.Prior)]
        for module, name in (*guesses, *constants):
            if name in (asked or [name]):
                noticed = pool.apply(_first_to_notice, (module, name, expected))
                print(f"{module.rpartition('.')[2]}.{name}: {noticed}", flush=True)


if __name__ == "__main__":
    main()
