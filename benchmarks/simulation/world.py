"""The truth of one scenario under one seed: what boots, how much it holds, and how fast it is."""

import functools
import json
import math
import random
from typing import NamedTuple

from autotune.engine.causes import Cause, Failure
from autotune.engine.facts import Facts
from autotune.engine.live_limits import Limits
from benchmarks.simulation.fit import fitted
from benchmarks.simulation.physics import Setup, load_seconds

GIB = 2**30
_WEIGHT_ONLY = ("marlin", "humming")
_COPYING = ("ngram", "suffix")
_INT8 = "int8_per_token_head"
"""Only Triton attention reads this type of cache."""
_CACHE_BYTES = {
    "fp8": 1,
    _INT8: 1.03,
    "turboquant_k8v4": 0.85,
    "nvfp4": 0.57,
    "turboquant_4bit_nc": 0.64,
}


class Config(NamedTuple):
    """A launch as the simulated vLLM resolves it, by its own reading of the flags."""

    linear: str
    moe: str
    attention: str
    fp8_cache: bool
    compiled: bool
    mode: str
    graphs: int
    seqs: int
    tokens: int
    length: int
    share: float
    cache_bytes: int
    shards: int
    stages: int
    """So many of the shards are stages of a pipeline."""
    cache_bytes_each: float
    prefix_caching: bool
    drafter: str
    depth: int
    scheduled: bool
    """Whether the depth follows a schedule, and so can be lowered while it runs."""
    ranks: int
    """They are those of data parallelism."""


class World:
    def __init__(self, scenario, seed):
        self.scenario, self.seed = scenario, seed
        self.card, self.checkpoint = scenario.card, scenario.model.checkpoint
        draw = self._draw("costs")
        base, model = fitted("h100"), scenario.model
        depth = self.checkpoint.layers / 36 * (1.4 if self.checkpoint.moe else 1)
        host = depth * draw.lognormvariate(-0.4 * (self.card.sm != 90), 0.3)  # Desktops have faster cores.
        self._costs = base._replace(
            weights=base.weights * model.read / self.card.bandwidth * draw.lognormvariate(0, 0.2),
            token=base.token * model.work / self.card.compute * draw.lognormvariate(0, 0.2),
            cache=base.cache * self._token_bytes(2, 1) / 147_456 / self.card.bandwidth * draw.lognormvariate(0, 0.3),
            stream=base.stream * draw.lognormvariate(0, 0.3),
            piecewise=base.piecewise * host,
            launch=base.launch * host,
            eager=base.eager * host,
            marlin=base.marlin * draw.lognormvariate(-0.2, 0.25),
        )
        # Memory that a busy server needs beyond its share, and a batch past which a kernel slows down.
        self._spare_gib = draw.uniform(0.5, 1.5)
        self._cliff = draw.choice([None, None, 32, 64, 128]) if not scenario.defaults_win else None
        self._sampler_bytes = draw.uniform(3, 15)
        self.rank_penalty = self._draw("ranks").uniform(0, 0.2)

    def resolve(self, args):
        seqs, tokens = (1024, 8192) if self.card.gib > 70 else (256, 2048)
        tokens = args.get("max-num-batched-tokens", tokens)
        seqs, graphed = args.get("max-num-seqs", min(seqs, tokens)), not args.get("enforce-eager")
        fp8_cache, compilation = args.get("kv-cache-dtype") == "fp8", args.get("compilation-config", {})
        drafting = args.get("speculative-config") or {}
        depth = drafting.get("num_speculative_tokens", 0)
        native = "flashinfer_cutlass" if self.card.sm >= 100 else "marlin"
        attention = "FLASHINFER" if fp8_cache and self.card.sm != 90 else "FLASH_ATTN"
        attention = "TRITON_ATTN" if args.get("kv-cache-dtype") == _INT8 else attention
        return Config(
            linear=args.get("linear-backend", "cutlass" if self.checkpoint.format == "fp8" else native),
            moe=args.get("moe-backend", native) if self.checkpoint.moe else "",
            attention=args.get("attention-backend", attention),
            fp8_cache=fp8_cache,
            compiled=graphed and compilation.get("mode") != 0,
            mode=compilation.get("cudagraph_mode", "FULL_AND_PIECEWISE") if graphed else "NONE",
            graphs=min(args.get("max-cudagraph-capture-size", min(2 * seqs * (1 + depth), 512)), tokens) * graphed,
            seqs=seqs,
            tokens=tokens,
            length=args.get("max-model-len", self.checkpoint.max_length),
            share=args.get("gpu-memory-utilization", 0.92),
            cache_bytes=args.get("kv-cache-memory-bytes", 0),
            shards=args.get("tensor-parallel-size", 1) * args.get("pipeline-parallel-size", 1),
            stages=args.get("pipeline-parallel-size", 1),
            cache_bytes_each=_CACHE_BYTES.get(args.get("kv-cache-dtype"), 2),
            drafter=drafting.get("method", ""),
            depth=depth,
            scheduled="num_speculative_tokens_per_batch_size" in drafting,
            ranks=args.get("data-parallel-size", 1),
            prefix_caching=bool(args.get("enable-prefix-caching")),
        )

    def boot(self, config):
        """What the log would say, and the failure if there is one."""
        facts, failure = self._boot(config)
        # As in a real log, an error names the sizes or the kernel that it is about.
        return facts, failure and failure.but(evidence=f"simulated, with {config}")

    def _boot(self, config):
        checkpoint = self.checkpoint
        weights = checkpoint.weight_bytes / GIB / config.shards + 0.1
        if config.tokens < config.seqs:
            return Facts(min_max_num_batched_tokens=config.seqs), _failure(
                Cause.INVALID_CONFIG, "max-num-batched-tokens"
            )
        if failure := self.refusal(config):
            return Facts(), failure
        if config.shards * config.ranks > self.scenario.cards:
            return Facts(), _failure(Cause.INVALID_CONFIG, "tensor-parallel-size")
        if weights > self.card.gib - 0.5:
            return Facts(), _failure(Cause.WEIGHTS_OOM)
        block = (1072 if config.fp8_cache else 544) if checkpoint.attention == "hybrid" else None
        peak = config.tokens * (checkpoint.feed_forward_size * 5 / config.shards + checkpoint.hidden_size * 10) / GIB
        peak += config.seqs * checkpoint.vocabulary * self._sampler_bytes / GIB
        # A cold compile holds a copy of the embedding table. No winner may lean on a warm one.
        counted = config.compiled and not self.scenario.release.install.is_from(36)
        peak = max(peak, counted * 2 * checkpoint.vocabulary * checkpoint.hidden_size / config.shards / GIB)
        graphs = (
            checkpoint.layers
            / 48
            * (0.1 + config.graphs / (2500 if config.mode == "FULL_DECODE_ONLY" else 950))
            * bool(config.graphs)
        )
        room = config.cache_bytes / GIB or self.card.gib * config.share - weights - peak - graphs - 0.23
        capacity = int(room * GIB / self._token_bytes(config.cache_bytes_each, config.shards))
        facts = Facts(
            weights_gib=weights,
            graph_reserved_gib=graphs or None,
            kv_available_gib=None if config.cache_bytes else round(room, 2),
            max_model_len=min(capacity, checkpoint.max_length) if config.length == "auto" else config.length,
            block_size=block,
            kernels={
                layer: getattr(config, layer) for layer in ("linear", "moe", "attention") if getattr(config, layer)
            },
        )
        if capacity < max(facts.max_model_len, 1):
            return facts.but(estimated_max_model_len=capacity if capacity > 0 else None), _failure(
                Cause.KV_CACHE_TOO_SMALL
            )
        facts = facts.but(kv_cache_tokens=capacity, activation_gib=round(peak, 2))
        aligned = config.prefix_caching and not self.scenario.release.install.is_from(29)
        if block and aligned and block > config.tokens:
            return facts.but(min_max_num_batched_tokens=block), _failure(Cause.INVALID_CONFIG, "max-num-batched-tokens")
        if block and config.compiled and config.seqs > (blocks := capacity // block):
            return facts.but(max_num_seqs_limit=blocks), _failure(Cause.INVALID_CONFIG, "max-num-seqs")
        if not config.cache_bytes and self.card.gib * (1 - config.share) < self._spare_gib:
            return facts, _failure(Cause.GRAPH_CAPTURE_OOM if config.compiled else Cause.WARMUP_OOM)
        return facts, None

    def free_bytes(self, config):
        """What a busy server leaves free. A cache of a fixed size leaves plenty."""
        return int(GIB * (8 if config.cache_bytes else self.card.gib * (1 - config.share) - self._spare_gib))

    def refusal(self, config):
        int8_unread = config.cache_bytes_each == _CACHE_BYTES[_INT8] and config.attention != "TRITON_ATTN"
        if int8_unread or (config.fp8_cache and config.attention == "FLASH_ATTN" and self.card.sm != 90):
            return _failure(Cause.UNSUPPORTED_BACKEND, "attention-backend", "kv-cache-dtype")
        for layer in ("linear", "moe"):
            if (flaw := self._flaw(layer, getattr(config, layer))) in (Cause.UNSUPPORTED_BACKEND, Cause.TOOLCHAIN):
                return _failure(flaw, *[f"{layer}-backend"] * (flaw is Cause.UNSUPPORTED_BACKEND))
        return None

    def gpu_seconds(self, config, capacity, load, limits=None):
        """The part of the time that the GPU works. A slice shows nothing of a cliff, or of a contrary world."""
        return self._seconds(config, capacity, load, limits, {"piecewise": 0, "launch": 0, "eager": 0})

    def is_working_choice(self, layer, kernel):
        return not (self._is_automatic(layer, kernel) or self._flaw(layer, kernel))

    def is_garbage(self, config):
        return Cause.WRONG_OUTPUT in (self._flaw("linear", config.linear), self._flaw("moe", config.moe))

    def seconds(self, config, capacity, load, limits=None):
        seconds = self._seconds(config, capacity, load, limits, {})
        batch = min(
            (limits or config).seqs, load[3], self.for_prompts(capacity, load) / (load[1] + load[2] + sum(load[4:]))
        )
        return seconds * (1 + 0.2 * math.log2(batch / self._cliff) if self._cliff and batch > self._cliff else 1)

    def _seconds(self, config, capacity, load, limits, host):
        seqs, tokens = (limits or config).seqs, (limits or config).tokens
        capacity = self.for_prompts(capacity, load)
        setup = Setup(
            seqs,
            tokens,
            config.graphs // (1 + config.depth),
            config.graphs * (config.mode != "FULL_DECODE_ONLY"),
            config.compiled,
            capacity,
            config.fp8_cache,
        )
        costs = self._kernel_costs(
            config.linear, config.moe, config.attention, config.mode, config.shards // config.stages
        )
        # A pipeline shares the arithmetic of a batch, poorly, and a packed cache is dear to read. Both are assumptions.
        packed = config.cache_bytes_each < 2 and not config.fp8_cache
        costs = costs._replace(token=costs.token / config.stages**0.5, cache=costs.cache * (1 + packed), **host)
        seconds = load_seconds(costs, setup, *load)
        if config.drafter:
            reading = load_seconds(costs, setup, load[0], load[1], 2, *load[3:])
            drafted = self._drafted_time(config, costs, min(seqs, load[3]), with_host=not host, depth=sum(load[4:]))
            seconds = reading + max(seconds - reading, 0) * drafted
        return seconds

    def layout_seconds(self, config, capacity, load, limits=None, replicas=1):
        """The engines share the load evenly. They slow each other a little on the host, and ranks do so more."""
        engines, (requests, prompt, output, users, *depth) = config.ranks * replicas, load
        each = max(round(users / engines), 1)
        shared = (max(round(requests * each / users), 1), prompt, output, each, *depth) if engines > 1 else load
        ranks = 1 + self.rank_penalty * (config.ranks > 1)
        return self.seconds(config, capacity, shared, limits) * ranks * (1 + 0.004 * (engines - 1))

    def steady_ms(self, config, capacity, lengths, users, limits=None, replicas=1):
        """The first token and each further one, with so many users who never pause. Those that do not fit wait."""
        prompt, output = lengths
        engines = config.ranks * replicas
        each, room = math.ceil(users / engines), self.for_prompts(capacity, (1, prompt)) / (prompt + 0.7 * output)
        turn = (
            self.layout_seconds(config, capacity, (2 * each * engines, *lengths, each * engines), limits, replicas) / 2
        )
        running = max(min(each, (limits or config).seqs, int(room)), 1)
        reading = self.seconds(config, capacity, (1, prompt, 2, 1), limits) * (1 + math.log(running) / 2)
        served = turn * running / each
        return 1000 * (turn - served + min(reading, served / 2)), 1000 * max(served - reading, served / 2) / output

    def accepted_drafts(self, config, depth=0):
        """By position, for each step. Most text repeats little. Deep in a context, some drafters do far worse."""
        draw = self._draw("drafts", config.drafter)
        first = draw.choice([0.02, 0.05, 0.1, 0.45]) if config.drafter in _COPYING else draw.uniform(0.5, 0.93)
        decay = draw.uniform(0.55, 0.9)
        if depth:
            first = (
                min(first + 0.3, 0.7) if config.drafter in _COPYING else first * draw.uniform(0.3, 1) ** (depth / 5e4)
            )
        return [first * decay**position for position in range(config.depth) if not self.scenario.defaults_win]

    def _drafted_time(self, config, costs, batch, with_host, depth):
        """The time of a token, against that without speculation."""
        draw = self._draw("drafting", config.drafter)
        fixed, each = draw.uniform(0.02, 0.2), draw.uniform(0.04, 0.25) * (config.drafter not in _COPYING)
        plain, verifying = (math.hypot(costs.weights, costs.token * batch * n) for n in (1, 1 + config.depth))
        step = verifying / plain + fixed + each * config.depth
        if config.drafter not in _COPYING:
            # Some drafters keep the host busy. On an H100, a step with MTP took 6.7 ms at depth 1 and 10.1 at 5.
            host_ms = draw.choice([0, draw.uniform(0.5, 1.5)]) * (5.9 + 0.85 * config.depth)
            step = max(step, host_ms / plain * with_host) * self._draw("depth", config.depth).lognormvariate(0, 0.015)
        step += draw.choice([0, 0.1, 0.3]) * config.depth * depth / 5e4
        return step / (1 + sum(self.accepted_drafts(config, depth)))

    def for_prompts(self, capacity, load):
        """In a hybrid model each request also holds its recurrent state."""
        length = load[1] + sum(load[4:])
        return capacity * length / (length + 1500 * (self.checkpoint.attention == "hybrid"))

    def true_speed(self, args):
        """Output tokens a second without noise; zero for a launch that fails, is wrong, or loses context."""
        config = self.resolve(args)
        facts, failure = self.boot(config)
        if failure or self.is_garbage(config):
            return 0.0
        load = self.scenario.load
        return load[0] * load[2] / self.seconds(config, facts.kv_cache_tokens, load, lower_limits(args, config))

    def compile_key(self, config):
        length = self.checkpoint.max_length if config.length == "auto" else config.length  # It is fitted afterwards.
        seqs = config.seqs * self.scenario.release.install.is_from(36)
        return json.dumps(config._replace(seqs=seqs, share=0, cache_bytes=0, length=length)) if config.compiled else ""

    @functools.cache  # noqa: B019
    def _kernel_costs(self, linear, moe, attention, mode, shards):
        costs = self._costs
        shares = {"linear": 0.35, "moe": 0.65} if moe else {"linear": 1.0}
        read = work = 0
        for layer, kernel in zip(shares, (linear, moe), strict=False):
            reading, working = self._quality(layer, kernel)
            forgoes = kernel in _WEIGHT_ONLY and self.checkpoint.format != "int_weights"
            read += shares[layer] * reading * (0.9 if forgoes and self.card.sm >= 120 else 1)
            work += shares[layer] * working * (costs.marlin if forgoes else 1)
        split = shards**self.scenario.link.reading
        return costs._replace(
            weights=costs.weights * read / split + 0.02 * self.checkpoint.layers * (mode == "PIECEWISE"),
            token=costs.token * work / shards**self.scenario.link.computing,
            cache=costs.cache * self._quality("attention", attention)[0] ** 2 / shards,
        )

    def _is_automatic(self, layer, kernel):
        return kernel == getattr(self.resolve({"max-model-len": 1}), layer)

    def _quality(self, layer, kernel):
        """Its cost against the automatic choice, when reading weights and when computing."""
        if self._is_automatic(layer, kernel):
            return 1.0, 1.0
        draw = self._draw(layer, kernel)
        overall = draw.gauss(0.05, 0.12)
        logs = [overall + draw.gauss(0, 0.06) for _ in range(2)]
        return tuple(math.exp(abs(log) if self.scenario.defaults_win else log) for log in logs)

    @functools.cache  # noqa: B019
    def _flaw(self, layer, kernel):
        """One kernel in six that should run does not: it is refused, cannot be built, or computes garbage."""
        if not kernel or kernel == "marlin" or self._is_automatic(layer, kernel):
            return None
        flaws = [None, Cause.UNSUPPORTED_BACKEND, Cause.TOOLCHAIN, Cause.WRONG_OUTPUT]
        return self._draw("flaw", layer, kernel).choices(flaws, [15, 1.5, 1, 0.5])[0]

    def _token_bytes(self, each, shards):
        checkpoint = self.checkpoint
        return 2 * checkpoint.full_layers * max(checkpoint.kv_heads // shards, 1) * checkpoint.head_size * each

    def _draw(self, *subject):
        return random.Random(f"{self.seed}-{self.scenario.flags}-{subject}")


def lower_limits(args, config):
    """The limits that a launch holds its scheduler to, if it has any below those that it is booted with."""
    seqs, tokens = args.get("max-num-active-seqs"), args.get("max-num-scheduled-tokens")
    return Limits(seqs or config.seqs, tokens or config.tokens) if seqs or tokens else None


def _failure(cause, *suspects):
    return Failure(cause=cause, suspects=suspects)


class ContraryWorld(World):
    """A world in which the search's first guesses are wrong. Each seed turns three of them around."""

    def __init__(self, scenario, seed):
        super().__init__(scenario, seed)
        draw = self._draw("contrary")
        self._strength = draw.uniform(0.7, 1.3)
        self._turned = draw.sample(["batch", "step", "graphs", "weight-only", "piecewise", "fp8 cache"], 3)
        if "weight-only" in self._turned:
            self._costs = self._costs._replace(marlin=0.7)

    def seconds(self, config, capacity, load, limits=None):
        seqs, tokens = (limits or config).seqs, (limits or config).tokens
        # With "graphs" the host is so quick that they bring nothing, and padding a batch for them costs time.
        graphed = config._replace(graphs=config.tokens, compiled=True, mode="FULL_AND_PIECEWISE")
        slower = {
            "batch": 0.45 * max(math.log2(min(seqs, load[3]) / max(load[3] / 4, 1)), 0),
            "step": 0.1 * max(math.log2(min(tokens, load[1] * load[3]) / 512), 0),
            "graphs": 0.12 * bool(config.graphs),
            "weight-only": 0,
            "piecewise": 0.15 * (config.mode != "PIECEWISE"),
            "fp8 cache": 0.35 * config.fp8_cache,
        }
        seconds = super().seconds(graphed if "graphs" in self._turned else config, capacity, load, limits)
        return seconds * math.exp(self._strength * sum(slower[name] for name in self._turned))


class UpgradedWorld(World):
    """The same machine on another vLLM. One kernel is `broken`, and about one in three has another speed."""

    def __init__(self, scenario, seed, broken):
        super().__init__(scenario, seed)
        self._broken = broken

    def _quality(self, layer, kernel):
        draw = self._draw("upgrade", layer, kernel)
        factor = draw.lognormvariate(0, 0.12) if draw.random() < 1 / 3 else 1
        return tuple(factor * cost for cost in super()._quality(layer, kernel))

    def _flaw(self, layer, kernel):
        return Cause.UNSUPPORTED_BACKEND if (layer, kernel) == self._broken else super()._flaw(layer, kernel)
