"""Fuzzing a reader under a cap on memory, from the files in tests/data: it may refuse, and may not crash or take 2 s.

pip install atheris && python -m benchmarks.fuzz READER [SECONDS]

Most of the time goes to coverage-guided fuzzing of small inputs. Then, without instrumentation, the inputs that it kept
are timed, and so are pieces of them repeated up to the limit of 1 MiB, which shows work that grows too fast.
"""

import contextlib
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

GUIDED = "--guided" in sys.argv
if GUIDED:
    import atheris

with atheris.instrument_imports(include=["autotune"]) if GUIDED else contextlib.nullcontext():
    from autotune.engine.advice import advise
    from autotune.engine.log import read_log
    from autotune.errors import InputError
    from autotune.files import TYPED_FILE_LIMIT
    from autotune.launch.read import read_launch
    from autotune.launch.secrets import withhold_secrets
    from autotune.launch.write import as_compose, as_docker, as_shell, as_yaml
    from autotune.measure.workload import WorkloadOptions, build_workload
    from autotune.search.space_file import read_space
    from autotune.study.setup.spec import build_spec

ROOT = Path(__file__).parents[1]
MOST_SECONDS, MOST_BYTES, GUIDED_SHARE = 2, 3 * 2**30, 0.7


def try_launch(path):
    launch = withhold_secrets(read_launch(path)[0])[0]
    for write in (as_shell, as_yaml, as_docker, as_compose):
        write(launch)


def try_log(path):
    reading = read_log(path.read_text(errors="replace"))
    advise(reading.failure, reading.facts)


def try_study_file(path):
    with contextlib.suppress(InputError):
        read_space(str(path))
    build_spec({}, path)


READERS = {
    "shell": (try_launch, "tests/data/launch/**/*.sh"),
    "yaml": (try_launch, "tests/data/launch/**/*.y*ml"),
    "unit": (try_launch, "tests/data/launch/**/*.[sc]*[er]"),
    "markdown": (try_launch, "tests/data/launch/*.md"),
    "study": (try_study_file, "s*/*.yaml"),
    "log": (try_log, "tests/data/**/*.log"),
    "workload": (lambda path: str(build_workload(WorkloadOptions(str(path)), [])), "tests/data/workloads/*.[cj]s*[lv]"),
}


def attempt(kind, path, data):
    """The seconds of CPU that the reader takes."""
    path.write_bytes(data)
    began = time.process_time()
    with contextlib.suppress(InputError):
        READERS[kind][0](path)
    return time.process_time() - began


def stretched(data, draw, largest):
    start = draw.randrange(len(data) or 1)
    piece = data[start : start + draw.choice([1, 1, 2, 3, 8, 30, 200])] or b"a"
    room = min(draw.choice([20_000, 200_000, largest]), largest) - len(data)
    return data[:start] + piece * (room // len(piece)) + data[start:]


def timed(kind, path, seconds):
    """The number of inputs and the slowest one's seconds. One that fails or is too slow is kept beside the corpus."""
    kept, draw, times = [each.read_bytes() for each in sorted(path.with_name("corpus").iterdir())], random.Random(0), []
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    # A workload may have gigabytes of rows, and takes time in proportion to them.
    largest = 40_000 if kind == "workload" else TYPED_FILE_LIMIT
    deadline = time.monotonic() + seconds
    while len(times) < len(kept) or time.monotonic() < deadline:
        data = kept[len(times)] if len(times) < len(kept) else stretched(draw.choice(kept), draw, largest)
        signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS)
        try:
            times.append(attempt(kind, path, data))
        except (Exception, KeyboardInterrupt):
            shutil.copy(path, failed := path.with_stem(f"failed-{len(times)}"))
            raise SystemExit(f"{traceback.format_exc(-3)}{failed} took too long, or crashed.") from None
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return len(times), max(times)


def main():
    kind, seconds = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 600
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    if GUIDED:
        path = Path(sys.argv[-1])
        limits = [f"-max_total_time={seconds}", "-timeout=60", "-max_len=8192", f"-artifact_prefix={path.parent}/"]
        atheris.Setup(
            [sys.argv[0], str(path.with_name("corpus")), *limits], lambda data: attempt(kind, path, data) and None
        )
        atheris.Fuzz()
    samples = sorted(ROOT.glob(READERS[kind][1]))
    path = Path(tempfile.mkdtemp(prefix=f"fuzz-{kind}-"), f"input{samples[0].suffix}")
    path.with_name("corpus").mkdir()
    for number, sample in enumerate(samples):
        shutil.copy(sample, path.with_name("corpus") / str(number))
    command = [sys.executable, "-m", "benchmarks.fuzz", kind, str(round(GUIDED_SHARE * seconds)), "--guided", path]
    guided = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if guided.returncode:
        raise SystemExit(guided.stdout[-3000:] + guided.stderr[-1000:])
    count, slowest = timed(kind, path, (1 - GUIDED_SHARE) * seconds)
    print(f"{kind}: {guided.stderr.strip().splitlines()[-1]}; {count} inputs timed, the slowest in {slowest:.2f} s")
    shutil.rmtree(path.parent)


if __name__ == "__main__":
    main()
