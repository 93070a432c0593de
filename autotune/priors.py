"""The first guesses of the search, each with its unit and its source. A study's own observations overrule them.

Speeds are natural logarithms of a ratio, so 0.05 is about 5% faster. A spread is a standard deviation.
"""

from typing import Self


class Prior(float):
    """A number that stands in for a measurement until there is one."""

    unit: str
    source: str

    def __new__(cls, value: float, unit: str, source: str) -> Self:
        prior = super().__new__(cls, value)
        prior.unit, prior.source = unit, source
        return prior


_H100_LOADS = "read by eye from loads of an 8B FP8 model on an H100 with vLLM 0.26, in benchmarks/recorded"
_H100_BOOTS = "boots of vLLM 0.26 on an H100"
_H100_SLICES = "slices against whole models on an H100 with vLLM 0.26"
_VLLM_SOURCE = "read from vLLM's source"
_SIMULATION = "chosen on simulated studies, with seeds below 120"
_JUDGEMENT = "a judgement, fitted to no measurement"
_LOG = "log speed"

# How the sizes move the speed.
HALF_BATCH_GPU = Prior(32, "requests", _H100_LOADS)
"""The batch at which the fixed cost of a step equals the rest."""
HALF_BATCH_CPU = Prior(5, "requests", _JUDGEMENT)
HALF_STEP_GPU = Prior(350, "tokens", _H100_LOADS)
"""The same for a step that reads prompts."""
HALF_STEP_CPU = Prior(75, "tokens", _JUDGEMENT)
H100_PACE = Prior(24_000, "tokens read and written a second", _H100_LOADS)
"""On a slower card than this, the host is less of a limit."""
EAGER_DECODE_COST = Prior(4, "times a step's work", _H100_LOADS)
"""Launching each kernel from Python adds this much for one request, and half of it at HALF_BATCH_GPU."""
EAGER_PREFILL_STEP = Prior(600, "tokens", _H100_LOADS)
"""A step of this size that has no CUDA graph takes twice as long."""
EAGER_PREFILL_MOST = Prior(1.2, "ratio of that size to a step", _H100_LOADS)
EAGER_PREFILL_POWER = Prior(1.5, "exponent of that ratio", _H100_LOADS)
GRAPH_DOUBLING = Prior(0.005, f"{_LOG} a doubling", _SIMULATION)
"""The last step of a prompt is short, and gains from a graph even where full steps have none."""
LEAST_USEFUL_GRAPH = Prior(64, "tokens", _JUDGEMENT)
"""Smaller graphs than this do nothing for a longer step that reads a prompt."""
UNCOMPILED = Prior(-0.15, _LOG, _JUDGEMENT)
"""Without torch.compile, small kernels stay unfused."""
PREEMPTION = Prior(-0.04, _LOG, _H100_LOADS)
OUTPUT_IN_CACHE = Prior(0.75, "share of an answer's tokens", _JUDGEMENT)
OUTPUT_TOKEN_COST = Prior(4, "prompt tokens", _JUDGEMENT)

# How the other knobs move it.
TENSOR_PARALLEL_SCALING = Prior(0.35, "exponent of the number of GPUs", _JUDGEMENT)
PIPELINE_SCALING = Prior(0.2, "exponent of the number of stages", _JUDGEMENT)
DATA_PARALLEL = Prior(-0.05, _LOG, _JUDGEMENT)
"""vLLM's own ranks share one front end, and a mixture's wait for each other. Plain replicas do neither."""
PACKED_CACHE = Prior(-0.15, _LOG, _JUDGEMENT)
"""Attention must unpack a cache of integers or of 4-bit numbers as it reads it."""
CHOSEN_KERNEL = Prior(-0.025, _LOG, _JUDGEMENT)
"""vLLM's own choice of a kernel is more often right than wrong."""
WEIGHT_ONLY_ALONE = Prior(0.05, _LOG, _H100_LOADS)
"""A kernel such as Marlin, for one request, against one that computes in the checkpoint's format."""
WEIGHT_ONLY_FALL = Prior(0.35, _LOG, _H100_LOADS)
WEIGHT_ONLY_BATCH = Prior(48, "requests", _H100_LOADS)
"""By this batch it has lost WEIGHT_ONLY_FALL."""
PIECEWISE_GRAPHS = Prior(-0.08, _LOG, _JUDGEMENT)
SPECULATION_BATCH = Prior(8, "requests at once", _JUDGEMENT)
"""Above this, the GPU has too little time to spare for drafts to be worth a boot."""
MODEL_DRAFT_ACCEPTED = Prior(0.7, "tokens a step", _JUDGEMENT)
COPIED_DRAFT_ACCEPTED = Prior(0.1, "tokens a step", _JUDGEMENT)
"""These two are for a draft's first token."""
NEXT_DRAFT_ACCEPTED = Prior(0.7, "share of the position before", _JUDGEMENT)
DRAFT_STEP_COST = Prior(0.12, "share of a step, for each token drafted", _JUDGEMENT)
DRAFTER_COST = Prior(0.2, "share of a step, at any depth", _SIMULATION)
WITHOUT_OWN_DRAFTER = Prior(0.08, _LOG, _SIMULATION)
"""This gain is expected of turning a launch's drafter off: where it keeps the host busy, it costs several steps."""
BUSY_HOST_REQUESTS = Prior(128, "requests at once", _JUDGEMENT)
LONG_PROMPT = Prior(2048, "tokens", _JUDGEMENT)

# How far the truth may lie from those guesses.
GUESS_SPREAD = Prior(0.35, "share of each guess", _SIMULATION)
LINEAR_SPREAD = Prior(0.07, _LOG, _JUDGEMENT)
MOE_SPREAD = Prior(0.09, _LOG, _JUDGEMENT)
ATTENTION_SPREAD = Prior(0.05, _LOG, _JUDGEMENT)
EXPERT_PARALLEL_SPREAD = Prior(0.05, _LOG, _JUDGEMENT)
KV_DTYPE_SPREAD = Prior(0.025, _LOG, _JUDGEMENT)
EAGER_SPREAD = Prior(0.12, _LOG, _SIMULATION)
GRAPH_MODE_SPREAD = Prior(0.02, _LOG, _SIMULATION)
TENSOR_PARALLEL_SPREAD = Prior(0.12, _LOG, _JUDGEMENT)
SPECULATION_SPREAD = Prior(0.15, _LOG, _JUDGEMENT)
OFFLOADING_SPREAD = Prior(0.05, _LOG, _JUDGEMENT)
MINOR_KNOB_SPREAD = Prior(0.02, _LOG, _JUDGEMENT)
OTHER_KNOB_SPREAD = Prior(0.08, _LOG, _JUDGEMENT)
RUNNING_SPREAD = Prior(0.06, _LOG, _SIMULATION)
"""This and the next three are for the requests that run, those admitted, the tokens of a step, and the graphs."""
ADMITTED_SPREAD = Prior(0.02, _LOG, _SIMULATION)
STEP_SPREAD = Prior(0.04, _LOG, _SIMULATION)
GRAPH_SIZE_SPREAD = Prior(0.008, _LOG, _SIMULATION)
DEPTH_SPREAD = Prior(0.02, _LOG, _SIMULATION)
BATCH_LENGTH_SCALE = Prior(1.5, "doublings", _SIMULATION)
"""The speed stays alike over this change of the batch."""
STEP_LENGTH_SCALE = Prior(2, "doublings", _SIMULATION)
GRAPH_SIZE_LENGTH_SCALE = Prior(3, "doublings", _SIMULATION)
SPREAD_UNDER_SLO = Prior(4, "times the spread of the sizes", _JUDGEMENT)
"""A limit on latency makes the batch limits matter more."""
EAGER_CARRIES_OVER = Prior(0.5, "correlation", _SIMULATION)
"""What a value brings in eager mode says so much about what it brings with CUDA graphs."""
INTERACTION_SPREAD = Prior(0.018, _LOG, _SIMULATION)

# What holds instead, once the trials fit the guesses worse than they fit no guesses at all.
GUESSES_FAIL = Prior(0.1, "chance", _SIMULATION)
SURPRISE = Prior(0.005, _LOG, _SIMULATION)
"""This gain is expected of any value that no trial has had, whatever the guess at it."""
BATCH_CLIFF = Prior(0.2, "chance", _SIMULATION)
"""The guesses hold, but a kernel slows down past some batch."""
UNGUIDED_GUESS_SPREAD = Prior(0.4, "share of each guess", _SIMULATION)
UNGUIDED_LOCAL_SPREAD = Prior(0.15, _LOG, _SIMULATION)
CHOICE_LENGTH_SCALE = Prior(0.25, _LOG, _SIMULATION)
"""Points stay alike while the spreads of the choices in which they differ add up to less than this."""
UNGUIDED_GRAPHS_SPREAD = Prior(0.6, _LOG, _SIMULATION)
UNGUIDED_SIZE_FACTOR = Prior(4, "times the spread of the sizes", _SIMULATION)
UNGUIDED_SIZE_SPREAD = Prior(0.1, f"least {_LOG}", _SIMULATION)

# The survey of kernels, and the limit that the host sets.
SURVEY_ERROR = Prior(0.02, _LOG, _H100_SLICES)
SURVEY_SPREAD = Prior(0.3, "share of what it predicts", _H100_SLICES)
"""Less GPU time brings about as much speed."""
SURVEY_BATCH_SPREAD = Prior(0.3, "share of a knob's spread, for each doubling", _JUDGEMENT)
"""A prediction holds less, the further the batch is from the survey's."""
GAPS_BETWEEN_KERNELS = Prior(0.08, "share of the GPU's time", _H100_SLICES)
HOST_OVERLAP = Prior(8, "exponent", _H100_SLICES)
"""A step takes this norm of the GPU's time and the host's: nearly the longer of the two."""
MIXED_HOST_OVERLAP = Prior(2, "exponent", _SIMULATION)
"""The same over a load in which the GPU may wait only in the steps that read prompts, and be the limit in the rest."""
BEST_KERNEL_TIME = Prior(0.75, "share of the GPU's time", _JUDGEMENT)
HOST_LIMIT_GAIN = Prior(0.03, _LOG, _JUDGEMENT)
"""The host is the limit where even BEST_KERNEL_TIME would bring less than this."""
SPREAD_AT_THE_LIMIT = Prior(0.25, "share of a knob's spread", _JUDGEMENT)
"""So much is left to a kernel where the host is the limit, and to a knob for the host where the GPU is."""
SLICE_BOOT = Prior(20, "seconds", _H100_SLICES)
SLICE_LOAD = Prior(2, "seconds", _H100_SLICES)
SLICE_OVERHEAD = Prior(2 * 2**30, "bytes", _JUDGEMENT)
"""A slice takes this for its CUDA context, activations and graphs."""
RECURRENT_STATE = Prior(8 * 2**20, "bytes a request and layer", _JUDGEMENT)

# How much of an earlier study holds. The correlations of all that has changed are multiplied.
AFTER_NOTHING = Prior(0.98, "correlation", _JUDGEMENT)
AFTER_VLLM = Prior(0.85, "correlation", _SIMULATION)
AFTER_DRIVER = Prior(0.95, "correlation", _JUDGEMENT)
AFTER_DEVICE = Prior(0.6, "correlation", _JUDGEMENT)
AFTER_WEIGHTS = Prior(0.98, "correlation", _JUDGEMENT)
"""This is for a fine-tune of the same shape and format."""
AFTER_FLAGS = Prior(0.9, "correlation", _JUDGEMENT)
AFTER_WORKLOAD = Prior(0.75, "correlation", _JUDGEMENT)
MEMORY_FAILURE_CURED = Prior(0.2, "chance", _JUDGEMENT)
"""A setting that ran out of memory on this card serves after another change."""
NEW_IN_RELEASE = Prior(0.03, _LOG, _JUDGEMENT)
"""This gain is expected of a value that the earlier study could not have."""

# Noise and risk.
REPEAT_NOISE = Prior(0.03, _LOG, _JUDGEMENT)
REPEAT_NOISE_WEIGHT = Prior(3, "repeats", _JUDGEMENT)
BOOT_NOISE = Prior(0.04, _LOG, _H100_BOOTS)
"""Boots of one launch differed by 0% to 8% there."""
DAY_DRIFT = Prior(0.05, _LOG, _JUDGEMENT)
"""A machine may be so much slower on another day, through its clocks, its heat and its neighbours."""
BOOT_NOISE_WEIGHT = Prior(2, "boots", _JUDGEMENT)
ABANDONED_NOISE = Prior(0.15, _LOG, _JUDGEMENT)
NEW_VALUE_SERVES = Prior(0.92, "chance", _JUDGEMENT)
"""A value that has never served, such as a kernel, boots and answers well with this chance."""

# Boot times. The first boot of a study rescales them.
BOOT_START = Prior(10, "seconds", _H100_BOOTS)
BOOT_WEIGHTS = Prior(0.7, "seconds a GiB", _H100_BOOTS)
BOOT_IMPORTS = Prior(35, "seconds", _H100_BOOTS)
BOOT_GRAPHS = Prior(10, "seconds for graphs up to 512 tokens", _H100_BOOTS)
BOOT_COMPILE = Prior(80, "seconds", _H100_BOOTS)
BOOT_NEW_KERNELS = Prior(10, "seconds", _H100_BOOTS)
BOOT_GATED_DELTA_NET = Prior(90, "seconds", _H100_BOOTS)
"""Triton builds and tunes the kernels of such layers for each new compilation."""
BOOT_FLASHINFER_BUILD = Prior(300, "seconds", _H100_BOOTS)
BOOT_PART_SPREAD = Prior(0.7, "share of each of those", _JUDGEMENT)
FLASHINFER_BUILD_SPREAD = Prior(0.25, "share of a build", _JUDGEMENT)
FIRST_BOOT_SPREAD = Prior(2, "times FIRST_BOOT_ONLY", _JUDGEMENT)
BOOT_SCATTER = Prior(0.08, "share of a boot", _JUDGEMENT)
FIRST_BOOT_ONLY = Prior(0.3, "share of the first boot", _JUDGEMENT)
"""Downloads, byte code and the disk's cache are paid for once."""
CACHED_COMPILE = Prior(0.2, "share of a compile", _H100_BOOTS)

# Memory. The nearest boot's log gives the level, so these only shape the differences.
ENCODER_BYTES = Prior(2**30, "bytes", _JUDGEMENT)
"""A multimodal encoder takes this, with its activations."""
PREDICTION_LAYER_SIZE = Prior(2, "layers of the model", _JUDGEMENT)
"""Prediction layers are seldom quantized."""
OUTSIDE_TORCH = Prior(0.25 * 2**30, "bytes", _H100_BOOTS)
OUTSIDE_THE_SHARE = Prior(0.6 * 2**30, "bytes", _H100_BOOTS)
"""The CUDA context takes this, with what graphs need beyond their estimate."""
GRAPH_BYTES = Prior(2**17, "bytes a graph and layer", _JUDGEMENT)
SAMPLER_BYTES = Prior(16, "bytes a logit", _VLLM_SOURCE)
"""Sorting the logits of a full batch keeps about four float32 copies of them."""
LOADED_WEIGHTS = Prior(0.85, "least share of the checkpoint", _JUDGEMENT)
"""A checkpoint may hold layers that are never loaded."""
CAPACITY_ERROR = Prior(0.005, "share of the cache's tokens", _H100_BOOTS)
ADVISORY_CAPACITY_ERROR = Prior(0.05, "share of the cache's tokens", _JUDGEMENT)
"""The same for hybrid and sliding-window models."""
