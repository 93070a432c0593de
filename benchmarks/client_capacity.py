"""How many streamed tokens a second the load client takes, and its memory at ten times the requests.

The loopback server does no work, and sends each token in a chunk and a write of its own.
"""

import asyncio
import contextlib
import json
import multiprocessing
import os
import re
import socket
from pathlib import Path

import psutil

from autotune.engine.endpoint import Endpoint
from autotune.measure.load import LoadClient
from autotune.measure.workload import Span, Workload

USUAL_REQUESTS = 512


def event(**fields):
    chunk = {"id": "cmpl-0123456789abcdef", "object": "text_completion", "created": 0, "model": "m", **fields}
    return f"data: {json.dumps(chunk)}\n\n".encode()


async def answer(reader, writer):
    with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError), contextlib.closing(writer):
        head = await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
        if head.startswith(b"GET"):
            return writer.write(b'{"data": [{"id": "m"}]}')
        body = json.loads(await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1])))
        token = event(choices=[{"index": 0, "text": " word", "logprobs": None, "finish_reason": None}], usage=None)
        for _ in range(body["max_tokens"] - 1):
            writer.write(token)
            await asyncio.sleep(0)
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
        writer.write(event(choices=[{"text": ".", "finish_reason": "length"}]) + event(choices=[], usage=usage))
        return await writer.drain()


def serve(listener):
    async def forever():
        await (await asyncio.start_server(answer, sock=listener, backlog=4096)).serve_forever()

    asyncio.run(forever())


def peak_mib():
    clients = [child for child in psutil.Process().children() if "autotune.measure.client" in child.cmdline()]
    peaks = [re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text()) for child in clients]
    return max(int(peak[1]) for peak in peaks) / 1024


def main():
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    cores = len(os.sched_getaffinity(0))
    servers = [multiprocessing.Process(target=serve, args=[listener], daemon=True) for _ in range(max(cores // 3, 1))]
    for server in servers:
        server.start()
    endpoint = Endpoint(f"http://127.0.0.1:{listener.getsockname()[1]}")
    workload = Workload(
        prompt_tokens=Span(512, 512), output_tokens=Span(128, 128), concurrency=256, requests=USUAL_REQUESTS
    )
    with contextlib.closing(LoadClient()) as client:
        client.measure([endpoint], workload, seed=0)
        for requests in (USUAL_REQUESTS, 10 * USUAL_REQUESTS):
            peaks = []
            load = client.measure(
                [endpoint], workload.but(requests=requests), 1, tick=lambda p=peaks: p.append(peak_mib())
            )
            print(
                f"{requests} requests on {cores} cores: {load.output_tokens_per_second:,.0f} tok/s, "
                f"{load.failed_requests} failed, "
                f"{load.client_processes} client processes of at most {max([*peaks, peak_mib()]):.0f} MiB"
            )


if __name__ == "__main__":
    main()
