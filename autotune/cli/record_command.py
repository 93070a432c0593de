"""`autotune record`: a workload file from the metrics of a server that is up."""

import contextlib
import json
import shlex
import time
from pathlib import Path
from statistics import fmean

from autotune.cli.screen import print_table, say, warn
from autotune.cli.server_access import endpoint_of
from autotune.engine.endpoint import Endpoint, EndpointError
from autotune.engine.traffic_metrics import Scrape, read_scrape
from autotune.errors import InputError, StudyError
from autotune.launch.secrets import redact
from autotune.measure.recording import Recording
from autotune.study.setup.spec import reading
from autotune.units import counted, format_seconds, parse_seconds
from autotune.writing import check_output, write_output

_MOST_SCRAPES, _LEAST_GAP = 3600, 0.25
_MOST_SILENT_SECONDS = 30
_FEW_REQUESTS = 30


def record_traffic(url: str, api_key: str, duration: str, output: Path) -> None:
    with reading("for"):
        seconds = parse_seconds(duration)
    check_output(output, new=True)
    endpoint = endpoint_of(url, api_key)
    try:
        first = _scrape(endpoint)
    except (EndpointError, ValueError) as error:
        why = redact(str(error), {"API_KEY": endpoint.api_key})
        raise InputError(
            f"--url {url} gives no metrics of vLLM ({why}). It must run without --disable-log-stats."
        ) from None
    say(f"Watching {endpoint.url}/metrics for {format_seconds(seconds)}. Ctrl-C ends that early.")
    recording = Recording(first, first, _context(endpoint))
    with contextlib.suppress(KeyboardInterrupt):
        _watch(endpoint, recording, seconds)
    if not recording.requests:
        state = "was still at work on its requests" if any(recording.in_flight) else "was idle"
        raise StudyError(
            f"The server {state}, and finished none in {format_seconds(recording.seconds[-1])}, so nothing was "
            "written. Record while it is in use, or with a longer --for."
        )
    _write(recording, output)


def _scrape(endpoint: Endpoint) -> Scrape:
    return read_scrape(endpoint.get("/metrics", timeout=10))


def _context(endpoint: Endpoint) -> int | None:
    """The model's context length, which bounds the metrics' last bucket. None if asking fails, as it may need a key."""
    with contextlib.suppress(EndpointError):
        return endpoint.models[endpoint.model]
    return None


def _watch(endpoint: Endpoint, recording: Recording, seconds: float) -> None:
    began = time.monotonic()
    while (left := began + seconds - time.monotonic()) > 0:
        time.sleep(min(max(seconds / _MOST_SCRAPES, _LEAST_GAP), left))
        try:
            scrape = _scrape(endpoint)
        except (EndpointError, ValueError):
            silent = time.monotonic() - began - recording.seconds[-1]
            if silent < _MOST_SILENT_SECONDS and time.monotonic() < began + seconds:
                continue
            return warn(
                f"The server stopped answering after {format_seconds(recording.seconds[-1])}. The rest is left out."
            )
        if not scrape.follows(recording.last):
            return warn(
                f"The server was restarted after {format_seconds(recording.seconds[-1])}. The rest is left out."
            )
        recording.add(scrape, time.monotonic() - began)
    return None


def _write(recording: Recording, output: Path) -> None:
    rows = recording.rows()
    write_output(output, "".join(f"{json.dumps(row)}\n" for row in [{"concurrency": recording.concurrency}, *rows]))
    say(f"{counted(recording.requests, 'request')} in {format_seconds(recording.seconds[-1])}", bold=True)
    print_table(
        [
            ("Mean prompt", f"{fmean(row['input_length'] for row in rows):,.0f} tokens"),
            ("Mean answer", f"{fmean(row['output_length'] for row in rows):,.0f} tokens"),
            ("Rate", f"{recording.requests / recording.seconds[-1]:.3g} requests a second"),
            ("In flight", f"{recording.concurrency} while busy"),
            ("From the prefix cache", f"{recording.reuse:.0%} of the prompts' tokens"),
        ]
    )
    say(
        "The metrics do not show the text, which prompts had which answers, who shared a prefix, or when requests "
        "began. The file pairs lengths at random, has one common prefix, and sends each request when one ended."
    )
    if recording.requests < _FEW_REQUESTS:
        warn("Warning: So few requests give only a rough shape. Record for longer.")
    say(f"Tune for it with: autotune run --workload {shlex.quote(str(output))} ...")
