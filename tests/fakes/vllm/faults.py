"""Which fault a boot meets.

Boot faults: the name of a log in tests/data, hang_boot, steal_port, disk_full, sigkill, unknown.
Serving faults: crash, crash_long, hang_request, keep_alive, truncate, garbage, garbage_after_load, bad_tool, flood,
hang_check, refuse_check, crash_check, no_id, nan_metric, null_usage, no_profile, late_kernel, late_variants,
thinks, rust_frontend, deaf_drafter, and those of the model (short_window, garbage_decode, better) and of `late_faults`.
"""

import json
import os
import random
from pathlib import Path

DATA = Path(__file__).parents[2] / "data"
CHAOS = [
    *("hang_boot", "steal_port", "sigkill", "logs/illegal_memory_access_mtp"),
    *("crash", "hang_request", "truncate", "hang_check", "refuse_check", "crash_check"),
]


def choose(args, boot, cards):
    for rule in json.loads(os.environ.get("FAKE_FAULTS", "[]")):
        matches = all(args.get(flag) == value for flag, value in rule.get("when", {}).items())
        if matches and boot in rule.get("boots", [boot]) and rule.get("card") in (None, *cards):
            return rule["do"]
    draw = random.Random(f"{os.environ.get('FAKE_SEED')}-{boot}")
    return draw.choice(CHAOS) if boot and draw.random() < float(os.environ.get("FAKE_CHAOS", 0)) else ""


def log_of(name):
    return (DATA / f"{name}.log").read_text()
