"""What `forked.py` imports once: the command line, on the fake NVML."""

import gc
import importlib
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "fakes"))
for module in ("main", "watch", "study_commands", "file_commands", "bench_command", "plan_view"):
    importlib.import_module(f"autotune.cli.{module}")
importlib.import_module("autotune.study.run")
# Optuna imports SQLAlchemy and Alembic when it first opens a database.
importlib.import_module("optuna").storages.RDBStorage("sqlite://")
gc.freeze()
