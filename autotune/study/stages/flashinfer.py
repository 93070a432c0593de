"""Having FlashInfer's attention built on each node while the study does other things."""

from autotune.engine import knobs
from autotune.engine.flashinfer_build import BuildOrder
from autotune.execution.pool import Pool
from autotune.search.problem import Problem
from autotune.study.recorder import Recorder


def build_flashinfer(problem: Problem, pool: Pool, recorder: Recorder) -> None:
    """Begin the builds, or see whether they have ended."""
    if problem.deployment.flashinfer_built or not _may_need_it(problem):
        return
    deployment, dtype = problem.deployment, str(problem.deployment.given("dtype"))
    named = {"half": "float16", "float16": "float16", "bfloat16": "bfloat16"}
    order = BuildOrder(
        launch=deployment.launch,
        sm=deployment.sm,
        dtype=named.get(dtype) or named.get(deployment.checkpoint.dtype, "bfloat16"),
        head_size=deployment.checkpoint.head_size,
    )
    workers = {slot.node: slot.worker for slot in reversed(pool.slots)}.values()
    builds = [worker.build_flashinfer(order) for worker in workers]
    if builds and all(build.state == "built" for build in builds):
        recorder.correct(problem.but(deployment=deployment.but(flashinfer_built=True)))
    for build in (build for build in builds if build.evidence):
        recorder.note(f"FlashInfer could not be built ahead, so its first boot will try. {build.evidence}")


def _may_need_it(problem: Problem) -> bool:
    """Whether to build FlashInfer's kernels ahead. An image brings its own, and SM 10, SM 11 and MLA use others."""
    deployment, sm = problem.deployment, problem.deployment.sm
    fits = sm >= 80 and not 100 <= sm < 120 and not deployment.checkpoint.mla
    if not (fits and deployment.install.python and deployment.checkpoint.head_size):
        return False
    backends, caches = (problem.choices(name, {}) for name in (knobs.ATTENTION, knobs.KV_DTYPE))
    pairs = ({knobs.ATTENTION: backend, knobs.KV_DTYPE: cache} for backend in backends for cache in caches)
    chosen = (kernel for pair in pairs for kernel in deployment.kernels(knobs.ATTENTION, pair))
    return any(str(backend).upper() == "FLASHINFER" for backend in (*backends, *chosen))
