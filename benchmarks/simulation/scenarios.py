"""The simulated cards, models and launches."""

from pathlib import Path
from typing import NamedTuple

from autotune.engine.deployment import Deployment
from autotune.engine.dry_runner import Reply
from autotune.engine.install import Flag, Install, parse_help
from autotune.engine.questions import questioned
from autotune.hardware.checkpoint import Checkpoint
from autotune.hardware.gpus import Gpu
from autotune.hardware.model_slice import Cache, ModelSlice
from autotune.study.setup.definition import define
from autotune.study.setup.plan import make_problem, values_to_ask
from autotune.study.setup.spec import StudySpec
from benchmarks.simulation.gates import reply

GIB = 2**30
_HELP = Path(__file__).parents[2] / "tests/data/captured/v026_help.txt"
INSTALL = Install(version="0.26.0", flags=parse_help(_HELP.read_text()), python="python")


class Release(NamedTuple):
    """A vLLM, with the seconds of the parts of its boots."""

    install: Install
    imports: float
    eager: float
    """The rest of an eager boot, but for reading the weights."""
    graphs: float
    """Capturing graphs for up to 512 tokens."""
    cached_compile: float
    compile: float
    slices: float
    """Booting and warming up the slices of a survey, side by side."""
    forked_graphs: float = 1
    """The share of the time for graphs that a forked boot takes."""
    humming_build: float = 0
    """Humming's first use for a kind of layer, which added 16 to 93 s on 16 cores."""
    flash_attention_build: float = 0
    """FlashAttention's first use with an fp8 cache, which added 18 to 45 s."""


V026 = Release(INSTALL, imports=39, eager=10, graphs=9, cached_compile=15, compile=105, slices=15)
"""From the recorded boots of the 8B model."""
V036 = Release(
    INSTALL.but(version="0.36.0", flags=INSTALL.flags | {"max-num-active-seqs": Flag()}),
    imports=33, eager=10, graphs=8, cached_compile=0.5, compile=35, slices=43, forked_graphs=0.6,
    humming_build=50, flash_attention_build=30,
)  # fmt: skip
"""The middle of what short studies took on H200s."""


class Card(NamedTuple):
    name: str
    gib: float
    sm: int
    bandwidth: float
    """This and `compute` are shares of an H100's, from the data sheets."""
    compute: float


class Model(NamedTuple):
    checkpoint: Checkpoint
    read: float
    """This and `work` are shares of the 8B FP8 model's: the weights that a step reads, and the work of a token."""
    work: float


class Link(NamedTuple):
    """The exponents by which tensor parallelism divides the time of reading weights, and of computing. All assumed."""

    reading: float
    computing: float


FAST_LINK, USUAL_LINK, SLOW_LINK = Link(0.92, 0.9), Link(0.75, 0.75), Link(0.6, 0.15)


class Scenario(NamedTuple):
    card: Card
    cards: int
    model: Model
    flags: str
    load: tuple[int, ...]
    """Requests, prompt tokens, output tokens, concurrency. Empty where the options name the workload."""
    pins: tuple[str, ...] = ()
    defaults_win: bool = False
    link: Link = USUAL_LINK
    slow_reading: float = 0
    """Seconds that each boot of the whole model takes more, as a large one's does."""
    release: Release = V026


def model(gib, read, work, **shape):
    shape = {
        "head_size": 128,
        "heads": 32,
        "vocabulary": 151_936,
        "full_layers": shape["layers"],
        "max_length": 131_072,
        "slice": ModelSlice(layers=4, overrides={"num_hidden_layers": 4}),
    } | shape
    cache = Cache(token_bytes=4 * shape["full_layers"] * shape["kv_heads"] * shape["head_size"])
    return Model(Checkpoint(weight_bytes=int(gib * GIB), cache=cache, **shape), read, work)


H100 = Card("H100", 79.2, 90, 1, 1)
RTX_5090 = Card("RTX 5090", 31.4, 120, 0.53, 0.42)
RTX_4090 = Card("RTX 4090", 23.5, 89, 0.30, 0.33)
RTX_5060_TI = Card("RTX 5060 Ti", 15.5, 120, 0.13, 0.10)

DENSE_8B = model(8.9, 1, 1, layers=36, kv_heads=8, hidden_size=4096, feed_forward_size=12288, format="fp8")
DENSE_14B = model(15.3, 1.75, 1.8, layers=40, kv_heads=8, hidden_size=5120, feed_forward_size=17408, format="fp8")
MOE_35B = model(
    20, 1.0, 0.45, layers=48, kv_heads=4, hidden_size=2048, feed_forward_size=6144, format="nvfp4", moe=True
)
DENSE_27B = model(18.5, 2.1, 1.8, layers=48, kv_heads=8, hidden_size=5120, feed_forward_size=25600, format="nvfp4")
HYBRID_30B = model(
    17.5, 0.9, 0.45, layers=40, full_layers=10, kv_heads=2, head_size=256, hidden_size=2048,
    feed_forward_size=4608, format="int_weights", moe=True, attention="hybrid",
)  # fmt: skip

SCENARIOS = {
    "tight cache": Scenario(
        H100,
        1,
        DENSE_8B,
        "--max-model-len 8192 --kv-cache-memory-bytes 6000000000",
        (192, 512, 128, 192),
        ("kv-cache-memory-bytes",),
    ),
    "32 GB, NVFP4 MoE": Scenario(RTX_5090, 1, MOE_35B, "--max-model-len 32768", (128, 768, 128, 128)),
    "two 16 GB, TP 2": Scenario(
        RTX_5060_TI, 2, DENSE_27B, "--max-model-len 16384 -tp 2 --enforce-eager", (32, 384, 96, 32)
    ),
    "hybrid": Scenario(
        RTX_4090, 1, HYBRID_30B, "--max-model-len 32768 --max-num-seqs 16 --enable-prefix-caching", (64, 512, 128, 64)
    ),
    "cannot boot": Scenario(
        RTX_4090, 1, DENSE_14B, "--max-model-len 16384 --gpu-memory-utilization 0.75", (48, 512, 96, 48)
    ),
    "left on eager": Scenario(RTX_5090, 1, MOE_35B, "--max-model-len 16384 --enforce-eager", (1, 256, 256, 1)),
    "defaults are best": Scenario(H100, 1, DENSE_8B, "--max-model-len 8192", (32, 32, 256, 16), defaults_win=True),
}


def pose(scenario, seed, install=None, **options):
    """The definition and the problem, made as the product makes them."""
    load = dict(zip(("requests", "prompt_tokens", "output_tokens", "concurrency"), scenario.load, strict=False))
    definition = define(
        StudySpec(model="simulated", args=scenario.flags, pin=scenario.pins, seed=seed, **load | options)
    )[0]
    card, size = scenario.card, int(scenario.card.gib * GIB)
    gpus = [
        Gpu(index=index, uuid=f"GPU-{index}", name=card.name, total_bytes=size, free_bytes=size, sm=card.sm, driver="0")
        for index in range(scenario.cards)
    ]
    install = install or scenario.release.install
    deployment = Deployment(
        launch=definition.launch, install=install, gpus=gpus, widest=len(gpus), checkpoint=scenario.model.checkpoint
    )
    return definition, make_problem(definition, asked(definition, deployment), [])


def asked(definition, deployment):
    """The deployment after a dry run of the simulated vLLM."""
    model, card, minor = deployment.checkpoint, deployment.gpus[0], deployment.install.minor

    def ask(questions):
        return [
            Reply(**reply(q.launch.args, q.builds, model, card.sm, card.total_bytes / GIB, minor)) for q in questions
        ]

    return questioned(deployment, values_to_ask(definition, deployment), ask)
