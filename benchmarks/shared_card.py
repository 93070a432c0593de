"""Several servers on one GPU. They boot together, which is mostly the host's work, and are measured in turn."""

import contextlib
import itertools
import math
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

from autotune.engine import knobs
from autotune.engine.causes import Failure
from autotune.engine.spelling import launch_with
from autotune.execution.local import LocalWorker
from autotune.execution.worker import BootOrder, Load, TrialFailedError
from autotune.search.history import settings_key
from autotune.search.space import describe_settings
from autotune.study.setup.machine import DEFAULT_PATIENCE

_WARM_UP_SECONDS, _MEMORY_RETURNS_SECONDS = 60, 2
_LOADS = 4


class SharedCard:
    def __init__(self, problem, slots, profile=False):
        self._problem, self.slots, self._profile = problem, slots, profile
        # Each slot imports vLLM for itself, since launches that differ in a variable cannot share an import.
        self._importers = [LocalWorker(problem.deployment.install, {}, DEFAULT_PATIENCE) for _ in range(slots)]
        self.worker = self._importers[0]
        """It has the card to itself, while none of the others serves."""
        self._workers = [importer.beside() for importer in self._importers]
        self._threads, self._seeds = ThreadPoolExecutor(slots), itertools.count()

    @contextlib.contextmanager
    def serving(self, candidates):
        """Yields, once all are idle, a warm worker for each candidate, or the failure of its boot."""
        try:
            yield list(self._threads.map(self._boot, self._workers, candidates))
        except BaseException:
            for worker in self._workers:
                worker.cancel()
            self._threads.shutdown()
            raise
        list(self._threads.map(LocalWorker.stop, self._workers))
        time.sleep(_MEMORY_RETURNS_SECONDS)

    def speed(self, worker, give_up_after=None):
        load = Load(workload=self._problem.workload, seed=next(self._seeds), give_up_after=give_up_after)
        return worker.measure(load).output_tokens_per_second

    def close(self):
        with ThreadPoolExecutor(self.slots) as threads:
            list(threads.map(LocalWorker.close, self._workers))
            list(threads.map(LocalWorker.close, self._importers))

    def _boot(self, worker, settings):
        deployment, warm_up = self._problem.deployment, self._problem.workload.warm_up()
        try:
            launch = launch_with(deployment, settings)
            worker.boot(BootOrder(launch=launch, gpus=deployment.gpus, import_ahead=True, profile=self._profile))
            worker.measure(Load(workload=warm_up, seed=next(self._seeds), give_up_after=_WARM_UP_SECONDS))
        except TrialFailedError as error:
            return error.failure
        return worker


def compare_launches(state, launches, side_by_side=True):
    """Print the speed of these named launches against the first, under the study's load.

    Side by side, their loads alternate, which cancels a drift of the host. Otherwise each has the GPU in turn.
    """
    share = {knobs.SHARE: round(0.75 / len(launches), 2)} if side_by_side else {}
    keys = {name: settings_key(settings | share) for name, settings in launches.items()}
    distinct, speeds, failures = {keys[name]: settings | share for name, settings in launches.items()}, {}, {}
    groups = [list(distinct)] if side_by_side else [[key] for key in distinct]
    with contextlib.closing(SharedCard(state.problem.but(workload=state.workload), len(groups[0]))) as card:
        for group in groups:
            with card.serving([distinct[key] for key in group]) as booted:
                servers = dict(zip(group, booted, strict=True))
                failures |= {key: server for key, server in servers.items() if isinstance(server, Failure)}
                for turn in range(_LOADS):
                    for key in (key for key in group[:: -1 if turn % 2 else 1] if key not in failures):
                        speeds.setdefault(key, []).append(card.speed(servers[key]))
                        print(f"  {speeds[key][-1]:,.0f} tok/s with {describe_settings(distinct[key])}")
    first = speeds.get(next(iter(distinct)), [math.nan])
    for name, key in keys.items():
        if key in failures:
            print(f"{name} did not boot. {failures[key].evidence}")
        else:
            speed = fmean(speeds[key])
            print(f"{name}: {speed:,.0f} tok/s, {speed / fmean(first):.2f}x, with {describe_settings(launches[name])}.")
