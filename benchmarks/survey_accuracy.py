"""What slices predict for each kernel, against the whole model's GPU time, at 4 users and at 64. It needs a GPU."""

import argparse
import contextlib
import itertools
import math
import shlex
import time
from statistics import fmean

from autotune.engine import knobs
from autotune.engine.slice_launch import slice_launch
from autotune.execution.worker import BootOrder, Load, SurveyOrder
from autotune.search.history import Boot, Proposal, Slice, settings_key
from autotune.search.space import describe_settings
from autotune.search.survey import findings_of, kernels_in
from autotune.study.run import plan_study
from autotune.study.setup.spec import StudySpec
from benchmarks.shared_card import SharedCard

LOADS = {4: (4, 512, 256), 64: (64, 512, 64)}
SLICE_CACHE, SLICE_BYTES = 2 * 2**30, 8 * 2**30


def kernels_by_family(state, left_out):
    problem, families = state.problem, {}
    names = {name: None for name in problem.space.knobs if knobs.spec_of(name).family}
    for family, own in kernels_in(names).items():
        listed = itertools.product(*(problem.choices(name, {}) for name in own))
        kernels = (problem.tidy(dict(zip(own, values, strict=True))) for values in listed)
        families[family] = [k for k in kernels if k and not any(word in describe_settings(k) for word in left_out)]
    return families


def predicted(card, problem, families, users):
    """For each kernel, its GPU time against that of the launch."""
    workload = problem.workload.burst(*LOADS[users])
    rows = itertools.zip_longest(*families.values(), fillvalue={})
    slices = [{}, *({name: value for kernel in row for name, value in kernel.items()} for row in rows)]
    launches = (slice_launch(problem.deployment, changes, users, workload.longest, SLICE_CACHE) for changes in slices)
    boots = [BootOrder(launch=it, gpus=problem.deployment.gpus, profile=True, import_ahead=True) for it in launches]
    began = time.monotonic()
    outcomes = card.worker.survey(SurveyOrder(boots=boots, workload=workload, gpu_bytes=SLICE_BYTES, time_left=400))
    print(f"{len(slices)} slices at {users} users took {time.monotonic() - began:.0f} s.")
    timed = [
        Slice(changes=c, gpu_seconds=o.gpu_seconds, failure=o.failure) for c, o in zip(slices, outcomes, strict=False)
    ]
    for model_slice in timed:
        shown = {family: round(1000 * seconds, 1) for family, seconds in model_slice.gpu_seconds.items()}
        print(f"  {describe_settings(model_slice.changes)}: {model_slice.failure or shown}", flush=True)
    boot = Boot(number=0, proposal=Proposal(settings={}, booted={}), slices=timed)
    return [found for found in findings_of(boot, problem.deployment.checkpoint) if found.gpu_time]


def first_choice(findings):
    best = {}
    for found in sorted(findings, key=lambda found: -found.gpu_time):
        best |= dict.fromkeys(kernels_in(found.kernel), found.kernel) if found.gpu_time < 1 else {}
    return {name: value for kernel in best.values() for name, value in kernel.items()}


def whole_model(card, problem, candidates):
    """The GPU seconds of each candidate, by the key of its settings and the users."""
    seconds = {}
    for first in range(0, len(candidates), card.slots):
        with card.serving(group := candidates[first : first + card.slots]) as workers:
            for (settings, worker), users in itertools.product(zip(group, workers, strict=True), LOADS):
                if hasattr(worker, "profile"):
                    workload = problem.workload.burst(*LOADS[users])
                    worker.measure(Load(workload=workload.warm_up(), seed=users))
                    profile = worker.profile(Load(workload=workload, seed=users + 1))
                    seconds[settings_key(settings), users] = sum(profile.values())
                else:
                    print(f"{describe_settings(settings)} does not boot: {worker.evidence}")
    return seconds


def report(findings, seconds, users):
    whole = {key: s / seconds["{}", users] for (key, at), s in seconds.items() if at == users}
    errors = []
    for found in (found for found in findings if settings_key(found.kernel) in whole):
        truth = whole[settings_key(found.kernel)]
        errors.append(math.log(found.gpu_time / truth))
        print(f"  {describe_settings(found.kernel)}: predicted {1 / found.gpu_time:.3f}x, whole {1 / truth:.3f}x")
    choice, spread = first_choice(findings), math.sqrt(fmean(error**2 for error in errors))
    behind = whole[settings_key(choice)] / min(whole.values()) - 1
    print(f"At {users} users it chooses {describe_settings(choice)}, {behind:.1%} behind the best that was booted.")
    print(f"Error: {spread:.1%} root mean square, {max(map(abs, errors)):.1%} at worst.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--flags", required=True, help="with a fixed cache, since the servers share the card")
    parser.add_argument("--at-once", type=int, default=5, help="whole models that fit the card together")
    parser.add_argument("--leave-out", nargs="*", default=[], help="kernels, such as those that are not installed")
    options = parser.parse_args()
    state = plan_study(StudySpec(model=options.model, args=shlex.split(options.flags), gpu="0"))
    problem, families = state.problem, kernels_by_family(state, options.leave_out)
    with contextlib.closing(SharedCard(problem, options.at_once, profile=True)) as card:
        findings = {users: predicted(card, problem, families, users) for users in LOADS}
        wanted = [{}, *(f.kernel for found in findings.values() for f in found), *map(first_choice, findings.values())]
        seconds = whole_model(card, problem, list({settings_key(settings): settings for settings in wanted}.values()))
    for users in LOADS:
        report(findings[users], seconds, users)


if __name__ == "__main__":
    main()
