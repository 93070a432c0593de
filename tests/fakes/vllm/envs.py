from pathlib import Path

VLLM_CACHE_ROOT = str(Path.home() / ".cache/vllm")
