"""One process of the load client. It reads a `Share` and a start time, and writes a `Tally`, a line each.

SIGUSR1 makes it give up the load that it is sending.
"""

import asyncio
import gc
import itertools
import os
import resource
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import httpx2
import openai

from autotune.measure.arrivals import send_times
from autotune.measure.conversations import Agent
from autotune.measure.measurement import Share, Tally
from autotune.measure.prompts import request_body
from autotune.measure.stream import StreamedAnswer

_MOST_CONNECTIONS = 2**20
_TLS = httpx2.create_ssl_context(trust_env=False)
"""Loading the certificates takes longer than a short measurement, so it is done once."""


class _Answer(NamedTuple):
    text: str
    prompt_tokens: int
    output_tokens: int


class _Run:
    def __init__(self, share: Share) -> None:
        self.share, self.tally = share, Tally()
        self._give_up_after = share.give_up_after or float("inf")
        self.last_progress = time.monotonic()
        self.waiting = 0
        """Requests that the server has yet to answer. Without any, its silence is no stall."""
        self._unanswered: set[int] = set()
        """The numbers of this process's timed requests that are yet to be answered."""
        # Choosing them takes time, which must not count as latency.
        self._send_times = send_times(share.workload) if share.workload.rate is not None else None
        lanes = range(share.index, share.workload.in_flight * share.workload.converses, share.processes)
        self._agents = {lane: Agent(share.workload, share.corpus, share.seed, lane) for lane in lanes}
        self.client = openai.AsyncOpenAI(
            base_url=f"{share.url}/v1",
            api_key=share.api_key or "unused",
            max_retries=0,
            timeout=None,
            http_client=openai.DefaultAioHttpClient(
                verify=_TLS, trust_env=False, limits=httpx2.Limits(max_connections=_MOST_CONNECTIONS)
            ),
        )
        # Reaching these imports them, which must not count as latency.
        self.completions = self.client.completions.with_streaming_response
        self.chats = self.client.chat.completions.with_streaming_response

    async def run(self, start: float) -> Tally:
        await asyncio.sleep(start - time.monotonic())
        cpu, parent = time.process_time(), os.getppid()
        load = asyncio.create_task(self._offer(start))
        while not (await asyncio.wait([load], timeout=0.1))[0]:
            now = time.monotonic()
            self.last_progress = self.last_progress if self.waiting else now
            self.tally.abandoned = now - start > self._give_up_after
            self.tally.stalled = now - self.last_progress > self.share.patience
            has_enough = (
                self.share.workload.ramp and not self.share.filling and (not self._unanswered or self.tally.failed)
            )
            if has_enough or self.tally.abandoned or self.tally.stalled or os.getppid() != parent:
                self.tally.ended = now
                load.cancel()
                await asyncio.wait([load])
                break
        else:
            load.result()
        self.tally.cpu_seconds = time.process_time() - cpu
        await self.client.close()
        return self.tally

    def give_up(self, *_: object) -> None:
        self._give_up_after = 0

    async def _offer(self, start: float) -> None:
        share, workload = self.share, self.share.workload
        numbers = itertools.count() if workload.ramp else range(workload.requests)
        self._unanswered = set(filter(self._is_mine, range(workload.ramp, workload.ramp + workload.requests)))
        async with asyncio.TaskGroup() as tasks:
            mine = filter(self._is_mine, numbers)
            if self._send_times is None:
                for lane in range(share.index, workload.in_flight, share.processes):
                    tasks.create_task(self._agent(lane) if workload.converses else self._lane(mine))
                return
            for number, offset in zip(numbers, self._send_times, strict=False):
                if self._is_mine(number):
                    await asyncio.sleep(start + offset - time.monotonic())
                    # Timed from the schedule, so that a late send counts as the wait that it is.
                    tasks.create_task(self._send(number, start + offset))

    def _is_mine(self, number: int) -> bool:
        return number % self.share.workload.in_flight % self.share.processes == self.share.index

    async def _lane(self, numbers: Iterator[int]) -> None:
        for number in numbers:
            await self._send(number, None)

    async def _agent(self, lane: int) -> None:
        """One agent's turns, which are the requests whose numbers fall to its lane."""
        workload, agent = self.share.workload, self._agents[lane]
        if self.share.filling:
            if body := agent.filling():
                await self._request(body, None, timed=False, keep_text=False)
            return
        last = lane + 1 if workload.answer_cap else sys.maxsize if workload.ramp else workload.requests
        for sent, number in enumerate(range(lane, last, workload.in_flight)):
            await asyncio.sleep(agent.pause(sent))
            answer = await self._request(agent.request(), None, number in self._unanswered, keep_text=True)
            self._unanswered.discard(number)
            if answer is None:
                return
            agent.answered(*answer)

    async def _send(self, number: int, scheduled: float | None) -> None:
        await self._converse(number, scheduled, timed=number in self._unanswered)
        self._unanswered.discard(number)

    async def _converse(self, number: int, scheduled: float | None, timed: bool) -> None:
        """A request, and each later turn of its conversation after the answer to the one before."""
        workload = self.share.workload
        body = request_body(workload, self.share.texts, self.share.seed, number)
        turns = workload.rows[number % len(workload.rows)].later_turns if workload.rows else ()
        answer = await self._request(body, scheduled, timed, keep_text=bool(turns))
        for turn in turns:
            if answer is None:
                return
            own = {"role": "assistant", "content": answer.text}, {"role": "user", "content": turn.content}
            said = turn.messages or own
            body = body | {"messages": [*body["messages"], *said], "max_tokens": turn.max_tokens or body["max_tokens"]}
            answer = await self._request(body, None, timed, keep_text=True)

    async def _request(
        self, body: dict[str, Any], scheduled: float | None, timed: bool, keep_text: bool
    ) -> _Answer | None:
        """The answer, with its text if that is kept. None if the request failed."""
        tally, answer, sent = self.tally, StreamedAnswer(keep_text), scheduled or time.monotonic()
        choices = body["n"] if type(body.get("n")) is int and body["n"] > 0 else 1
        may_stop = body.keys() & {"stop", "stop_token_ids", "structured_outputs", "response_format", "tools"}
        self.waiting += 1
        try:
            async with self._open(body) as response:
                async for data in response.iter_bytes():
                    if answer.feed(data, time.monotonic()):
                        self.last_progress = answer.last
                    tally.chunks += data.count(b"data:")
            usage = answer.usage(body["max_tokens"] * choices if body.get("ignore_eos") and not may_stop else None)
        except (openai.OpenAIError, httpx2.HTTPError, OSError, ValueError, TypeError, AttributeError) as error:
            tally.failed += 1
            tally.error = tally.error or f"{type(error).__name__}: {error}"[:2000]
            return None
        finally:
            self.waiting -= 1
            if not (tally.abandoned or tally.stalled):
                tally.ended = time.monotonic()
        if timed:
            tally.add(usage["prompt_tokens"], usage["completion_tokens"], sent, answer.first, answer.last, choices)
        return _Answer(answer.text, usage["prompt_tokens"], usage["completion_tokens"])

    def _open(self, body: dict[str, Any]) -> Any:
        # The SDK would walk through every token id of a typed argument; `extra_body` is sent as it is.
        common: dict[str, Any] = {
            "model": self.share.model,
            "stream": True,
            "stream_options": {"include_usage": True},
            "extra_body": body,
        }
        return (
            self.chats.create(messages=[], **common)
            if "messages" in body
            else self.completions.create(prompt="", **common)
        )


async def _serve() -> None:
    while line := sys.stdin.readline():
        run = _Run(Share.model_validate_json(line))
        signal.signal(signal.SIGUSR1, run.give_up)
        if not gc.get_freeze_count():
            gc.freeze()  # A full collection of the SDK's types would stall the first measurements.
        print("ready", flush=True)
        if start := sys.stdin.readline():
            print((await run.run(float(start))).model_dump_json(), flush=True)


if __name__ == "__main__":
    # Each request in flight is a socket, and the usual soft limit is 1,024.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        asyncio.run(_serve())
    except BrokenPipeError:
        os._exit(1)  # The tuner is gone, and an ordinary exit would try to flush to it again.
