"""One survey: slices of the model with other kernels, whose GPU time orders the whole boots."""

from autotune import priors
from autotune.engine.causes import Cause
from autotune.engine.knobs import Settings
from autotune.engine.slice_launch import slice_launch
from autotune.execution.pool import Lease
from autotune.execution.worker import BootOrder, OutOfTimeError, SliceOutcome, SurveyOrder, TrialFailedError
from autotune.search.history import Boot, Slice, Step
from autotune.search.models.slices import slice_bytes, slice_workload
from autotune.search.problem import Problem
from autotune.search.space import describe_settings
from autotune.search.survey import spare_of, surveys
from autotune.study.decisions.budget import search_deadline
from autotune.study.decisions.next_survey import CROWDED, builds_flashinfer
from autotune.study.decisions.retries import fallen_back
from autotune.study.decisions.situation import Situation
from autotune.study.recorder import Recorder
from autotune.study.view import StudyView

_PATIENCE, _LEAST_PATIENCE_SECONDS = 2, 180
"""How long a slice may take before the others go on without it: a multiple of its estimate, and a floor."""
_BUILD_PATIENCE = 3
_SHARE_OF_TIME_LEFT = 0.3
"""The floor is lower in a short study, where one slow slice would take the time for booting what the others found."""


def run_survey(lease: Lease, boot: Boot, view: StudyView, recorder: Recorder, host_share: float) -> bool:
    """Run a survey, and return whether the machine was at fault."""
    with view.now() as now:
        order = _order(now, lease, boot, host_share)
    recorder.show_step(boot.number, Step.SURVEYING)
    outcomes: list[SliceOutcome] = []
    try:
        outcomes = lease.worker.survey(order)
    except TrialFailedError as error:
        return error.failure.cause is Cause.WORKER_LOST
    except OutOfTimeError:
        pass
    finally:
        recorder.end_boot(*with_outcomes(boot, outcomes, view.state.problem))
    return False


def with_outcomes(boot: Boot, outcomes: list[SliceOutcome], problem: Problem) -> tuple[Boot, str]:
    """The survey with its slices, and their logs as one text."""
    ran = list(zip(boot.proposal.slices, outcomes, strict=False))
    ran += [(spare_of(changes), outcome.spare) for changes, outcome in ran if outcome.spare]
    slices, logs = [], []
    for changes, outcome in ran:
        failure = outcome.failure or fallen_back(problem, changes, outcome.facts)
        slices.append(Slice(changes=changes, gpu_seconds={} if failure else outcome.gpu_seconds, failure=failure))
        logs.append(f"[autotune: the slice with {describe_settings(changes)}]\n{outcome.log}")
    return boot.but(slices=tuple(slices)), "\n".join(logs)


def _order(now: Situation, lease: Lease, boot: Boot, host_share: float) -> SurveyOrder:
    search, proposal = now.search, boot.proposal
    workload, memory = slice_workload(search.workload, proposal.slice_batch), slice_bytes(search, proposal)
    usual = search.costs.boots.of_slice(not proposal.import_ahead)
    patience = max(_PATIENCE * usual, min(_LEAST_PATIENCE_SECONDS, _SHARE_OF_TIME_LEFT * now.budget.left))
    patience += _BUILD_PATIENCE * priors.BOOT_FLASHINFER_BUILD * builds_flashinfer(search, proposal)

    def boot_of(changes: Settings) -> BootOrder:
        settings, ahead = proposal.settings | changes, proposal.import_ahead
        launch = slice_launch(now.problem.deployment, settings, workload.requests, workload.longest, memory.cache)
        return BootOrder(launch=launch, gpus=lease.gpus, profile=True, import_ahead=ahead, time_left=patience)

    failed = any(timed.failure and timed.failure.cause in CROWDED for b in surveys(now.history) for timed in b.slices)
    return SurveyOrder(
        boots=tuple(map(boot_of, proposal.slices)),
        spares={place: boot_of(spare) for place, spare in enumerate(map(spare_of, proposal.slices)) if spare},
        workload=workload,
        gpu_bytes=memory.whole * (2 if failed else 1),
        host_share=host_share,
        time_left=search_deadline(search, now.budget, booting=True),
    )
