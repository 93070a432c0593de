"""What slices predict for their two best kernels, against the whole model's GPU time. It needs a GPU."""

import argparse
import contextlib
import itertools
import shlex
import time

from autotune.engine import knobs
from autotune.engine.slice_launch import slice_launch
from autotune.execution.worker import BootOrder, Load, SurveyOrder
from autotune.search.history import Boot, Proposal, settings_key
from autotune.search.space import describe_settings
from autotune.search.survey import findings_of, kernels_in, packed, spare_of
from autotune.study.run import plan_study
from autotune.study.setup.spec import StudySpec
from autotune.study.stages.survey import with_outcomes
from benchmarks.shared_card import SharedCard

LOADS = {4: (4, 512, 256), 64: (64, 512, 64)}
SLICE_CACHE, SLICE_BYTES = 2 * 2**30, 8 * 2**30


def other_kernels(problem, left_out):
    """The kernels of the space that vLLM takes, and would not choose by itself."""
    deployment, names = problem.deployment, {name: None for name in problem.space.knobs if knobs.spec_of(name).family}
    for own in kernels_in(names).values():
        name = knobs.ATTENTION if knobs.ATTENTION in own else next(iter(own))
        seen = [(deployment.kernels(name, {}), None)]
        for values in itertools.product(*(problem.choices(each, {}) for each in own)):
            kernel = problem.tidy(dict(zip(own, values, strict=True)))
            runs = deployment.kernels(name, kernel) or kernel, kernel.get(knobs.KV_DTYPE)
            wanted = kernel and not any(word in describe_settings(kernel).lower() for word in left_out)
            if wanted and runs not in seen and not deployment.refusal(name, kernel):
                seen.append(runs)
                yield kernel


def two_best(card, problem, kernels, users):
    """The findings of one survey for the two kernels with the least GPU time."""
    deployment, workload, slices = problem.deployment, problem.workload.burst(*LOADS[users]), [{}, *packed(kernels)]

    def boot_of(changes):
        launch = slice_launch(deployment, changes, users, workload.longest, SLICE_CACHE)
        return BootOrder(launch=launch, gpus=deployment.gpus, profile=True, import_ahead=True)

    spares = {place: boot_of(spare) for place, spare in enumerate(map(spare_of, slices)) if spare}
    order = SurveyOrder(
        boots=map(boot_of, slices), spares=spares, workload=workload, gpu_bytes=SLICE_BYTES, time_left=400
    )
    began, survey = time.monotonic(), Boot(number=0, proposal=Proposal(settings={}, booted={}, slices=slices))
    survey, _ = with_outcomes(survey, card.worker.survey(order), problem)
    found = list(findings_of(survey, deployment.checkpoint))
    took = f"{len(survey.slices)} slices at {users} users took {time.monotonic() - began:.0f} s"
    print(f"{took}, and leave {len(kernels) - len(found)} of {len(kernels)} kernels for another round.")
    for each in found:
        print(
            f"  {describe_settings(each.kernel)}: {each.failure.cause if each.failure else f'{1 / each.gpu_time:.3f}x'}"
        )
    return sorted((each for each in found if each.gpu_time), key=lambda each: each.gpu_time)[:2]


def whole_model(card, problem, candidates, loads):
    """The GPU seconds of each candidate, by the key of its settings and the users."""
    seconds = {}
    for first in range(0, len(candidates), card.slots):
        with card.serving(group := candidates[first : first + card.slots]) as workers:
            for (settings, worker), users in itertools.product(zip(group, workers, strict=True), loads):
                if hasattr(worker, "profile"):
                    workload = problem.workload.burst(*LOADS[users])
                    worker.measure(Load(workload=workload.warm_up(), seed=users))
                    profile = worker.profile(Load(workload=workload, seed=users + 1))
                    seconds[settings_key(settings), users] = sum(profile.values())
                else:
                    print(f"{describe_settings(settings)} does not boot: {worker.evidence}")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--flags", required=True, help="with a fixed cache, since the servers share the card")
    parser.add_argument("--at-once", type=int, default=5, help="whole models that fit the card together")
    parser.add_argument("--leave-out", nargs="*", default=[], help="kernels, such as those that take minutes to build")
    parser.add_argument("--users", type=int, nargs="+", choices=LOADS, default=list(LOADS))
    options = parser.parse_args()
    problem = plan_study(StudySpec(model=options.model, args=shlex.split(options.flags), gpu="0")).problem
    kernels = list(other_kernels(problem, options.leave_out))
    with contextlib.closing(SharedCard(problem, options.at_once, profile=True)) as card:
        # As in a study, the launch itself comes first. Slices that found Triton's cache cold would all build at once.
        seconds = whole_model(card, problem, [{}], options.users)
        for users in options.users:
            best = two_best(card, problem, kernels, users)
            new = [found.kernel for found in best if (settings_key(found.kernel), users) not in seconds]
            seconds |= whole_model(card, problem, new, options.users)
            for found in best:
                if whole := seconds.get((settings_key(found.kernel), users)):
                    predicted, truth = 1 / found.gpu_time, seconds["{}", users] / whole
                    figures = f"predicted {predicted:.3f}x, whole {truth:.3f}x, off by {predicted / truth - 1:+.1%}"
                    print(f"At {users} users, {describe_settings(found.kernel)}: {figures}.", flush=True)


if __name__ == "__main__":
    main()
