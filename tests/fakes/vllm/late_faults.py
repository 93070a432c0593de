"""Faults that only some kind of traffic sets off. Each is named by what it does, and by what sets it off."""

import asyncio
import collections
import os
from pathlib import Path

from vllm import faults

GIB = 2**30


class Traffic:
    """What the server has been sent, and the GPU memory that this leaves free."""

    def __init__(self, args, length, capacity, fault):
        self.args, self.length, self.capacity, self.fault = args, length, capacity, fault
        self.open, self.turns, self.cancelled, self.preemptions = [], collections.defaultdict(list), 0, 0
        self.step = args.get("max-num-batched-tokens", 2048)
        self.longest, self.leaked = 0, 0
        self.write_free_memory()

    async def begin(self, body):
        """Returns whether the answer is to be garbled."""
        prompt, (effect, _, trigger) = body.get("prompt", ()), self.fault.partition("_on_")
        self.open.append(len(prompt))
        if body.get("stream") and "cache_salt" in body:
            self.turns[body["cache_salt"]].append(len(prompt))
        self.preemptions += sum(self.open) > self.capacity
        self.longest = max(self.longest, len(prompt))
        met = trigger and self._triggers(body, len(prompt))[trigger]
        self.leaked += 40 * 2**20 * bool(met and effect == "leak")
        self.write_free_memory()
        if met and effect in ("oom", "crash"):
            log = "logs/runtime_oom_long_prompt" if effect == "oom" else "logs/illegal_memory_access_mtp"
            print(faults.log_of(log), flush=True)
            os._exit(1)
        # Where a fault waits for requests that overlap, a long prompt takes long enough for the others to arrive.
        reading = 0.5 * (trigger in ("four_long", "full_pool", "two_agents") and len(prompt) > 500 and "stream" in body)
        await asyncio.sleep(3600 if met and effect == "hang" else reading)
        return met and effect == "garble"

    def _triggers(self, body, length):
        turns = self.turns.get(body.get("cache_salt"), ())
        depth = (self.args.get("speculative-config") or {}).get("num_speculative_tokens", 0)
        return {
            "growing_session": len(set(turns)) >= 4 and length >= 21_000,
            "fifth_turn": len(set(turns)) >= 5,
            "two_agents": len(set(turns)) >= 2 and len(self.open) >= 2,
            "depth": length >= 10_600,
            "four_long": sum(each > min(self.length, self.capacity / 4) / 2 for each in self.open) >= 4,
            "mixed_batch": length > 1000 and any(each < 100 for each in self.open),
            "one_token_chunk": length == self.step + 1,
            "draft_length": length == depth + 1,
            "cancel": self.cancelled and not body.get("logprobs"),
            "full_pool": sum(self.open) > self.capacity,
            "prompt_logprobs": "prompt_logprobs" in body and length >= min(6000, self.length - 8),
            "image": "image_url" in str(body.get("messages")),
            "structured": "response_format" in body,
            "tools": "tools" in body,
        }

    def write_free_memory(self):
        """The allocator warms up to the largest step that it has seen, outside the memory share."""
        total = float(os.environ.get("FAKE_GPU_GIB", 24)) * GIB
        warm = min(self.longest, self.step) * float(os.environ.get("FAKE_BYTES_A_TOKEN", 2**16))
        free = total * (1 - self.args.get("gpu-memory-utilization", 0.92)) - warm - self.leaked
        for card in filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")):
            link = Path(os.environ["FAKE_STATE"], f"free-{card}")
            (draft := link.with_suffix(f".{os.getpid()}")).symlink_to(str(max(int(free), 0)))
            draft.replace(link)
