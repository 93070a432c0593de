"""Values of `--speculative-config`: a drafter, and the depth to which it drafts."""

import json
from typing import Any

from autotune import priors
from autotune.hardware.checkpoint import Checkpoint
from autotune.launch.launch import Launch

Config = dict[str, Any]
DEPTH = "num_speculative_tokens"
MOST_DEPTH = 5
NGRAM: Config = {"method": "ngram", "prompt_lookup_max": 4, "prompt_lookup_min": 2}
SUFFIX: Config = {"method": "suffix", "suffix_decoding_max_cached_requests": 0}
"""Suffix decoding without its corpus of earlier answers, which a workload that is sent again would flatter."""
SAMPLED: Config = {"draft_sample_method": "probabilistic"}
SCHEDULE = "num_speculative_tokens_per_batch_size"
_RATES, _LENGTH = "synthetic_acceptance_rates", "synthetic_acceptance_length"


def as_config(value: Any, launch: Launch) -> Config:
    """The knob's value as a mapping, also where the launch gives it by `--spec-method` and its siblings."""
    if isinstance(value, dict) or not value:
        return value or {}
    flags = {"method": "spec-method", "model": "spec-model", DEPTH: "spec-tokens"}
    return {key: launch.args[flag] for key, flag in flags.items() if flag in launch.args}


def depth_of(config: Config) -> int:
    """The number of speculative tokens. It defaults to one, since vLLM takes the drafter's own, usually one."""
    depth = config.get(DEPTH, 1) if config else 0
    return depth if type(depth) is int and depth >= 0 else 1


def drafter_of(config: Config) -> str:
    """The drafter's identity: the config as JSON, without its depth. Empty without speculation."""
    rest = {key: value for key, value in config.items() if key not in (DEPTH, SCHEDULE, _RATES, _LENGTH)}
    return json.dumps(rest, sort_keys=True) if config else ""


def copies_text(drafter: str) -> bool:
    """Whether this is an n-gram or suffix drafter, which runs no model and proposes only where the text repeats."""
    return any(f'"method": "{method}' in drafter for method in ("ngram", "suffix"))


def has_weights(config: Config) -> bool:
    return bool(config) and not copies_text(drafter_of(config))


def at_each_depth(config: Config) -> list[Config]:
    rates = config.get(_RATES)
    if isinstance(rates, list):
        return [config | {DEPTH: depth, _RATES: rates[:depth]} for depth in range(1, len(rates) + 1)]
    if _LENGTH in config:
        return [config]
    return [config | {DEPTH: depth} for depth in range(1, max(MOST_DEPTH, depth_of(config)) + 1)]


def with_every_depth(config: Config, seqs: int) -> Config:
    """The config of a server whose depth can be lowered while it runs.

    vLLM captures CUDA graphs for each depth of a schedule, up to the largest batch that has it. So each lower depth
    gets one of the largest batches, which the load must not reach.
    """
    depth = depth_of(config)
    lower = ([seqs + 1 - each, seqs + 1 - each, each] for each in range(depth - 1, 0, -1))
    return config | {SCHEDULE: [[1, seqs + 1 - depth, depth], *lower]}


def is_synthetic(config: Config) -> bool:
    """Whether acceptance is synthetic: vLLM then accepts drafts at random, and its answers are wrong."""
    return config.get("rejection_sample_method") == "synthetic"


def without_synthetic_acceptance(launch: Launch) -> Launch:
    config = launch.args.get("speculative-config")
    if not (isinstance(config, dict) and is_synthetic(config)):
        return launch
    real = {key: value for key, value in config.items() if key not in ("rejection_sample_method", _RATES, _LENGTH)}
    return launch.but(args=launch.args | {"speculative-config": real})


def drafter_cache(config: Config, target: Checkpoint, drafts: dict[str, Checkpoint]) -> float:
    """The KV cache that a drafter keeps for a token, as a share of the model's. An unknown one is taken as a layer."""
    if not has_weights(config):
        return 0
    known, layers = drafts.get(str(config.get("model"))), max(target.full_layers, 1)
    own = known.full_layers * known.kv_heads * known.head_size if known else 0
    width = target.kv_heads * target.head_size
    return own / (layers * width) if own and width and target.attention != "mla" else 1 / layers


def drafter_bytes(config: Config, target: Checkpoint, drafts: dict[str, Checkpoint]) -> float:
    """The estimated size of a drafter's weights, used until a boot has shown the real one."""
    if not has_weights(config):
        return 0
    if known := drafts.get(str(config.get("model"))):
        shaped = (
            2
            * known.hidden_size
            * (known.layers * (4 * known.hidden_size + 3 * known.feed_forward_size) + known.vocabulary)
        )
        return known.weight_bytes or shaped
    return priors.PREDICTION_LAYER_SIZE * target.weight_bytes / max(target.layers, 1)
