"""Several servers on one GPU. They boot together, which is mostly the host's work, and are measured in turn."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

from autotune.engine.spelling import launch_with
from autotune.execution.bench import BootOrder, Load, TrialFailedError
from autotune.execution.local import LocalBench
from autotune.study.machine import DEFAULT_PATIENCE

_WARM_UP_SECONDS = 15


class SharedCard:
    def __init__(self, problem, seats):
        self._problem, self.seats = problem, seats
        self._benches = [LocalBench(problem.deployment.install, {}, DEFAULT_PATIENCE) for _ in range(seats)]
        self._threads, self._seeds = ThreadPoolExecutor(seats), itertools.count()

    @contextlib.contextmanager
    def serving(self, candidates):
        """Yields, once all are idle, a warm bench for each candidate, or the failure of its boot."""
        try:
            yield list(self._threads.map(self._boot, self._benches, candidates))
        except BaseException:
            for bench in self._benches:
                bench.cancel()
            self._threads.shutdown()
            raise
        # Together, since each waits for the card's memory to come back.
        list(self._threads.map(LocalBench.stop, self._benches))

    def speed(self, bench, give_up_after=None):
        load = Load(workload=self._problem.workload, seed=next(self._seeds), give_up_after=give_up_after)
        return bench.measure(load).output_tokens_per_second

    def close(self):
        with ThreadPoolExecutor(self.seats) as threads:
            list(threads.map(LocalBench.close, self._benches))

    def _boot(self, bench, settings):
        deployment, warm_up = self._problem.deployment, self._problem.workload.warm_up()
        try:
            bench.boot(BootOrder(launch=launch_with(deployment, settings), gpus=deployment.gpus, import_ahead=True))
            bench.measure(Load(workload=warm_up, seed=next(self._seeds), give_up_after=_WARM_UP_SECONDS))
        except TrialFailedError as error:
            return error.failure
        return bench
