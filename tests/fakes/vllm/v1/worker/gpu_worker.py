import os


class Worker:
    def determine_available_memory(self):
        """The first run of the model compiles it, and torch then claims Triton's cache for that one compilation."""
        os.environ.setdefault("TRITON_CACHE_DIR", "/one-compilation/inductor_cache/triton/0")

    def compile_or_warm_up_model(self):
        return os.environ.get("TRITON_CACHE_DIR", "the common cache")
