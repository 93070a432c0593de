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
HALF_BATCH = Prior(32, "requests", _H100_LOADS)
"""The batch at which the fixed cost of a step equals the rest."""
HALF_STEP = Prior(350, "tokens", _H100_LOADS)
"""The same for a step that reads prompts."""
H100_PACE = Prior(24_000, "tokens read and written a second", _H100_LOADS)
"""The pace of an H100. On a slower card, the host is less of a limit."""
EAGER_DECODE_COST = Prior(4, "times a step's work", _H100_LOADS)
"""The cost of launching each kernel from Python, for one request. It is half of that at HALF_BATCH."""
EAGER_PREFILL_STEP = Prior(600, "tokens", _H100_LOADS)
"""The size of a step that takes twice as long without a CUDA graph."""
EAGER_PREFILL_POWER = Prior(1.5, "exponent of that ratio", _H100_LOADS)
GRAPH_DOUBLING = Prior(0.005, f"{_LOG} a doubling", _SIMULATION)
"""The gain of larger graphs. The last step of a prompt is short, and gains even where full steps have none."""
LEAST_USEFUL_GRAPH = Prior(64, "tokens", _JUDGEMENT)
"""The smallest graph that does anything for a longer step that reads a prompt."""
UNCOMPILED = Prior(-0.15, _LOG, _JUDGEMENT)
"""The cost of doing without torch.compile, which leaves small kernels unfused."""
PREEMPTION = Prior(-0.04, _LOG, _H100_LOADS)
OUTPUT_IN_CACHE = Prior(0.75, "share of an answer's tokens", _JUDGEMENT)
OUTPUT_TOKEN_COST = Prior(4, "prompt tokens", _JUDGEMENT)

# How the other knobs move it.
TENSOR_PARALLEL_SCALING = Prior(0.35, "exponent of the number of GPUs", _JUDGEMENT)
PACKED_CACHE = Prior(-0.15, _LOG, _JUDGEMENT)
"""The cost of a cache of integers or of 4-bit numbers, which attention must unpack as it reads."""
CHOSEN_KERNEL = Prior(-0.025, _LOG, _JUDGEMENT)
"""The cost of overruling vLLM's choice of a kernel, which is more often right than wrong."""
WEIGHT_ONLY_FALL = Prior(0.35, _LOG, _H100_LOADS)
"""What a kernel such as Marlin loses at a large batch, against one that computes in the checkpoint's format."""
WEIGHT_ONLY_BATCH = Prior(48, "requests", _H100_LOADS)
"""The batch by which it has lost all of that."""
PIECEWISE_GRAPHS = Prior(-0.08, _LOG, _JUDGEMENT)
SPECULATION_BATCH = Prior(8, "requests at once", _JUDGEMENT)
"""The batch above which the GPU has too little time to spare for drafts to be worth a boot."""
COPIED_DRAFT_ACCEPTED = Prior(0.1, "tokens a step", _JUDGEMENT)
"""The acceptance of the first token of an n-gram or suffix draft."""
DRAFT_ACCEPTED = Prior(0.7, "share of the position before, or of the steps for a first token", _JUDGEMENT)
DRAFT_STEP_COST = Prior(0.12, "share of a step, for each token drafted", _JUDGEMENT)
DRAFTER_COST = Prior(0.2, "share of a step, at any depth", _SIMULATION)
WITHOUT_OWN_DRAFTER = Prior(0.08, _LOG, _SIMULATION)
"""The gain expected of turning a launch's drafter off. Where it keeps the host busy, it costs several steps."""
BUSY_HOST_REQUESTS = Prior(16, "requests at once", _JUDGEMENT)
LONG_PROMPT = Prior(2048, "tokens", _JUDGEMENT)

# How far the truth may lie from those guesses.
GUESS_SPREAD = Prior(0.35, "share of each guess", _SIMULATION)
EAGER_SPREAD = Prior(0.12, _LOG, _SIMULATION)
SPECULATION_SPREAD = Prior(0.15, _LOG, _JUDGEMENT)
MINOR_KNOB_SPREAD = Prior(0.02, _LOG, _JUDGEMENT)
KNOB_SPREAD = Prior(0.07, _LOG, _JUDGEMENT)
RUNNING_SPREAD = Prior(0.06, _LOG, _SIMULATION)
"""The spread for the number of requests that run."""
STEP_SPREAD = Prior(0.04, _LOG, _SIMULATION)
GRAPH_SIZE_SPREAD = Prior(0.008, _LOG, _SIMULATION)
BATCH_LENGTH_SCALE = Prior(1.5, "doublings", _SIMULATION)
"""The change of the batch over which the speed stays alike."""
STEP_LENGTH_SCALE = Prior(2, "doublings", _SIMULATION)
GRAPH_SIZE_LENGTH_SCALE = Prior(3, "doublings", _SIMULATION)
INTERACTION_SPREAD = Prior(0.018, _LOG, _SIMULATION)

# What holds instead, once the trials fit the guesses worse than they fit no guesses at all.
GUESSES_FAIL = Prior(0.1, "chance", _SIMULATION)
SURPRISE = Prior(0.005, _LOG, _SIMULATION)
"""The gain expected of any value that has not had a look on its own, whatever the guess at it."""
HALF_THE_BATCH = Prior(0.0004, _LOG, _JUDGEMENT)
"""The same for screening half of the leader's batch, where no trial ran fewer requests. It takes a long budget."""
BATCH_CLIFF = Prior(0.2, "chance", _SIMULATION)
"""The chance that the guesses hold, but a kernel slows down past some batch."""
CHOICES_SURPRISE = Prior(0.1, "chance", _SIMULATION)
"""The chance that the guesses hold, but some choice moves the speed far more than its spread allows."""
SURPRISING_SPREAD = Prior(0.12, _LOG, _SIMULATION)
"""The least spread of every choice then."""
SURPRISING_LOCAL_SPREAD = Prior(0.05, _LOG, _SIMULATION)
"""How far a choice may then act otherwise beside one set of choices than beside another."""
UNGUIDED_LOCAL_SPREAD = Prior(0.15, _LOG, _SIMULATION)
CHOICE_LENGTH_SCALE = Prior(0.25, _LOG, _SIMULATION)
"""The sum of the spreads of differing choices up to which two points stay alike."""
UNGUIDED_GRAPHS_SPREAD = Prior(0.6, _LOG, _SIMULATION)
UNGUIDED_SIZE_FACTOR = Prior(4, "times the spread of the sizes", _SIMULATION)

# The survey of kernels, and the limit that the host sets.
SURVEY_ERROR = Prior(0.02, _LOG, _H100_SLICES)
SURVEY_BATCH_SPREAD = Prior(0.3, "share of a knob's spread, for each doubling", _JUDGEMENT)
"""The doubt that a prediction gains as the batch moves away from the survey's."""
GAPS_BETWEEN_KERNELS = Prior(0.08, "share of the GPU's time", _H100_SLICES)
HOST_OVERLAP = Prior(8, "exponent", _H100_SLICES)
"""The norm of the GPU's time and the host's that a step takes: nearly the longer of the two."""
MIXED_HOST_OVERLAP = Prior(2, "exponent", _SIMULATION)
"""The same over a load in which the GPU may wait only in the steps that read prompts, and be the limit in the rest."""
BEST_KERNEL_TIME = Prior(0.75, "share of the GPU's time", _JUDGEMENT)
HOST_LIMIT_GAIN = Prior(0.03, _LOG, _JUDGEMENT)
"""The gain of BEST_KERNEL_TIME below which the host counts as the limit."""
SPREAD_AT_THE_LIMIT = Prior(0.25, "share of a knob's spread", _JUDGEMENT)
"""What is left to a kernel where the host is the limit, and to a knob for the host where the GPU is."""
SLICE_BOOT = Prior(40, "seconds", "two surveys on an H200 with vLLM 0.36, in tests/data/studies")
SLICE_LOAD = Prior(2, "seconds", _H100_SLICES)
SLICE_OVERHEAD = Prior(2 * 2**30, "bytes", _JUDGEMENT)
"""What a slice takes for its CUDA context, activations and graphs."""
RECURRENT_STATE = Prior(8 * 2**20, "bytes a request and layer", _JUDGEMENT)

# How much of an earlier study holds. The correlations of all that has changed are multiplied.
AFTER_NOTHING = Prior(0.98, "correlation", _JUDGEMENT)
AFTER_A_CHANGE = Prior(0.85, "correlation", _SIMULATION)
"""What holds after another vLLM, another card, other flags or another workload."""
MEMORY_FAILURE_CURED = Prior(0.2, "chance", _JUDGEMENT)
"""The chance that a setting which ran out of memory on this card serves after another change."""
NEW_IN_RELEASE = Prior(0.03, _LOG, _JUDGEMENT)
"""The gain expected of a value that the earlier study could not have."""

# Noise and risk.
REPEAT_NOISE = Prior(0.03, _LOG, _JUDGEMENT)
REPEAT_NOISE_WEIGHT = Prior(3, "repeats", _JUDGEMENT)
BOOT_NOISE = Prior(0.04, _LOG, _H100_BOOTS)
"""The noise between boots of one launch, which differed by 0% to 8% there."""
DAY_DRIFT = Prior(0.05, _LOG, _JUDGEMENT)
"""How much slower a machine may be on another day, through its clocks, its heat and its neighbours."""
BOOT_NOISE_WEIGHT = Prior(2, "boots", _JUDGEMENT)
ABANDONED_NOISE = Prior(0.15, _LOG, _JUDGEMENT)
NEW_VALUE_SERVES = Prior(0.92, "chance", _JUDGEMENT)
"""The chance that a value which has never served, such as a kernel, boots and answers well."""
SURVEYED_VALUE_SERVES = Prior(0.97, "chance", _JUDGEMENT)
"""The same once it has run on a slice, which shows neither its answers nor the whole model's memory."""

# Boot times. The first boot of a study rescales them.
BOOT_START = Prior(10, "seconds", _H100_BOOTS)
BOOT_WEIGHTS = Prior(0.7, "seconds a GiB", _H100_BOOTS)
BOOT_IMPORTS = Prior(35, "seconds", _H100_BOOTS)
BOOT_GRAPHS = Prior(10, "seconds for graphs up to 512 tokens", _H100_BOOTS)
FORKED_GRAPHS = Prior(0.6, "share of that time", "a 35B hybrid on an H200 with vLLM 0.36")
"""What is left of it on a forked boot, which warms up fewer graphs."""
BOOT_COMPILE = Prior(80, "seconds", _H100_BOOTS)
BOOT_COMPILE_TODAY = Prior(35, "seconds", "four models on an H200 with vLLM 0.36, which took 14 to 55 s")
BOOT_NEW_KERNELS = Prior(10, "seconds", _H100_BOOTS)
BOOT_GATED_DELTA_NET = Prior(90, "seconds", _H100_BOOTS)
"""The time in which Triton builds and tunes the kernels of such layers, unless it can copy them."""
BOOT_FLASHINFER_BUILD = Prior(300, "seconds", _H100_BOOTS)
BOOT_SHORT_BUILD = Prior(50, "seconds", "Humming on an H200 with 16 cores, which delayed three slices by 16 to 93 s")
BOOT_ATTENTION_BUILD = Prior(30, "seconds", "three boots with FlashAttention 4, which took 18 to 45 s longer")
BOOT_PART_SPREAD = Prior(0.7, "share of each of those", _JUDGEMENT)
FIRST_BOOT_SPREAD = Prior(2, "times FIRST_BOOT_ONLY", _JUDGEMENT)
BOOT_SCATTER = Prior(0.08, "share of a boot", _JUDGEMENT)
FIRST_BOOT_ONLY = Prior(0.3, "share of the first boot", _JUDGEMENT)
"""What is paid for only once: downloads, byte code and the disk's cache."""
CACHED_COMPILE = Prior(0.2, "share of a compile", _H100_BOOTS)
RETRACED_COMPILE = Prior(0.65, "share of a compile", "SmolLM2 on two H200 hosts with vLLM 0.36")
"""The same for a model of Transformers, which is traced again at every boot."""

# Memory. The nearest boot's log gives the level, so these only shape the differences.
ENCODER_BYTES = Prior(2**30, "bytes", _JUDGEMENT)
"""What a multimodal encoder takes, with its activations."""
PREDICTION_LAYER_SIZE = Prior(2, "layers of the model", _JUDGEMENT)
"""The size of a prediction layer, which is seldom quantized."""
OUTSIDE_TORCH = Prior(0.25 * 2**30, "bytes", _H100_BOOTS)
OUTSIDE_THE_SHARE = Prior(0.6 * 2**30, "bytes", _H100_BOOTS)
"""What the CUDA context takes, with what graphs need beyond their estimate."""
GRAPH_BYTES = Prior(2**17, "bytes a graph and layer", _JUDGEMENT)
SAMPLER_BYTES = Prior(16, "bytes a logit", _VLLM_SOURCE)
"""The sampler's memory. Sorting the logits of a full batch keeps about four float32 copies of them."""
LOADED_WEIGHTS = Prior(0.85, "least share of the checkpoint", _JUDGEMENT)
"""The part of a checkpoint that is surely loaded. It may hold layers that never are."""
CAPACITY_ERROR = Prior(0.005, "share of the cache's tokens", _H100_BOOTS)
ADVISORY_CAPACITY_ERROR = Prior(0.05, "share of the cache's tokens", _JUDGEMENT)
"""The same for hybrid and sliding-window models."""
