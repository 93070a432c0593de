"""Coverage-guided fuzzing of a reader, from the files in tests/data: it may refuse, and may not crash or hang.

pip install atheris && python -m benchmarks.fuzz shell|compose|unit|log|workload [SECONDS]
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["autotune"]):
    from autotune.engine.advice import advise
    from autotune.engine.log import read_log
    from autotune.errors import InputError
    from autotune.launch.read import read_launch
    from autotune.launch.secrets import withhold_secrets
    from autotune.launch.write import as_compose, as_docker, as_shell, as_yaml
    from autotune.measure.workload import WorkloadOptions, build_workload

DATA = Path(__file__).parents[1] / "tests/data"
SUFFIXES = {
    "shell": (".sh", ".txt"),
    "compose": (".yaml", ".yml"),
    "unit": (".service", ".container"),
    "log": (".log",),
    "workload": (".jsonl", ".csv"),
}


def try_launch(path, data):
    path.write_bytes(data)
    with contextlib.suppress(InputError):
        launch = withhold_secrets(read_launch(path)[0])[0]
        for write in (as_shell, as_yaml, as_docker, as_compose):
            write(launch)


def try_log(_, data):
    reading = read_log(data.decode(errors="replace"))
    advise(reading.failure, reading.facts)


def try_workload(path, data):
    path.write_bytes(data)
    with contextlib.suppress(InputError):
        str(build_workload(WorkloadOptions(str(path)), []))


def main():
    kind, seconds = sys.argv[1], sys.argv[2] if sys.argv[2:] else 600
    scratch = Path(tempfile.mkdtemp(prefix=f"fuzz-{kind}-"))
    (corpus := scratch / "corpus").mkdir()
    for number, path in enumerate(DATA.rglob("*")):
        if path.suffix in SUFFIXES[kind]:
            shutil.copy(path, corpus / str(number))
    attempt, path = (
        {"log": try_log, "workload": try_workload}.get(kind, try_launch),
        scratch / f"launch{SUFFIXES[kind][0]}",
    )
    limits = [f"-max_total_time={seconds}", "-timeout=10", "-max_len=8192", f"-artifact_prefix={scratch}/"]
    atheris.Setup([sys.argv[0], str(corpus), *limits], lambda data: attempt(path, data))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
