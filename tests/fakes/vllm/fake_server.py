import asyncio
import contextlib
import json
import os
import time
from pathlib import Path

from vllm import faults, triton_kernels
from vllm.fake_model import FakeModel, tokenize
from vllm.late_faults import Traffic


class FakeServer:
    """Graphs make it four times as fast, Marlin a third faster, and more sequences run side by side."""

    def __init__(self, args, scheduler, length, capacity, fault):
        self.args, self.scheduler, self.length, self.fault = args, scheduler, length, fault
        own = json.loads(Path(args["model"], "config.json").read_text())
        self.step = float(os.environ.get("FAKE_STEP", 0.002)) * (4 if args.get("enforce-eager") else 1)
        self.step *= own.get("fake_slowness", 1)
        # A clear gain is confirmed in one pair of boots, where noise alone would take a dozen.
        self.step *= 1 if os.environ.get("FAKE_SLOW_WITHOUT", "PATH") in os.environ else 8
        self.step *= 0.75 if args.get("linear-backend") == "marlin" else 1
        self.step /= args.get("tensor-parallel-size", 1) ** 0.5
        self.accepted = [0] * (args.get("speculative-config") or {}).get("num_speculative_tokens", 0)
        self.streamed, self.long_answers, self.served, self.salts = 0, 0, [], set()
        self.model, self.traffic = FakeModel(args, fault, own.get("fake_kl", 0)), Traffic(args, length, capacity, fault)

    def draft(self, tokens):
        """Count the drafts that an answer accepts, and return the seconds of each of its tokens."""
        by_batch = self.fault != "deaf_drafter" and self.scheduler.dynamic_sd_lookup
        depth = by_batch[len(self.scheduler.running)] if by_batch else len(self.accepted)
        shares = [float(os.environ.get("FAKE_ACCEPTED", 0)) * 0.6**position for position in range(depth)]
        for position, share in enumerate(shares):
            self.accepted[position] += share * tokens / (1 + sum(shares))
        return self.step * (1 + 0.15 * depth) / (1 + sum(shares))

    def build_variant(self):
        """Stall at the first request of each of two loads of eight. vLLM logs the second only if it is verbose."""
        self.long_answers += 1
        if self.long_answers in (1, 9):
            if self.long_answers == 1 or self.args.get("jit-monitor-verbose"):
                print("WARNING CuTeDSL JIT compilation during inference: FlashAttentionForwardSm90.", flush=True)
            time.sleep(2)

    async def serve(self):
        server = await asyncio.start_server(self.connection, self.args["host"], self.args["port"], backlog=2048)
        quiet = self.fault == "rust_frontend"
        print(
            "ImportError: an optional part is missing" if quiet else "INFO:     Application startup complete.",
            flush=True,
        )
        if self.fault == "flood":
            print("INFO a line that says nothing\n" * 600_000, flush=True)
        await server.serve_forever()

    async def connection(self, reader, writer):
        with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError), contextlib.closing(writer):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            headers = dict(line.lower().split(": ", 1) for line in head.splitlines()[1:] if line)
            body = json.loads(await reader.readexactly(int(headers.get("content-length", 0))) or "{}")
            too_long = len(body.get("prompt", "")) + body.get("max_tokens", 0) > self.length
            status = "400 Bad Request" if too_long and isinstance(body["prompt"], list) else "200 OK"
            if body.get("logprobs"):
                status = await self.check_status() or status
            key = self.args.get("api-key") or os.environ.get("VLLM_API_KEY")
            if (
                key
                and head.split()[1].startswith("/v1")
                and headers.get("authorization") != f"bearer {key}".lower().strip()
            ):
                return writer.write(b"HTTP/1.1 401 Unauthorized\r\nConnection: close\r\n\r\n")
            writer.write(f"HTTP/1.1 {status}\r\nConnection: close\r\n\r\n".encode())
            path, garbled = head.split()[1], False
            if generates := path.endswith("completions") and status == "200 OK":
                garbled = await self.traffic.begin(body)
            try:
                if generates and body.get("stream"):
                    await self.stream(body, reader, writer, garbled)
                else:
                    answer = await self.answer(path, body, garbled) if status == "200 OK" else {}
                    writer.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())
            finally:
                self.traffic.open.remove(len(body.get("prompt", ()))) if generates else None
            await writer.drain()

    async def check_status(self):
        """What becomes of a request for log-probabilities."""
        if self.args.get("max-logprobs") == 0:
            return "400 Bad Request"
        if self.fault.endswith("_check"):
            Path(os.environ["FAKE_STATE"], "checking").touch()
        if self.fault == "crash_check":
            os._exit(1)
        await asyncio.sleep(3600 * (self.fault == "hang_check"))
        return "500 Internal Server Error" if self.fault == "refuse_check" else None

    async def answer(self, path, body, garbled):
        if path == "/v1/models":
            names = [self.args["model"], *filter(None, [self.args.get("lora-modules", "").partition("=")[0]])]
            return {"data": [{} if self.fault == "no_id" else {"id": n, "max_model_len": self.length} for n in names]}
        if path == "/metrics" and self.fault == "nan_metric":
            return "vllm:num_requests_running NaN\nvllm:num_preemptions_total +Inf\nvllm:kv_cache_usage_perc NaN\n"
        if path == "/metrics":
            queues = {"running": self.scheduler.running, "waiting": self.scheduler.waiting}
            gauges = (f'vllm:num_requests_{name}{{engine="0"}} {len(queue)}\n' for name, queue in queues.items())
            return "".join(gauges) + self.histograms()
        if path == "/tokenize":
            tokens = tokenize(str(body.get("messages") or body["prompt"]))
            return {"tokens": tokens, "count": len(tokens)}
        if path != "/v1/completions":
            return ""
        async with self.admitted():
            wrong = garbled or self.fault == "garbage" or (self.fault == "garbage_after_load" and self.streamed)
            wrong = wrong or (self.fault == "garbage_when_warm" and body.get("cache_salt") in self.salts)
            self.salts.add(body.get("cache_salt"))
            steps = list(self.model.continue_(body["prompt"], body["max_tokens"], wrong))
            logprobs = {
                "tokens": [f"token_id:{token}" for token, _ in steps],
                "top_logprobs": [{f"token_id:{token}": value for token, value in top.items()} for _, top in steps],
            }
            scored = [None] * len(body["prompt"]) if "prompt_logprobs" in body else None
            return {"choices": [{"prompt_logprobs": scored, "logprobs": logprobs}]}

    def chat_delta(self, body, part):
        """A third of an answer."""
        if "tools" in body:
            arguments = ["", '{"city', "" if self.fault == "bad_tool" else '": "Oslo"}'][part]
            return {
                "tool_calls": [{"index": 0, "function": {"name": "get_weather" * (not part), "arguments": arguments}}]
            }
        return {"content": ['{"city":', ' "Oslo"', "}"][part] if "response_format" in body else "a b"}

    def histograms(self):
        generated = sum(usage["completion_tokens"] for usage in self.served)
        lines = [f"vllm:generation_tokens_total {generated}", f"vllm:num_preemptions_total {self.traffic.preemptions}"]
        lines.append(f'vllm:cache_config_info{{kv_cache_size_tokens="{self.traffic.capacity}"}} 1')
        for position, accepted in enumerate(self.accepted):
            lines.append(f'vllm:spec_decode_num_accepted_tokens_per_pos_total{{position="{position}"}} {accepted}')
        for name, field in (("prompt", "prompt_tokens"), ("generation", "completion_tokens")):
            lengths = [usage[field] for usage in self.served]
            for bound in (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, "+Inf"):
                count = sum(length <= float(bound) for length in lengths)
                lines.append(f'vllm:request_{name}_tokens_bucket{{engine="0",le="{bound}"}} {count}')
            lines.append(f'vllm:request_{name}_tokens_sum{{engine="0"}} {sum(lengths)}')
        return "\n".join(lines) + "\n"

    @contextlib.asynccontextmanager
    async def admitted(self):
        self.scheduler.add_request(request := asyncio.Event())
        self.scheduler.admit()
        try:
            await request.wait()
            yield
        finally:
            self.scheduler.finish(request)

    async def stream(self, body, reader, writer, garbled):
        in_soak = "stream_options" not in body
        self.streamed += 1
        is_long = len(body.get("prompt", "")) > 0.9 * self.length
        if (self.fault == "crash" and self.streamed > 2) or (self.fault == "crash_long" and is_long):
            print(faults.log_of("logs/runtime_oom_long_prompt"), flush=True)
            os._exit(1)
        await asyncio.sleep(3600 * (self.fault == "hang_request"))
        if self.fault == "late_kernel" and body["max_tokens"] > 24 and not in_soak:  # A warm-up asks for no more.
            triton_kernels.load_kernel("packed_decode", build_seconds=2)
        if self.fault == "late_variants" and body["max_tokens"] > 24 and not in_soak:
            self.build_variant()
        while self.fault == "keep_alive":
            writer.write(b": ping\n\n")
            await writer.drain()
            await asyncio.sleep(0.2)
        if os.environ.get("FAKE_KEEP") and not in_soak:
            with Path(os.environ["FAKE_STATE"], "requests.jsonl").open("a") as kept:
                print(json.dumps(body | {"at": time.monotonic()}), file=kept)
        # Left to itself, the model ends its answer early.
        count = body["max_tokens"] if body.get("ignore_eos") else min(body["max_tokens"], 40)
        chat = body.get("messages")
        if chat:
            writer.write(b': hello\n\ndata: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\n\n')
            await writer.drain()
        async with self.admitted():
            if reader.at_eof() and not in_soak:
                return
            # Several tokens to a chunk, as speculation sends them.
            ending = "stop" if body.keys() & {"tools", "response_format"} and self.fault != "thinks" else "length"
            text = self.model.text(body["prompt"], count, garbled) if in_soak and not chat else "a b"
            step = self.draft(count)
            for part, reason in enumerate((None, None, None if self.fault == "truncate" else ending)):
                await asyncio.sleep((min(step, 0.001) if in_soak else step) * count / 3)
                if in_soak and reader.at_eof():
                    self.traffic.cancelled += 1
                    return
                choice = {"delta": self.chat_delta(body, part)} if chat else {"text": text}
                writer.write(f"data: {json.dumps({'choices': [choice | {'finish_reason': reason}]})}\n\n".encode())
                await writer.drain()
        if self.fault != "truncate":
            self.served.append(usage := {"prompt_tokens": len(chat or body["prompt"]), "completion_tokens": count})
            usage = dict.fromkeys(usage) if self.fault == "null_usage" else usage
            writer.write(f"data: {json.dumps({'choices': [], 'usage': usage})}\n\ndata: [DONE]\n\n".encode())
