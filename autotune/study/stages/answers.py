"""Judging a server's answers: quickly on every boot, and at depth where a launch may be exported."""

import math

from autotune.engine.causes import Cause, Failure
from autotune.engine.knobs import LENGTH, Settings
from autotune.execution.worker import TrialFailedError
from autotune.measure.exam import USUAL_DEPTH, Answers, Exam
from autotune.measure.quality import DEFAULT_MAX_KL, Quality, measure_quality, why_diverged, why_forgetful, why_garbled
from autotune.measure.rows import sample_rows
from autotune.search.cut import is_lossy
from autotune.search.history import Step
from autotune.study.recorder import Recorder
from autotune.study.stages.server import RunningServer
from autotune.study.state import State

_OWN_REQUESTS = 16


class Examiner:
    """The judge of one server's answers. It raises TrialFailedError where they are not good enough."""

    def __init__(self, server: RunningServer, state: State, recorder: Recorder) -> None:
        self._server, self._state, self._recorder = server, state, recorder

    @property
    def lossy(self) -> bool:
        """Whether the server has given up precision that the reference answers have."""
        problem, side_a = self._state.problem, self._state.calibration.side_a
        settings = self._server.boot.proposal.settings
        return side_a.more_precise if side_a else is_lossy(settings, problem.space.knobs, problem.deployment)

    @property
    def _settings(self) -> Settings:
        """The server's settings but for its context, which changes no answer."""
        return {name: value for name, value in self._server.boot.proposal.settings.items() if name != LENGTH}

    def check(self) -> None:
        """Ask a few short questions, which find corruption. The baseline's first answers become the reference."""
        calibration = self._state.calibration
        if self._server.random_weights:
            self._recorder.note("The weights are random, so there are no answers to lose, and none are measured.")
        elif calibration.checks_output:
            like = calibration.reference or Answers()
            self._judge(self._answer(Step.CHECKING, like=like.but(passages=like.passages[:1], repeats=())), quick=True)
        elif calibration.reference is None and self._server.is_baseline:
            self._keep(self._answer(Step.CHECKING))

    def take_reference(self) -> None:
        """Take the baseline's answers at depth, if the study lacks them and this server can give them."""
        if self._state.needs_reference and self._server.is_baseline and not self.lossy:
            rows = [row for row in self._state.workload.rows if row.body and not row.has_media]
            self._keep(self._at_depth(is_reference=True, rows=sample_rows(rows, _OWN_REQUESTS)))

    def measure(self) -> None:
        """Compare the answers with the reference at depth, and record their quality. Failing that, check them."""
        calibration = self._state.calibration
        if calibration.has_deep_reference and self._settings != calibration.reference_of:
            assert calibration.reference
            self._judge(self._at_depth(like=calibration.reference.but(repeats=())), quick=False)
        elif self.lossy and not self._server.random_weights:
            self._fail(
                "It is lossy, and its answers cannot be measured, since no lossless launch has given any to compare "
                "them with. To use it all the same, put the setting in your own launch."
            )
        else:
            self.check()

    def _keep(self, answers: Answers) -> None:
        unusable, problem = why_garbled(answers), self._state.problem
        self._recorder.calibrate(reference=answers, reference_of=self._settings, checks_output=not unusable)
        if unusable:
            self._recorder.note(f"The baseline's answers cannot be measured, so no lossy setting can win. {unusable}.")
            self._recorder.correct(problem.but(space=problem.space.but(lossless=True)))

    def _judge(self, answers: Answers, quick: bool) -> None:
        calibration, max_kl = self._state.calibration, self._state.problem.objective.max_kl
        if garbled := why_garbled(answers):
            self._fail(f"{garbled}.")
        quality = measure_quality(calibration.reference, answers) if calibration.reference else Quality()
        if not quick:
            self._server.record(quality=quality)
        if calibration.side_a and not calibration.side_a.same_weights:
            fault = max_kl and why_diverged(quality, max_kl, lossy=True, only_if_sure=quick)
        else:
            fault = why_diverged(quality, max_kl or DEFAULT_MAX_KL, self.lossy, quick) or why_forgetful(quality)
        if fault:
            self._fail(fault)

    def _at_depth(self, **exam: object) -> Answers:
        state, objective, context = self._state, self._state.problem.objective, self._server.usable_context
        if exam.get("is_reference"):
            # Every launch that may win must be able to answer the same questions.
            context = int(min(context, objective.min_context or math.inf, state.calibration.common_context or math.inf))
        wanted = max(USUAL_DEPTH, state.workload.longest, objective.min_context or 0)
        depth = min(wanted, context) if objective.scores_workload else context
        with self._server.under("long prompts that share a prefix"):
            return self._answer(Step.EXAMINING, depth=depth, seconds=state.pace.check_seconds / 2, **exam)

    def _answer(self, step: Step, **exam: object) -> Answers:
        return self._server.answer(step, Exam(context=self._server.usable_context).but(**exam))

    def _fail(self, evidence: str) -> None:
        raise TrialFailedError(Failure(cause=Cause.WRONG_OUTPUT, evidence=evidence))
