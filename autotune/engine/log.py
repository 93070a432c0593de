"""Reading a vLLM log of any size: its facts, and the root cause of its failure."""

import io
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TextIO

from autotune.engine.causes import KERNEL_FRAMES, MISSING_KERNELS, NO_DOWNLOAD, SIGNS, Cause, Failure, Sign
from autotune.engine.facts import FACT_PATTERNS, FIRST_LINE_WINS, KERNEL_TABLE_HEAD, KERNEL_TABLE_ROW, Facts
from autotune.record import Record

_CHUNK = 2**20
_EVIDENCE_LENGTH = 2000
_MOST_REASONS, _INNER_FRAMES = 12, 10
READY = "Application startup complete"
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PREFIX = re.compile(r"^(?:.{0,60}?\| )?(?:\(\w[^)]*pid=\d+\) )*(?:[A-Z]+ [\d-]+ [\d:]+ \[[^\]]*\] )?")
# These lines may quote an error that vLLM then works around.
_HARMLESS = re.compile(r"\b(WARNING|INFO|DEBUG)\b|Skipping tactic|Warning: ")
_WRAPPER = re.compile("initialization failed|See root cause|See stack trace|stack trace above|EngineDeadError")
_AFTER_REASONS = re.compile(r"Traceback|Process |During handling|The above|For further|File \"|\[rank|[\w.]+Error\b")

STARTING, WEIGHTS, COMPILING, PROFILING, CAPTURING, SERVING = (
    "starting",
    "loading weights",
    "compiling",
    "sizing the cache",
    "capturing graphs",
    "serving",
)
# Frames of a traceback count too: they name the phase when the log before them was cut off.
_PHASES = {
    "Starting to load model": WEIGHTS,
    "Loading model from scratch": WEIGHTS,
    "in load_model": WEIGHTS,
    "Model loading took": PROFILING,
    "Dynamo bytecode transform": COMPILING,
    r"torch\.compile took": PROFILING,
    "in profile_run": PROFILING,
    "Capturing CUDA graphs": CAPTURING,
    "in (?:capture_model|profile_cudagraph_memory)": CAPTURING,
    "Graph capturing finished": PROFILING,
    "in _dummy_sampler_run": PROFILING,
    READY: SERVING,
    "Avg generation throughput": SERVING,
    "EngineCore encountered a fatal error": SERVING,
}
_OOM_BY_PHASE = {
    STARTING: Cause.WEIGHTS_OOM,
    WEIGHTS: Cause.WEIGHTS_OOM,
    COMPILING: Cause.WARMUP_OOM,
    PROFILING: Cause.WARMUP_OOM,
    CAPTURING: Cause.GRAPH_CAPTURE_OOM,
    SERVING: Cause.RUNTIME_OOM,
}
_STOPS = [
    "received signal=SIG(?:TERM|INT)",
    r"KeyboardInterrupt(?:: terminated)?\n",
    "Shutting down FastAPI",
    "INFO: +Shutting down\n",
]
_NOT_CHOSEN = re.compile("(?i)unquantized$|GDN|MAMBA|LINEAR_ATTN|SHORT_CONV|KDA")
_PLAIN_TORCH = re.compile(
    r"unquantized|torch/(?:nn|cuda|utils)/|torch\.(?:zeros|empty|full|ones|arange|matmul)|init_device"
)
"""The signs, in the last frame of a traceback, that PyTorch itself has no code for the GPU."""
_DEATHS = ["EngineCore encountered a", "died unexpectedly", "failed to start", "initialization failed"]


class LogReading(Record):
    facts: Facts
    failure: Failure | None
    phase: str
    stopped: bool = False
    """Whether the server was told to stop, by a signal or Ctrl-C, before anything failed."""


def read_log(log: str | TextIO) -> LogReading:
    """Read a log. Of several runs the last one counts, unless it was cut off before it served or failed."""
    reader = _Reader()
    for chunk in _chunks(io.StringIO(log, newline=None) if isinstance(log, str) else log):
        reader.feed(chunk)
    return reader.reading()


class _Reader:
    def __init__(self) -> None:
        self._earlier: LogReading | None = None
        self._reset()

    def _reset(self) -> None:
        self._values: dict[str, Any] = {"kernels": {}}
        self._phase = STARTING
        self._failure: Failure | None = None
        self._unexplained: Failure | None = None
        self._before_death: Failure | None = None
        self._died = self._stopped = False
        self._chose_kernel = False
        self._settled = set[re.Pattern[str]]()
        self._tables, self._layer_counts = 0, dict[str, int]()

    def feed(self, chunk: str) -> None:
        found = [(match, handle) for pattern, handle in _HANDLERS for match in _once_a_line(pattern, chunk)]
        for match, handle in sorted(found, key=lambda pair: pair[0].start()):
            handle(self, match)

    def reading(self) -> LogReading:
        failure = self._failure
        if failure is None and (self._died or self._phase != SERVING) and not self._stopped:
            failure = self._unexplained
        if failure is None and self._phase != SERVING and self._earlier:
            return self._earlier
        values = dict(self._values)
        if failure and failure.cause is Cause.GPU_BUSY and "free_gib" in values:
            share = float(values["free_gib"]) / max(float(values["gpu_total_gib"]), 1)
            values["max_gpu_memory_utilization"] = math.floor(share * 100) / 100
        return LogReading(
            facts=Facts(**values), failure=failure, phase=self._phase, stopped=self._stopped and not failure
        )

    def on_restart(self, match: re.Match[str]) -> None:
        reading = self.reading()
        self._earlier = reading if reading.failure else None
        self._reset()
        self._chose_kernel = bool(re.search(r"_backend': '?(?!auto)|'kv_cache_dtype'", _line(match)))

    def on_stop(self, _: re.Match[str]) -> None:
        """vLLM's errors on its way out are no failure. It also stops its own processes after one, hence the test."""
        failed = self._failure or self._died or (self._phase != SERVING and self._unexplained)
        self._stopped = self._stopped or not failed

    def on_fact(self, match: re.Match[str]) -> None:
        """A drafter logs its own context, kernels and compilation, each after the model's."""
        for name, text in match.groupdict().items():
            if name in ("attention", "linear", "moe"):
                self._values["kernels"].setdefault(name, text)
            elif match.re not in self._settled:
                self._values[name] = _fact_value(name, text)
        if match.re.pattern in FIRST_LINE_WINS:
            self._settled.add(match.re)

    def on_table(self, _: re.Match[str]) -> None:
        self._tables += 1

    def on_table_row(self, match: re.Match[str]) -> None:
        """The kernel that runs most layers stands for its kind, apart from layers that no flag of ours chooses for."""
        kind = re.search(r"(attention|linear|moe) +$", match.string[max(match.start() - 20, 0) : match.start()])
        chosen = not _NOT_CHOSEN.match(match["kernel"]) and not re.match(r"(\w+\.)?(vis|audio)", match["modules"])
        if (
            kind
            and chosen
            and self._tables <= 1
            and (count := int(match["count"][:9])) > self._layer_counts.get(kind[1], 0)
        ):
            self._values["kernels"][kind[1]], self._layer_counts[kind[1]] = match["kernel"], count

    def on_phase(self, match: re.Match[str], phase: str) -> None:
        if match[0] == READY:
            # Whatever looked alarming, the server came up.
            self._failure, self._unexplained, self._died = None, None, False
        self._phase = phase

    def on_sign(self, match: re.Match[str], sign: Sign) -> None:
        line = _line(match)
        if _HARMLESS.search(line[: line.find(match[0].strip())]):
            return
        cause = _OOM_BY_PHASE[self._phase] if sign.cause is Cause.RUNTIME_OOM else sign.cause
        if "no kernel image" in match[0] and not self._chose_kernel and _PLAIN_TORCH.search(_before(match)):
            cause = Cause.BROKEN_INSTALL
        # A compiler that the kernel killed first shows up as a failed build.
        outranks = self._failure and (self._failure.cause, cause) == (Cause.TOOLCHAIN, Cause.HOST_OOM)
        about_a_request = self._phase == SERVING and cause in (Cause.INVALID_CONFIG, Cause.MODEL_ACCESS)
        if (self._failure is None or outranks) and not (about_a_request or self._stopped):
            of_kernel = cause is Cause.UNSUPPORTED_BACKEND or re.search(f"PTX|{NO_DOWNLOAD}", match[0])
            suspects = sign.suspects or (_kernel_in_traceback(match) if of_kernel else ())
            self._failure = Failure(cause=cause, evidence=_evidence(match), suspects=suspects)

    def on_error(self, match: re.Match[str]) -> None:
        """An error with no known sign: the first one of a boot is the root, the last one of a crash."""
        line = _line(match)
        if "Worker failed with error" in line and self._is_wrapper():
            # A worker in a process of its own logs the root before the engine dies of it.
            self._unexplained = self._before_death or Failure(cause=Cause.UNKNOWN, evidence=_evidence(match))
        if _HARMLESS.search(line) or _WRAPPER.search(line) or "validation error" in line or "CancelledError" in line:
            return
        known = self._unexplained and self._unexplained.evidence
        if not known or (self._phase == SERVING and not self._died) or self._is_wrapper():
            invalid = match[0].startswith(("Value error", "Assertion failed"))
            other = Cause.UNSUPPORTED_BACKEND if re.search(MISSING_KERNELS, line) else Cause.UNKNOWN
            cause = Cause.INVALID_CONFIG if invalid else other
            # While weights load, an error in a layer's code is more likely the checkpoint's than the kernel's.
            ran = cause is Cause.UNKNOWN and self._phase in (PROFILING, CAPTURING)
            suspects = _kernel_in_traceback(match) if ran else ()
            self._unexplained = Failure(cause=cause, evidence=_evidence(match), suspects=suspects)

    def on_death(self, match: re.Match[str]) -> None:
        if not self._died:
            self._died, self._before_death = True, self._unexplained
            if self._unexplained is None or match[0] == _DEATHS[0]:
                self._unexplained = Failure(cause=Cause.UNKNOWN, evidence=_evidence(match))

    def _is_wrapper(self) -> bool:
        return bool(self._unexplained and any(death in self._unexplained.evidence for death in _DEATHS))


_Handler = Callable[[_Reader, re.Match[str]], None]
_PATTERNS: list[tuple[str, _Handler]] = [
    ("non-default args: ", _Reader.on_restart),
    *((pattern, _Reader.on_fact) for pattern in FACT_PATTERNS),
    (KERNEL_TABLE_HEAD, _Reader.on_table),
    (KERNEL_TABLE_ROW, _Reader.on_table_row),
    *((pattern, partial(_Reader.on_phase, phase=phase)) for pattern, phase in _PHASES.items()),
    *((sign.pattern, partial(_Reader.on_sign, sign=sign)) for sign in SIGNS),
    *((text, _Reader.on_stop) for text in _STOPS),
    *((text, _Reader.on_death) for text in _DEATHS),
    *((text, _Reader.on_error) for text in ("Error(?:: |\n)", "Exception: ", "Value error,", "Assertion failed,")),
]
_HANDLERS = [(re.compile(pattern, re.ASCII), handle) for pattern, handle in _PATTERNS]


def _chunks(stream: TextIO) -> Iterator[str]:
    while chunk := stream.read(_CHUNK):
        # Most of a long log is one access line for each request, and those tell nothing.
        lines = (line for line in (chunk + stream.readline(_CHUNK)).split("\n") if ' HTTP/1.1" ' not in line)
        yield _COLOUR.sub("", "\n".join(lines)) + "\n"


def _once_a_line(pattern: re.Pattern[str], chunk: str) -> Iterator[re.Match[str]]:
    """The first match on each line. Handlers read the whole line, so further ones would only cost time."""
    position = 0
    while match := pattern.search(chunk, position):
        yield match
        position = chunk.find("\n", match.end() - 1) + 1 or len(chunk)


def _line(match: re.Match[str]) -> str:
    text, start = match.string, match.start()
    earliest = max(start - _EVIDENCE_LENGTH, 0)
    return text[max(text.rfind("\n", earliest, start) + 1, earliest) : start + _EVIDENCE_LENGTH].split("\n")[0]


def _before(match: re.Match[str]) -> str:
    """The last frame of the traceback that ends at the match."""
    return match.string[max(match.start() - _EVIDENCE_LENGTH, 0) : match.start()].rpartition('File "')[2]


def _kernel_in_traceback(match: re.Match[str]) -> tuple[str, ...]:
    """The flag of the kernel that the traceback of this error runs through, if any."""
    before = match.string[max(match.start() - 8 * _EVIDENCE_LENGTH, 0) : match.start()].rpartition("Traceback")[2]
    frames = "\n".join([*re.findall(r'File "[^\n]*', before)[-_INNER_FRAMES:], _line(match)])
    return next(((flag,) for flag, pattern in KERNEL_FRAMES.items() if re.search(pattern, frames)), ())


def _evidence(match: re.Match[str]) -> str:
    """The line without vLLM's prefix. One that ends in a colon has its reasons on the lines after it."""
    lines = [_PREFIX.sub("", _line(match)).strip()]
    following = match.string[match.start() : match.start() + 4 * _EVIDENCE_LENGTH].split("\n")[1:]
    for line in following[:_MOST_REASONS] if lines[0].endswith(":") else ():
        reason = _PREFIX.sub("", line).strip()
        if not reason or _AFTER_REASONS.match(reason) or _HARMLESS.search(line):
            break
        lines.append(reason)
    return " ".join(lines)[: 2 * _EVIDENCE_LENGTH]


def _fact_value(name: str, text: str) -> Any:
    if name == "flags":
        return re.findall(r"(?<!\S)--?[A-Za-z][\w.-]*", text)
    if name in ("compile_cache_hit", "compiled_in_first_run"):
        return True
    if name == "tried_to_allocate_mib":
        return float(text[:-2]) * {"K": 1 / 1024, "M": 1, "G": 1024}[text[-1]]
    return text if name == "path" else text.replace(",", "")[:100]
