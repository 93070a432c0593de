"""A bench over a simulated world, with a clock of its own."""

import random

from autotune.engine.causes import Cause
from autotune.engine.live_limits import Limits
from autotune.execution.bench import Booted, OutOfTimeError, Stopped, TrialFailedError
from autotune.execution.pool import Pool, Seat
from autotune.measure.measurement import Latency, Measurement
from autotune.measure.output_check import Answers
from autotune.study.definition import Allowance
from autotune.study.ledger import Ledger, Watcher
from autotune.study.run import conduct
from autotune.study.state import Progress, State
from autotune.study.store import Store

# Seconds, from the recorded boots of the 8B model: imports, the rest of an eager boot, loading a cached
# compilation and capturing graphs, and what a cache miss adds. FlashInfer's first build took over 150 s.
IMPORTS, FORKED, EAGER, CACHED, COLD, FIRST_JIT = 39, 3.5, 10, 24, 90, 150
READ_GIB_PER_SECOND = 1.5


class SimulatedBench:
    def __init__(self, world, seed, repeat_noise=0.025, boot_noise=0.015):
        self.world, self.now, self.gpu_seconds = world, 0.0, 0.0
        self._noise = random.Random(f"noise-{seed}")
        self._repeat_noise, self._boot_noise = repeat_noise, boot_noise
        self._cached, self._imported_with, self._facts = set(), None, None
        self._config = world.resolve({"max-model-len": 1})

    def boot(self, order):
        world = self.world
        config = self._config = world.resolve(order.launch.args)
        facts, failure = world.boot(config)
        self._facts, self._luck = facts, self._noise.lognormvariate(0, self._boot_noise)
        ahead = order.import_ahead and self._imported_with == order.launch.env
        self._imported_with = order.launch.env if order.import_ahead else self._imported_with
        seconds, built = FORKED if ahead else IMPORTS, set()
        if facts.weights_gib or (failure and failure.cause is Cause.TOOLCHAIN):
            key = world.compile_key(config)
            built = {key, *((layer, name) for layer, name in facts.kernels.items() if "flashinfer" in name.lower())}
            compiling = 0 if not key else 15 if key in self._cached else 15 + COLD
            capturing = (CACHED - 15) * max(config.graphs / 512, 0.2) ** 0.7 * bool(key)
            seconds += world.checkpoint.weight_bytes / 2**30 / READ_GIB_PER_SECOND + compiling + capturing
            seconds += FIRST_JIT * len(built - self._cached - {key})
            self._facts = facts.but(compile_seconds=compiling or None, compile_cache_hit=key in self._cached or None)
        self._spend(min(seconds + EAGER, order.time_left or 1e9))
        if seconds + EAGER > (order.time_left or 1e9):
            raise OutOfTimeError
        self._cached |= built
        if failure:
            raise TrialFailedError(failure)
        return Booted(facts=self._facts, limits=Limits(config.seqs, config.tokens) if order.live_limits else None)

    def measure(self, load):
        workload = load.workload
        shape = (workload.requests, workload.prompt_tokens.high, workload.output_tokens.high, workload.concurrency)
        seconds = self.world.seconds(self._config, self._facts.kv_cache_tokens, shape, load.limits)
        seconds *= self._luck * self._noise.lognormvariate(0, self._repeat_noise)
        self._spend(spent := min(seconds, load.give_up_after or 1e9))
        request_ms = seconds * 1000 * workload.in_flight / workload.requests
        fitting = self.world.for_prompts(self._facts.kv_cache_tokens, shape) / (shape[1] + 0.7 * shape[2])
        admitted = min((load.limits or self._config).seqs, workload.in_flight)
        return Measurement(
            peak_running=int(min(admitted, fitting)),
            peak_cache_use=min(admitted / fitting, 1),
            seconds=spent,
            output_tokens_per_second=shape[0] * shape[2] / seconds,
            ttft_ms=Latency(p50=request_ms * 0.1),
            tpot_ms=Latency(p50=request_ms * 0.9 / shape[2]),
            prompt_tokens=shape[0] * shape[1],
            abandoned=spent < seconds,
        )

    def answer(self, context, tools):
        self._spend(1)
        return Answers(forced=[-11.0 if self.world.is_garbage(self._config) else -3.0])

    def stop(self):
        self._spend(3)
        return Stopped(log="simulated", facts=self._facts)

    def cancel(self):
        pass

    def _spend(self, seconds):
        self.now += seconds
        self.gpu_seconds += seconds * self._config.shards


def simulate_study(definition, problem, bench, budget, watcher=None, trials=None, folder=None):
    """The product's own loop, search and confirmation."""
    state = State(definition, problem, Progress(allowance=Allowance(seconds=budget, trials=trials)))
    pool = Pool([Seat(bench, gpu) for gpu in problem.deployment.gpus], clock=lambda: bench.now)
    conduct(Ledger(state, Store.create(folder, state), watcher or Watcher(), pool.clock), pool)
    return state
