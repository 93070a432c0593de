"""Triton's cache on disk: a folder for each key, in which a group lists the paths of one kernel's files."""

import json
import os
from pathlib import Path


class FileCacheManager:
    def __init__(self, key):
        self.cache_dir = str(Path(os.environ.get("TRITON_CACHE_DIR") or Path.home() / ".triton/cache", key))
        os.makedirs(self.cache_dir, exist_ok=True)

    def put(self, data, filename):
        (path := Path(self.cache_dir, filename)).write_bytes(data)
        return str(path)

    def put_group(self, filename, group):
        self.put(json.dumps({"child_paths": group}).encode(), f"__grp__{filename}")

    def get_group(self, filename):
        path = Path(self.cache_dir, f"__grp__{filename}")
        return json.loads(path.read_text())["child_paths"] if path.exists() else None
