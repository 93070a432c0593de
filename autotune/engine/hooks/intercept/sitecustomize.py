"""Turns a command that starts vLLM into the dry run, in the first interpreter that has vLLM.

Python imports this as it starts. So the dry run needs to know nothing of the wrappers or the image around vLLM.
"""

import importlib.util
import os
import sys

if "--help=dry-run" in getattr(sys, "orig_argv", ()) and importlib.util.find_spec("vllm"):
    os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].replace(os.path.dirname(__file__) + ":", "")
    os.execv(sys.executable, [sys.executable, "-c", "import autotune_dry_run; autotune_dry_run.main()"])
