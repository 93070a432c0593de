"""All that the product relies on in vLLM, gathered from the product's own tables and code."""

import re
import tomllib
from pathlib import Path

from autotune.engine import endpoint, knobs, log, removed, traffic_metrics
from autotune.engine.causes import SIGNS, Cause
from autotune.engine.facts import FACT_PATTERNS, KERNEL_TABLE_HEAD
from autotune.engine.hooks.autotune_launcher import SLOW_IMPORTS
from autotune.search.space_file import built_in_names, read_space

ROOT = Path(__file__).parents[2]
EXPECTED = tomllib.loads(Path(__file__).with_name("expected.toml").read_text())
_VLLMS_OWN_CAUSES = (
    *(Cause.GPU_BUSY, Cause.WEIGHTS_OOM, Cause.KV_CACHE_TOO_SMALL, Cause.INVALID_CONFIG),
    *(Cause.UNSUPPORTED_BACKEND, Cause.MODEL_UNSUPPORTED, Cause.TIMEOUT),
)
"""The signs of the other causes are the messages of PyTorch, CUDA, compilers and the like."""
_HOOKED = {
    ("v1/core/sched/scheduler.py", "Scheduler"): [
        r"self\.max_num_running_reqs\b.* =",
        r"self\.max_num_scheduled_tokens\b.* =",
        r"self\.dynamic_sd_lookup\[",
        r"self\.running\b.* =",
        r"self\.waiting\b.* =",
        r"def add_request\(self, request\b",
        r"def __init__\(\s*self,\s*vllm_config\b",
    ],
    ("v1/core/sched/async_scheduler.py", "AsyncScheduler"): [r"\(Scheduler\)"],
    ("config/scheduler.py", "SchedulerConfig"): ["async_scheduling:", "scheduler_cls:"],
    ("v1/worker/gpu_worker.py", "Worker"): [r"def determine_available_memory\(self\)"],
    ("model_executor/layers/mamba/gdn/qwen_gdn_linear_attn.py", "QwenGatedDeltaNetAttention"): [
        r"def _warmup_prefill_kernels\(",
        r"self\._prefill_kernels_warmed_up = True",
        r"self\.gdn_prefill_backend = ",
    ],
}


def broken_claims(source):
    """The claims that should hold for this release, and do not."""

    def should_hold(claim):
        first = min((int(minor) for minor, listed in EXPECTED["from"].items() if claim in listed), default=0)
        gone = min((int(minor) for minor, listed in EXPECTED["gone_in"].items() if claim in listed), default=999)
        return first <= source.minor < gone

    return [claim for claim, holds in claims(source).items() if not holds and should_hold(claim)]


def claims(source):
    """For each claim, by its name, whether this source bears it out."""
    code = "".join(path.read_text() for path in sorted(ROOT.glob("autotune/**/*.py")))
    spaces = [knob for name in built_in_names() for knob in read_space(name).values()]
    return dict(
        [
            *_flags(source, code, spaces),
            *_variables(source, code),
            *_messages(source),
            *_internals(source),
        ]
    )


def _flags(source, code, spaces):
    names = {*knobs.KNOBS, *(knob.name for knob in spaces), *re.findall(r'given\("([\w.-]+)"\)', code)}
    names |= {name for spec in knobs.KNOBS.values() for name in spec.other_spellings}
    names |= {knobs.LINEAR_PER_FORMAT, knobs.DECODE_GRAPHS, "host", "port", "enable-extensible-kv-cache"}
    names |= {"worker-extension-cls", "scheduler-cls"}
    for name in sorted(name for name in names - {knobs.REPLICAS} if not name.startswith("env.")):
        flag, _, key = name.partition(".")
        config = source.definition("config/*.py", flag.title().replace("-", "")) if key else ""
        yield f"flag {name}", flag in source.flags and (not key or f"\n    {key}:" in config)
    for flag in removed.REMOVED_FLAGS:
        yield f"removed flag {flag}", flag not in source.flags


def _variables(source, code):
    known = re.findall(r'^    "?(VLLM_\w+)(?:: |": lambda)', source.read("envs.py"), re.M)
    for name in sorted(set(re.findall(r'"(?:env\.)?(VLLM_\w+)"', code))):
        if name in removed._REMOVED_VARIABLES:
            since = removed._REMOVED_VARIABLES[name][0]
            yield f"variable {name} is gone from 0.{since}", source.minor < since or name not in known
        else:
            yield f"variable {name}", name in known


def _messages(source):
    signs = [sign.pattern for sign in SIGNS if sign.cause in _VLLMS_OWN_CAUSES]
    for pattern in [*FACT_PATTERNS, KERNEL_TABLE_HEAD, *log._PHASES, *log._DEATHS, "non-default args: ", *signs]:
        name = _short(pattern)
        if argument := re.match(r"'(\w+)': ", name):  # The line of non-default arguments is a printed dict.
            yield (
                f"log {name}",
                f"    {argument[1]}: "
                in "".join(map(source.read, ["config/*.py", "**/*_args.py", "engine/arg_utils.py"])),
            )
        elif name not in EXPECTED["of_other_programs"]:
            # A frame of a traceback shows a function's name.
            wanted = EXPECTED["written_as"].get(name) or re.sub("^in ", "def ", pattern)
            yield f"log {name}", bool(re.search(wanted, source.messages))


def _internals(source):
    metrics = source.read("v1/metrics/*.py") + source.read("v1/spec_decode/metrics.py")
    for name in (*endpoint._METRICS, traffic_metrics.PROMPTS, traffic_metrics.OUTPUTS):
        yield f"metric {name}", f'"{name.removesuffix("_total")}"' in metrics
    for module in (*SLOW_IMPORTS, "vllm.entrypoints.cli.main"):
        yield f"module {module}", (source.folder / f"{module.removeprefix('vllm.').replace('.', '/')}.py").exists()
    for (file, name), patterns in _HOOKED.items():
        text = source.definition(file, name)
        yield from ((f"hook {name} {pattern}", bool(re.search(pattern, text))) for pattern in patterns)
    # The profiler's hook starts when a worker imports its class.
    yield "workers import their extension", "worker_extension_cls" in source.read("v1/worker/worker_base.py")
    compiling = source.read("compilation/*.py")
    folders = ("torch_compile_cache", "torch_aot_compile", "inductor_cache", "triton_cache")
    yield "folders of a compilation's Triton cache", all(f'"{folder}"' in compiling for folder in folders)
    yield "compiling is left out of the peak", "exclude_since(peak_before_compile)" in compiling


def _short(pattern):
    """The pattern with each named group as its name, which is how `expected.toml` lists it."""
    return re.sub(r"\(\?P<(\w+)>(?:[^()]|\([^()]*\))*\)", r"<\1>", pattern).replace("\n", r"\n")
