"""A worker over a simulated world, with a clock of its own."""

import functools
import math
import random

from autotune.engine.causes import Cause, Failure
from autotune.engine.flashinfer_build import BuildState, builds_fp8_ahead
from autotune.engine.live_limits import Limits
from autotune.execution.pool import Pool, Slot
from autotune.execution.worker import Booted, Glimpse, OutOfTimeError, SliceOutcome, Stopped, TrialFailedError
from autotune.measure.exam import USUAL_DEPTH, Answers
from autotune.measure.measurement import Latency, Measurement
from autotune.measure.passages import Passage, Question, Step
from autotune.measure.row_fitting import Counted
from autotune.measure.soak import Kind, Sent
from autotune.measure.soak_text import SLOWEST_CONVERSATION, USUAL_CONVERSATION
from autotune.study.optimize import optimize
from autotune.study.run import goes_on, reopened
from autotune.study.setup.definition import Allowance
from autotune.study.state import Progress, State
from autotune.study.storage.store import Store
from autotune.study.watcher import Watcher
from benchmarks.simulation.world import World, lower_limits

# Seconds: what is left of the imports in a forked boot, and FlashInfer's first build, which took longer still.
FORKED, FIRST_JIT = 3.5, 150
READ_GIB_PER_SECOND = 1.5
# From surveys on the H100: seconds, and the error of a prediction for the model that had the largest.
SLICE_LOAD, PROFILING, SURVEY_ERROR = 2, 3, 0.022
HOST_CORES = 8
_FAMILIES = {"linear": ["linear"], "experts": ["moe"], "attention": ["attention", "fp8_cache", "cache_bytes_each"]}


class SimulatedWorker:
    """A worker that only advances a clock. Its first boot takes `first_boot` times as long, on cold caches."""

    def __init__(self, world, seed, repeat_noise=0.025, boot_noise=0.015, first_boot=1):
        self.world, self.now, self.gpu_seconds, self._release = world, 0.0, 0.0, world.scenario.release
        self._noise = random.Random(f"noise-{seed}")
        self._repeat_noise, self._boot_noise, self._slowness = repeat_noise, boot_noise, first_boot
        self._cached, self._imported_with, self._facts = set(), None, None
        self._config = world.resolve({"max-model-len": 1})
        self.divergence = {}
        """The KL divergence at depth of each type of cache, by its bytes for a number. By default none has any."""
        self.loads, self._build_began, self._replicas, self._lower = [], None, 1, None

    def boot_seconds(self, config, ahead=False, cached=True):
        """Of a boot that gets as far as its weights, without any first build of a kernel."""
        release = self._release
        compiling = (release.cached_compile if cached else release.compile) * config.compiled
        reading = self.world.checkpoint.weight_bytes / 2**30 / READ_GIB_PER_SECOND + self.world.scenario.slow_reading
        starting = (FORKED if ahead else release.imports) + release.eager
        return starting + reading + compiling + self._capturing(config, ahead)

    def _capturing(self, config, ahead):
        work = max(config.graphs / 512, 0.2) ** 0.7 * bool(config.graphs) * (1 + config.scheduled)
        return work * self._release.graphs * (self._release.forked_graphs if ahead else 1)

    def _building(self, builds):
        new = (name for _, name, _ in builds - self._cached)
        short = {"humming": self._release.humming_build, "FLASH_ATTN": self._release.flash_attention_build}
        return sum(short.get(name, FIRST_JIT) for name in new)

    def boot(self, order):
        world, release = self.world, self._release
        config = self._config = world.resolve(order.launch.args)
        facts, failure = world.boot(config)
        self._filled = 0
        self._replicas, self._lower = order.replicas, lower_limits(order.launch.args, config)
        self._facts, self._luck = facts, self._noise.lognormvariate(0, self._boot_noise)
        ahead = order.import_ahead and self._imported_with == order.launch.env
        self._imported_with = order.launch.env if order.import_ahead else self._imported_with
        seconds, built = (FORKED if ahead else release.imports) + release.eager, set()
        if facts.weights_gib or (failure and failure.cause is Cause.TOOLCHAIN):
            key = world.compile_key(config)
            built = {key, *_first_builds(config)}
            cached, building = key in self._cached, self._building(built - {key})
            seconds = self.boot_seconds(config, ahead, cached) + building
            compiling = (release.cached_compile if cached else release.compile) * self._slowness * config.compiled
            capturing = round(self._capturing(config, ahead) * self._slowness)
            self._facts = facts.but(
                compile_seconds=compiling or None,
                compile_cache_hit=(key and cached) or None,
                capture_seconds=capturing or None,
                engine_seconds=compiling + capturing + building * self._slowness,
            )
        seconds, self._slowness = seconds * self._slowness, 1
        self._spend(seconds, order.time_left)
        self._cached |= built
        if failure:
            raise TrialFailedError(failure)
        return Booted(facts=self._facts, limits=Limits(config.seqs, config.tokens) if order.live_limits else None)

    def warm_caches(self, args):
        """As if the user had booted this launch before."""
        config = self.world.resolve(args)
        self._cached |= {self.world.compile_key(config), *_first_builds(config)}

    def measure(self, load):
        workload, load = load.workload, load if load.limits else load.but(limits=self._lower)
        self.loads.append(workload)
        if load.limits and load.limits.depth:
            assert self._config.scheduled
            self._config = self._config._replace(depth=load.limits.depth)
        shape = load_shape(workload)
        if workload.ramp:
            return self._measure_steady(load)
        capacity = self._facts.kv_cache_tokens
        if workload.converses and self._filled < shape[4]:
            filling = self._seconds_of(workload.in_flight, shape[4] - self._filled, 2)
            self._filled = shape[4]
            self._spend(filling, load.time_left)
        seconds = self.world.layout_seconds(self._config, capacity, shape, load.limits, self._replicas)
        seconds *= self._luck * self._noise.lognormvariate(0, self._repeat_noise)
        request_ms = seconds * 1000 * workload.in_flight / workload.requests
        fitting = self._requests_in_cache(shape[0], shape[1] + sum(shape[4:]), shape[2])
        admitted = min((load.limits or self._config).seqs, workload.in_flight)
        # A full batch ends two polls after the cache has run out.
        longest = seconds * fitting / admitted + 2 if workload.fills_batch else math.inf
        self._spend(spent := min(seconds, longest, load.give_up_after or 1e9), load.time_left)
        return Measurement(
            peak_running=int(min(admitted, fitting)),
            peak_cache_use=min(admitted / fitting, 1),
            seconds=spent,
            output_tokens_per_second=shape[0] * shape[2] / seconds,
            ttft_ms=_latency(request_ms * 0.1),
            tpot_ms=_latency(request_ms * 0.9 / shape[2]),
            e2e_ms=_latency(request_ms),
            completed_requests=shape[0],
            prompt_tokens=shape[0] * shape[1],
            output_tokens=shape[0] * shape[2],
            accepted_drafts=self.world.accepted_drafts(self._config, sum(shape[4:])),
            abandoned=spent < seconds,
            servers=self._replicas,
        )

    def _requests_in_cache(self, requests, prompt, output):
        return self.world.for_prompts(self._facts.kv_cache_tokens, (requests, prompt)) / (prompt + 0.7 * output)

    def _measure_steady(self, load):
        requests, prompt, output, users = load_shape(load.workload)[:4]
        times = self.world.steady_ms(
            self._config, self._facts.kv_cache_tokens, (prompt, output), users, load.limits, self._replicas
        )
        ttft, tpot = (ms * self._luck * self._noise.lognormvariate(0, self._repeat_noise) for ms in times)
        e2e = ttft + tpot * output
        seconds = e2e / 1000 * (1 + requests / users)
        self._spend(spent := min(seconds, load.give_up_after or 1e9), load.time_left)
        fitting = self._requests_in_cache(1, prompt, output)
        admitted = min((load.limits or self._config).seqs, users / self._replicas / self._config.ranks)
        return Measurement(
            peak_cache_use=min(admitted / fitting, 1),
            seconds=spent,
            abandoned=spent < seconds,
            output_tokens_per_second=1000 * users * output / e2e,
            ttft_ms=_latency(ttft),
            tpot_ms=_latency(tpot),
            e2e_ms=_latency(e2e),
            completed_requests=requests,
            prompt_tokens=requests * prompt,
            output_tokens=requests * output,
            servers=self._replicas,
        )

    def profile(self, load):
        self._spend(PROFILING + self.measure(load).seconds / 2, load.time_left)
        shape = load_shape(load.workload)
        return {"linear": self.world.gpu_seconds(self._config, self._facts.kv_cache_tokens, shape, load.limits)}

    def survey(self, order):
        """Each kernel's time is the truth for the whole model, off by the survey's error."""
        world, shape = self.world, load_shape(order.workload)
        configs = [world.resolve(boot.launch.args) for boot in order.boots]
        own, self._config, self._replicas = configs[0], configs[0], 1
        at_once = min(max(int(world.card.gib * 2**30 / order.gpu_bytes), 1), HOST_CORES)
        booting = self._release.slices + (0 if order.boots[0].import_ahead else self._release.imports)
        # A spare begins when its slice has failed, which is about halfway through the boot.
        waves = math.ceil(len(configs) / at_once) + any(world.refusal(configs[place]) for place in order.spares) / 2
        # The slices wait for the slowest one's builds, as long as their patience lasts.
        patience = order.boots[0].time_left - booting
        building = {config: self._building(_first_builds(config)) for config in configs}
        waiting = max(min(max(building.values()), patience), 0)
        self._spend(booting * waves + SLICE_LOAD * len(configs) + waiting, order.time_left)
        self._cached.update(*(_first_builds(config) for config in configs if building[config] <= waiting))
        depth, whole = world.checkpoint.layers / world.checkpoint.slice.layers, world.gpu_seconds(own, 1e9, shape)

        def outcome(config, spare=None):
            late = Failure(cause=Cause.TIMEOUT, evidence="The slice is late.")
            if failure := world.refusal(config) or (building.get(config, 0) > waiting and late):
                return SliceOutcome(failure=failure, spare=spare and outcome(world.resolve(spare.launch.args)))
            seconds = {}
            for family, fields in _FAMILIES.items():
                alone = own._replace(**{field: getattr(config, field) for field in fields})
                error = self._noise.lognormvariate(0, SURVEY_ERROR) if alone != own else 1
                seconds[family] = (world.gpu_seconds(alone, 1e9, shape) * error - whole * 2 / 3) / depth
            return SliceOutcome(gpu_seconds=seconds)

        return [outcome(config, order.spares.get(place)) for place, config in enumerate(configs)]

    def build_flashinfer(self, order):
        """It takes twice as long as in a boot, since it has half of the cores."""
        self._build_began = self.now if self._build_began is None else self._build_began
        kinds = {False, builds_fp8_ahead(order.sm)}
        if self.now - self._build_began < 2 * FIRST_JIT * len(kinds):
            return BuildState(state="running")
        self._cached |= {("attention", "FLASHINFER", fp8_cache) for fp8_cache in kinds}
        return BuildState(state="built")

    def answer(self, exam, time_left):
        """Two passages stand for all. Reading the deep one takes its true time, and its questions at most theirs."""
        config, kl = self._config, self.divergence.get(self._config.cache_bytes_each, 0)
        passages = [_passage("near", 300, self.world.is_garbage(config), kl / 4)]
        seconds = 1
        if exam.depth:
            reading = self._seconds_of(1, min(exam.depth, USUAL_DEPTH), 2)
            asking = self._seconds_of(min(config.seqs, 32), 128, 8) * 224 / min(config.seqs, 32)
            seconds += reading + min(asking, 2 * max(exam.seconds, reading)) * (1.25 if exam.is_reference else 1)
            deeper = exam.depth
            while deeper > USUAL_DEPTH and reading * deeper / USUAL_DEPTH > 2 * exam.seconds:
                deeper //= 2
            if deeper >= 1.5 * USUAL_DEPTH:  # That passage has about a third as many questions.
                seconds += self._seconds_of(1, deeper, 2) + min(asking / 3, max(exam.seconds, reading))
            passages.append(_passage("deep", USUAL_DEPTH, self.world.is_garbage(config), kl))
        self._spend(seconds, time_left)
        return Answers(passages=passages, repeats=passages * exam.is_reference)

    def soak(self, order, time_left):
        """Each round takes about the time of its requests, within the limits that the real rounds keep."""
        short, speed = self._seconds_of(1, 64, 12), order.reading_speed
        if order.kind is Kind.CONVERSATIONS:
            usual = min(order.context, USUAL_CONVERSATION)
            speed = usual / self._seconds_of(1, usual, 1)
            talking = min(self._seconds_of(1, usual, 72), SLOWEST_CONVERSATION * order.seconds)
            reading = max(talking, min(order.context / speed, order.seconds))
        elif order.kind is Kind.MIXED:
            reading = max(min(order.capacity, 4 * order.context, speed * order.seconds / 2), 4096) / speed + 5 * short
        elif order.kind is Kind.FULL_CACHE:
            fits = order.capacity <= speed * order.seconds and order.seqs * order.context > order.capacity
            reading = fits * (order.capacity / speed + 8 * short)
        else:
            tokens = {Kind.ODD: order.step, Kind.CANCELLED: 2048, Kind.LOGPROBS: 6144}.get(order.kind, 0)
            reading = min(tokens / speed, order.seconds) + 4 * short
        self._spend(reading + short, time_left)
        if failure := self.late_death(self._config, order.kind):
            raise TrialFailedError(failure)
        return Sent(requests=1, reading_speed=speed, free_bytes=self.world.free_bytes(self._config))

    def late_death(self, config, kind):
        """The failure of a launch under a kind of traffic. No simulated launch has one, unless a test says so."""

    def _seconds_of(self, requests, prompt, output):
        """The time of requests that are no part of the workload, which a rigged world does not change."""
        load = requests, prompt, output, requests
        return World.seconds(self.world, self._config, self._facts.kv_cache_tokens, load)

    def count_rows(self, rows, time_left):
        return Counted(lengths=[row.length for row in rows])

    def stop(self):
        self._spend(3)
        return Stopped(log="simulated", facts=self._facts)

    def use(self, install, secrets):
        pass

    def glimpse(self):
        return Glimpse()

    def cancel(self):
        pass

    def _spend(self, seconds, time_left=None):
        allowed = seconds if time_left is None else min(seconds, max(time_left, 0))
        self.now += allowed
        self.gpu_seconds += allowed * self._config.shards * self._config.ranks * self._replicas
        if allowed < seconds:
            raise OutOfTimeError


@functools.cache
def _passage(kind, depth, garbage, kl):
    """Eight questions, each answered by one of two tokens, at odds that are about `kl` from even."""
    token, likelier = 7 if garbage else 1, 0.5 + math.sqrt(1 - math.exp(-2 * kl)) / 2
    step = Step(token=token, top={token: math.log(likelier), token + 1: math.log(1 - likelier)})
    return Passage(kind=kind, text=(1, 2), questions=[Question(cut=1, steps=depth - 1)] * 8, replies=[(step,)] * 8)


def _first_builds(config):
    kernels = {"linear": config.linear, "moe": config.moe, "attention": config.attention}
    short = ("humming", "FLASH_ATTN") if config.fp8_cache else ("humming",)
    named = ((layer, name) for layer, name in kernels.items() if "flashinfer" in name.lower() or name in short)
    return {(layer, name, layer == "attention" and config.fp8_cache) for layer, name in named}


def load_shape(workload):
    """The mean requests, prompt tokens, output tokens and concurrency; for conversations, the depth too."""
    if workload.converses:
        requests, new = workload.in_flight if workload.answer_cap else workload.requests, round(workload.mean_read)
        output = workload.answer_cap or round(workload.mean_output)
        return requests, new, output, workload.concurrency, round(workload.mean_prompt) - new
    lengths = round(workload.mean_prompt), round(workload.mean_output)
    return workload.requests, *lengths, workload.concurrency


def _latency(ms):
    return Latency(mean=ms, p50=ms, p90=ms, p95=ms, p99=ms)


def simulate_study(definition, problem, worker, budget, watcher=None, trials=None, folder=None):
    """The product's own loop, search and confirmation."""
    state = State(definition, problem, Progress(allowance=Allowance(seconds=budget, trials=trials)))
    return _optimize(state, worker, watcher, folder)


def resume_simulated(state, worker, budget=None, trials=None):
    allowance = state.progress.allowance.updated(Allowance(seconds=budget, trials=trials))
    if goes_on(state, allowance):
        state.progress = reopened(state.progress, allowance)
        _optimize(state, worker)
    return state


def _optimize(state, worker, watcher=None, folder=None):
    pool = Pool([Slot(worker, gpu) for gpu in state.problem.deployment.gpus], clock=lambda: worker.now)
    optimize(state, Store.create(folder, state), pool, watcher or Watcher())
    return state
