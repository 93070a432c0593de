"""vLLM lists its flags only where it finds a device, so on a host without one it is shown the dry run's stand-in."""

import sys
from pathlib import Path

if "--help=all" in sys.orig_argv:
    sys.path.append(str(Path(__file__).parents[3] / "autotune/engine/hooks"))
    from autotune_card import stand_in_for

    stand_in_for({"sm": 90, "name": "NVIDIA H100", "total_bytes": 80 * 2**30, "unified": False, "count": 1})
