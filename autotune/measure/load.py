"""Running a workload against a server, from as many client processes as it takes."""

import contextlib
import functools
import itertools
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from autotune.engine.endpoint import Counters, Endpoint, RefusedError
from autotune.hardware.gpus import Gpu, GpuReading, read_gpus
from autotune.measure.conversations import Corpus
from autotune.measure.measurement import Measurement, Share, Tally
from autotune.measure.natural_text import natural_texts
from autotune.measure.rows import LETTERS_A_TOKEN
from autotune.measure.workload import Workload

BUSY_CLIENT = 0.85
"""A client process that uses more of a core than this may be what limits the result."""
_STREAMS_PER_PROCESS = 64
_MOST_PROCESSES = 16
_MOST_DRAINING_SECONDS = 30
_TICK_SECONDS, _POLL_SECONDS = 0.1, 1.0


class ClientLostError(Exception):
    pass


class LoadClient:
    """Keeps its processes between measurements: each takes a second to import the SDK."""

    def __init__(self) -> None:
        # Half the cores stay with the server.
        self._most = min(max(len(os.sched_getaffinity(0)) // 2, 1), _MOST_PROCESSES)
        self._needed = 1
        self._processes: list[subprocess.Popen[bytes]] = []

    def prepare(self, count: int = 1) -> None:
        """Start so many processes, without waiting for them."""
        self._processes += [_start_process() for _ in range(count - len(self._processes))]

    def prepare_for(self, endpoint: Endpoint, workload: Workload) -> tuple[str, list[list[int]], Corpus]:
        """The model's name, and the texts that the workload needs, by its tokens. The endpoint remembers them."""
        if workload.converses:
            count = functools.partial(_count_tokens, endpoint)
            return endpoint.model, [], Corpus() if workload.rows else Corpus.of(workload.longest, count)
        generated = [row.length for row in workload.rows if not row.body] if workload.rows else workload.prompt_tokens
        # In powers of two, so that the pilots of one workload share a few texts.
        texts = natural_texts(1 << max(generated).bit_length()) if workload.natural and generated else []
        return endpoint.model, list(map(endpoint.tokenize, texts)), Corpus()

    def measure(
        self,
        endpoints: Sequence[Endpoint],
        workload: Workload,
        seed: int,
        gpus: Sequence[Gpu] = (),
        give_up_after: float | None = None,
        patience: float = 300,
        tick: Callable[[], None] = lambda: None,
        once: bool = False,
    ) -> Measurement:
        """Send a load. `patience` is how long the server may send nothing, and `tick` may raise to stop it.

        Several endpoints are replicas, which take the requests in turn. Unless `once`, a load that kept the client
        busy is sent again from more processes.
        """
        model, texts, corpus = self.prepare_for(endpoint := endpoints[0], workload)
        share = Share(
            url=endpoint.url,
            api_key=endpoint.api_key,
            model=model,
            workload=workload
            if workload.converses
            else workload.but(rows=workload.rows[: workload.ramp + workload.requests]),
            texts=texts,
            corpus=corpus,
            seed=seed,
            index=0,
            processes=1,
            give_up_after=give_up_after,
            patience=patience,
        )
        most = min(self._most, workload.in_flight)
        while True:
            count = min(max(self._needed, math.ceil(workload.in_flight / _STREAMS_PER_PROCESS)), most)
            each = min(math.ceil(count / len(endpoints)) * len(endpoints), workload.in_flight)
            try:
                filling = share.but(processes=each, filling=True, give_up_after=None)
                filled = self._run(filling, endpoints, gpus, tick) if workload.at_depth else None
                if filled and (filled.failed_requests or filled.stalled):
                    return filled
                measurement = self._run(share.but(processes=each), endpoints, gpus, tick)
                if measurement.abandoned or workload.ramp:
                    _await_idle(endpoints, tick)
            except BaseException:
                self.close()
                raise
            kept_up = measurement.client_cpu < BUSY_CLIENT or measurement.seconds < 0.5
            if kept_up or once or count == most or workload.replays:
                return measurement
            self._needed, share = count * 2, share.but(seed=share.seed + 2**40)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            with contextlib.suppress(BrokenPipeError):
                process.communicate()
        self._processes = []

    def _run(
        self, share: Share, endpoints: Sequence[Endpoint], gpus: Sequence[Gpu], tick: Callable[[], None]
    ) -> Measurement:
        """The first server's counters stand for all."""
        endpoint = endpoints[0]
        self.prepare(share.processes)
        processes = self._processes[: share.processes]
        for index, process in enumerate(processes):
            _send(process, share.but(index=index, url=endpoints[index % len(endpoints)].url).model_dump_json())
        for process in processes:
            _receive(process)
        counters, readings = [endpoint.counters()], [read_gpus(gpus)]
        start = time.monotonic() + 0.005  # On Linux all processes share this clock.
        for process in processes:
            _send(process, str(start))
        tallies, polled = [], start
        for process in processes:
            assert process.stdout
            while not select.select([process.stdout], [], [], _TICK_SECONDS)[0]:
                tick()
                if time.monotonic() - polled > _POLL_SECONDS:
                    readings.append(read_gpus(gpus))
                    counters.append(endpoint.counters())
                    polled = time.monotonic()
                    if share.workload.fills_batch and _admits_no_more(*counters[-2:]):
                        for each in processes:
                            each.send_signal(signal.SIGUSR1)
            tallies.append(Tally.model_validate_json(_receive(process)))
        readings.append(read_gpus(gpus))
        counters.append(endpoint.counters())
        measurement = Measurement.of(tallies, start).but(servers=len(endpoints))
        measurement = (
            measurement.steady(tallies, share.workload) if share.workload.ramp and not share.filling else measurement
        )
        return _with_gpu_state(_with_server_state(measurement, counters), readings)


def _count_tokens(endpoint: Endpoint, text: str) -> int:
    try:
        return len(endpoint.tokenize(text, special_tokens=False))
    except (RefusedError, LookupError, TypeError):
        return len(text) // LETTERS_A_TOKEN  # `bench` may be pointed at a proxy.


def _admits_no_more(before: Counters, now: Counters) -> bool:
    """Whether the server worked from one poll to the next, and left requests waiting without its batch growing."""
    return min(before.waiting, now.waiting, now.generated - before.generated) > 0 and now.running <= before.running


def _await_idle(endpoints: Sequence[Endpoint], tick: Callable[[], None]) -> None:
    """The requests that were dropped must not weigh on the next measurement. A server in use never gets there."""
    deadline = time.monotonic() + _MOST_DRAINING_SECONDS
    while any(endpoint.counters().running for endpoint in endpoints) and time.monotonic() < deadline:
        tick()
        time.sleep(0.1)


def _with_server_state(measurement: Measurement, counters: list[Counters]) -> Measurement:
    first, last = counters[0], counters[-1]
    queries = last.prefix_queries - first.prefix_queries
    accepted = [
        after - before
        for after, before in zip(last.accepted, itertools.chain(first.accepted, itertools.repeat(0)), strict=False)
    ]
    steps = last.generated - first.generated - sum(accepted)
    return measurement.but(
        accepted_drafts=tuple(max(count, 0) / steps for count in accepted) if steps > 0 else (),
        preemptions=max(int(last.preemptions - first.preemptions), 0),
        prefix_hit_rate=(last.prefix_hits - first.prefix_hits) / queries if queries > 0 else 0.0,
        peak_running=int(max(sample.running for sample in counters)),
        peak_waiting=int(max(sample.waiting for sample in counters)),
        peak_cache_use=max(sample.cache_use for sample in counters),
    )


def _with_gpu_state(measurement: Measurement, readings: list[GpuReading]) -> Measurement:
    joules = (readings[-1].joules or 0) - (readings[0].joules or 0)
    return measurement.but(
        tokens_per_joule=measurement.output_tokens / joules if joules > 0 else None,
        free_bytes=min((reading.free_bytes for reading in readings if reading.free_bytes is not None), default=None),
        clock_mhz=readings[len(readings) // 2].clock_mhz,
        throttled=any(reading.throttled for reading in readings),
        gpu_processes=max(reading.processes for reading in readings),
    )


def _start_process() -> subprocess.Popen[bytes]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}
    return subprocess.Popen(
        [sys.executable, "-m", "autotune.measure.client"],
        cwd=Path(__file__).parents[2],
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )


def _send(process: subprocess.Popen[bytes], line: str) -> None:
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):  # The next read reports it.
        process.stdin.write(line.encode() + b"\n")
        process.stdin.flush()


def _receive(process: subprocess.Popen[bytes]) -> bytes:
    assert process.stdout
    if not (line := process.stdout.readline()):
        raise ClientLostError(f"A load client process ended with exit code {process.wait()}.")
    return bytes(line)
