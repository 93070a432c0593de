import asyncio
import fcntl
import importlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from vllm import fake_torch, faults, triton_kernels
from vllm.fake_server import FakeServer
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

GIB = 2**30
CACHE_BYTES = {"fp8": 1, "int8_per_token_head": 1.03, "turboquant_k8v4": 0.85, "turboquant_4bit_nc": 0.64}


def log(text):
    print(f"(EngineCore pid={os.getpid()}) INFO 12-25 10:00:00 [core.py:1] {text}", flush=True)


def fail(text):
    print(f"(EngineCore pid={os.getpid()}) ERROR 12-25 10:00:00 [core.py:1] ValueError: {text}")
    sys.exit("RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}")


def parse(words):
    if words[0] == "--config":
        import yaml

        config = yaml.safe_load(Path(words[1]).read_text())
        return config | parse([config["model"], *words[2:]])
    args = {"model": words[0]}
    for word in words[1:]:
        if word.startswith("--"):
            args[flag := word[2:]] = True
        else:
            args[flag] = json.loads(word) if re.fullmatch(r"\{.*|-?\d+(\.\d+)?", word, re.DOTALL) else word
    return args


def register(args):
    """Record the boot, and hold its GPUs with a child that, like EngineCore, outlives its parent."""
    state = Path(os.environ["FAKE_STATE"])
    cards = [card for card in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if card]
    held = [(state / f"gpu-{card}").open("w") for card in cards]
    shared = False
    for file in held:
        for _ in range(50):  # The fake NVML takes the same lock for a moment.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.01)
        else:
            shared = True
    engine = subprocess.Popen(["sleep", "3600"], pass_fds=[file.fileno() for file in held])
    with (state / "boots.jsonl").open("a+") as boots:
        fcntl.flock(boots, fcntl.LOCK_EX)
        boots.seek(0)
        number = sum(1 for _ in boots)
        fault = faults.choose(args, number, cards)
        env = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(("VLLM", "OMP", "HF_", "NCCL", "HTTPS"))
        }
        record = {"args": args, "pids": [os.getpid(), engine.pid], "gpus": cards, "shared": shared, "fault": fault}
        print(json.dumps(record | {"env": env, "nice": os.nice(0)}), file=boots)
    return fault


def size_cache(args, config, seqs, tokens):
    total, shards = float(os.environ.get("FAKE_GPU_GIB", 24)), args.get("tensor-parallel-size", 1)
    shards *= args.get("pipeline-parallel-size", 1)
    weights, peak = config.get("fake_weights_gib", 8) / shards, tokens / 16384 + seqs / 512
    if weights > total:
        sys.exit(faults.log_of("captured/v026_weights_oom"))
    log(f"Model loading took {weights} GiB memory and 1.0 seconds")
    room = (
        args.get("kv-cache-memory-bytes", 0) / GIB
        or total * args.get("gpu-memory-utilization", 0.92) - weights - peak - 0.25
    )
    log(f"Available KV cache memory: {room:.2f} GiB")
    if room <= 0:
        fail("No available memory for the cache blocks.")
    per_token = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"] / shards
    per_token *= CACHE_BYTES.get(args.get("kv-cache-dtype"), 2)
    capacity, length = (
        int(room * GIB / per_token) // 16 * 16,
        args.get("max-model-len", config["max_position_embeddings"]),
    )
    if length in ("auto", -1):
        length = min(capacity, config["max_position_embeddings"])
    if length > capacity:
        fail(
            f"To serve at least one request with the model's max seq len ({length}), ({length * per_token / GIB:.2f} "
            f"GiB KV cache is needed, which is larger than the available KV cache memory ({room:.2f} GiB). "
            f"Based on the available memory, the estimated maximum model length is {capacity}."
        )
    log(f"GPU KV cache size: {capacity:,} tokens")
    log(f"Maximum concurrency for {length:,} tokens per request: {capacity / length:.2f}x")
    return length, capacity


def main():
    if "--help=all" in sys.argv:
        text = (faults.DATA / "captured/v026_help.txt").read_text()
        for flag in os.environ.get("FAKE_WITHOUT", "").split():
            text = text.replace(f"\n  --{flag}", f"\n  --gone-{flag}")
        return print(text)
    if "--version" in sys.argv:
        return print("0.26.0")
    args = parse(sys.argv[2:])
    if os.environ.get("FAKE_NO_FORK") and os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") == "fork":
        sys.exit("RuntimeError: Cannot re-initialize CUDA in forked subprocess.")
    fault = register(args)
    if os.environ.get("FAKE_ONLY_RECORD"):
        return None
    log(f"non-default args: { ({flag.replace('-', '_'): value for flag, value in args.items()}) }")
    log(f"Token from the environment: {os.environ.get('HF_TOKEN')}")
    if seconds := os.environ.get("FAKE_BOOT"):
        log("Starting to load model")
        print("Loading safetensors checkpoint shards:  50% Completed | 1/2 [00:01<00:01]", flush=True)
        time.sleep(float(seconds))
    if seconds := os.environ.get("FAKE_COMPILE"):  # It only says so, which makes boots look dear at no cost.
        log(f"torch.compile took {seconds} s in total")
    if "/" in fault or fault == "steal_port":
        sys.exit(faults.log_of("logs/port_in_use" if fault == "steal_port" else fault))
    if fault == "disk_full":
        sys.exit("OSError: [Errno 28] No space left on device")
    if fault == "unknown":
        sys.exit("LookupError: a failure that nobody has seen before")
    if fault == "sigkill":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(3600 * (fault == "hang_boot"))
    tokens = args.get("max-num-batched-tokens", 2048)
    log(f"Chunked prefill is enabled with max_num_batched_tokens={tokens}.")
    seqs = args.get("max-num-seqs", min(256, tokens))
    log("Using FLASH_ATTN attention backend out of potential backends: ['FLASH_ATTN', 'FLASHINFER', 'TRITON_ATTN'].")
    model = json.loads(Path(args["model"], "config.json").read_text()) | args.get("hf-overrides", {})
    length, capacity = size_cache(args, model, seqs, tokens)
    triton_kernels.use_cache_of_compilation(args)
    triton_kernels.load_kernel("chunk_gated_delta_rule")
    module, _, name = args.get("scheduler-cls", "").rpartition(".")
    config = SimpleNamespace(max_num_seqs=seqs, max_num_batched_tokens=tokens, async_scheduling=True)
    scheduler_class = getattr(importlib.import_module(module), name) if module else AsyncScheduler
    drafting = args.get("speculative-config") or {}
    scheduler = scheduler_class(vllm_config=SimpleNamespace(scheduler_config=config, speculative_config=drafting))
    assert isinstance(scheduler, AsyncScheduler)
    if extension := args.get("worker-extension-cls"):
        sys.modules["torch"] = fake_torch.as_module(args, fault)
        getattr(importlib.import_module(extension.rpartition(".")[0]), extension.rpartition(".")[2])
    for flag in ("chat-template", "tokenizer"):
        if flag in args and not Path(args[flag]).exists():
            fail(f"The supplied {flag} ({args[flag]}) appears path-like, but doesn't exist!")
    log(f"Starting vLLM server on http://{args['host']}:{args['port']}")
    return asyncio.run(FakeServer(args, scheduler, length, capacity, fault).serve())


if __name__ == "__main__":
    main()
