"""The dry run: vLLM's own parser, config and layers decide on a launch, with no weights and no GPU.

The first line on standard input is the card. Each later one is a list of questions, and gets a line of replies. Every
question has a fork of its own, so that what vLLM remembers of one launch cannot colour the next.
"""

from __future__ import annotations

import contextlib
import gc
import hashlib
import importlib
import json
import os
import re
import signal
import sys
import tempfile
import traceback
from typing import IO, Any

import autotune_card  # type: ignore[import-not-found]
import autotune_layers  # type: ignore[import-not-found]

_MARK = "autotune-dry-run "
_QUESTION_SECONDS, _MOST_AT_ONCE = 240, 16
_NEEDS_A_GPU = re.compile(r"CUDA[ _](?:driver|GPU|error|device)|NVIDIA driver|libcuda|cuInit|active drivers", re.I)


def main() -> None:
    os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if card := json.loads(sys.stdin.readline()):
        autotune_card.give_up_the_gpu()
        autotune_card.stand_in_for(card)
    asking = _Asking()
    for line in sys.stdin:
        print(f"\n{_MARK}{json.dumps(asking.all(json.loads(line)))}", file=replies)
    os._exit(0)


class _Asking:
    def __init__(self) -> None:
        serve = importlib.import_module("vllm.entrypoints.cli.serve")
        self._parser = serve.make_arg_parser(_of("utils.argparse_utils", "FlexibleArgumentParser")())
        self._parser.error = _refuse
        # vLLM would look at a new architecture in another interpreter, which imports everything again.
        vars(importlib.import_module("vllm.model_executor.models.registry"))["_run_in_subprocess"] = lambda call: call()

    def all(self, questions: list[dict[str, Any]]) -> list[dict[str, Any]]:
        replies: dict[int, dict[str, Any]] = {}
        running: dict[int, tuple[int, IO[str]]] = {}
        waiting, at_once = list(enumerate(questions))[::-1], min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE)
        while waiting or running:
            while waiting and len(running) < at_once:
                (number, question), file = waiting.pop(), tempfile.TemporaryFile("w+")  # noqa: SIM115
                running[self._fork(question, file)] = number, file
            if (ended := os.wait()[0]) in running:
                number, written = running.pop(ended)
                with written:
                    written.seek(0)
                    replies[number] = json.loads(written.read() or '{"error": "It crashed, or took too long."}')
                # What one question had to import, the later ones find ready.
                for module in replies[number].pop("imported", ()):
                    with contextlib.suppress(Exception):
                        importlib.import_module(module)
        return [replies[number] for number in range(len(questions))]

    def _fork(self, question: dict[str, Any], file: IO[str]) -> int:
        gc.freeze()
        if child := os.fork():
            return child
        try:
            signal.alarm(_QUESTION_SECONDS)
            reply: dict[str, Any] = {}
            known = set(sys.modules)
            try:
                self._answer(question, reply)
            except Exception as error:
                reply["refusal" if _is_refusal(error) else "error"] = f"{type(error).__name__}: {error}"[:4000]
            file.write(json.dumps(reply | {"imported": [m for m in sys.modules if m not in known]}, default=str))
            file.flush()
        finally:
            os._exit(0)

    def _answer(self, question: dict[str, Any], reply: dict[str, Any]) -> None:
        """Fill in the reply step by step, so that it keeps what was found before a failure."""
        os.environ |= question["env"]
        args = self._parser.parse_args(question["words"])
        args.model = args.model_tag
        engine = _of("engine.arg_utils", "AsyncEngineArgs").from_cli_args(args)
        config = engine.create_engine_config(_of("usage.usage_lib", "UsageContext").OPENAI_API_SERVER)
        reply |= _resolved(config) | (_description(config.model_config) if question["describes"] else {})
        if not question["builds"]:
            return
        with _of("config", "set_current_vllm_config")(config):
            autotune_card.be_first_rank(config.parallel_config)
            dtype = _of("utils.torch_utils", "set_default_torch_dtype")(config.model_config.dtype)
            with dtype, importlib.import_module("torch").device("meta"), autotune_card.without_memory():
                model = _of("model_executor.model_loader.utils", "initialize_model")(vllm_config=config)
            reply["kernels"] = autotune_layers.kernels_of(model)
            if question["describes"]:
                reply["quantized"] = autotune_layers.quantized_parts(model)
                reply["weight_bytes"] = sum(part.numel() * part.element_size() for part in model.parameters())
                with contextlib.suppress(Exception):  # That is no refusal of the launch.
                    reply["layers"] = autotune_layers.decoder_layers(model, config)


def _of(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"vllm.{module}"), name)


def _resolved(config: Any) -> dict[str, Any]:
    compilation = config.compilation_config
    factors = config.compile_factors() if hasattr(config, "compile_factors") else config.compute_hash()
    graphs = getattr(compilation, "max_prefill_cudagraph_capture_tokens", compilation.max_cudagraph_capture_size)
    return {
        "seqs": config.scheduler_config.max_num_seqs,
        "tokens": config.scheduler_config.max_num_batched_tokens,
        "length": config.model_config.max_model_len,
        "compiled": bool(compilation.mode),
        "graph_mode": compilation.cudagraph_mode.name,
        "graph_size": graphs or 0,
        "caches_prefixes": config.cache_config.enable_prefix_caching,
        "compilation": hashlib.sha256(repr([factors, _of("envs", "compile_factors")()]).encode()).hexdigest(),
    }


def _description(model: Any) -> dict[str, Any]:
    """The model's config as Transformers has completed it, with the keys that lead to the part for text."""

    def path(config: Any) -> list[str] | None:
        parts = ((key, part) for key, part in vars(config).items() if hasattr(part, "to_dict"))
        paths = ([key, *rest] for key, part in parts if (rest := path(part)) is not None)
        return [] if config is model.hf_text_config else next(paths, None)

    return {
        "config": model.hf_config.to_dict(),
        "text_path": path(model.hf_config) or [],
        "mla": model.use_mla,
        "multimodal": model.is_multimodal_model,
    }


def _refuse(message: str) -> None:
    raise _ParserError(message)


class _ParserError(Exception):
    """vLLM's parser refuses the command line."""


def _is_refusal(error: Exception) -> bool:
    """Whether vLLM itself says no. Any other error, a failed assertion too, may come of the stand-in."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    on_purpose = "/vllm/" in last.filename and (last.line or "").startswith("raise ")
    refuses = on_purpose or isinstance(error, _ParserError) or type(error).__name__ == "ValidationError"
    return refuses and not _NEEDS_A_GPU.search(str(error))
