"""`autotune bench`: the study's load client, pointed at a server that is already up."""

import contextlib
import secrets
import time
from collections.abc import Callable
from typing import Any

from autotune.cli.bench_soak import soak_server
from autotune.cli.bench_view import print_bench
from autotune.cli.screen import warn
from autotune.cli.server_access import reach_server
from autotune.engine.endpoint import Endpoint, EndpointError
from autotune.errors import InputError, StudyError
from autotune.launch.secrets import redact
from autotune.measure.capacity import CapacitySearch
from autotune.measure.load import ClientLostError, LoadClient
from autotune.measure.measurement import Measurement
from autotune.measure.row_fitting import count_rows, fit_rows
from autotune.measure.sizing import fit_context, size_workload
from autotune.measure.workload import Workload
from autotune.study.setup.definition import Allowance, slos_of, soak_of, workload_of
from autotune.study.setup.spec import StudySpec, build_spec
from autotune.units import format_seconds

_AS_IN_A_STUDY_OF = 600
"""The budget, in seconds, by which the workload is sized."""
_CAPACITY_BUDGET, _LONG_PROBE_SHARE = 1200, 0.1


def bench_server(url: str, api_key: str, options: dict[str, Any], as_json: bool) -> bool:
    """Measure the server, and return whether every request succeeded within the limits."""
    spec, notices = build_spec(options), list[str]()
    slos, workload = slos_of(spec), workload_of(spec, notices, whole_file=True)
    if spec.capacity and any(row.is_transcript for row in workload.rows):
        workload = workload_of(spec, []).but(adjustable=())
    soak_seconds = soak_of(spec)
    if spec.capacity and not slos:
        raise InputError(f"--capacity {spec.capacity} needs the limits to keep. Add one, as in --slo 'ttft_p95<=2s'.")
    if spec.budget and not spec.capacity:
        raise InputError(f"--budget {spec.budget} bounds the search for a capacity. Add --capacity, or leave it out.")
    budget = Allowance.of(spec).seconds or _CAPACITY_BUDGET
    deadline = time.monotonic() + budget if spec.capacity else None
    endpoint, context = reach_server(url, api_key)
    with contextlib.closing(LoadClient()) as client:

        def send(load: Workload) -> Measurement:
            try:
                left = deadline and max(deadline - time.monotonic(), 1e-3)
                return client.measure([endpoint], load, seed=secrets.randbits(32), give_up_after=left)
            except (ClientLostError, EndpointError) as error:
                raise StudyError(str(error)) from None

        workload = _fitted(workload, endpoint, context, notices, keep_lengths=bool(slos))
        for notice in notices:
            warn(notice)
        kind = spec.capacity or ("rate" if workload.rate else "users")
        search = CapacitySearch(workload, slos, kind, True, spec.requests or 0, budget * _LONG_PROBE_SHARE)
        stopped = None
        if spec.capacity:
            measurement, stopped = _find_capacity(search, send, spec)
        else:
            workload = _sized(search, send)
            measurement = send(workload)
        soak, deadline = None, None
        if soak_seconds is not None and not stopped:
            soak = soak_server(endpoint, workload, soak_seconds, send)
    measurement = measurement.but(error=redact(measurement.error, {"API_KEY": endpoint.api_key}))
    met = search.probe(0, measurement).kept if slos else None
    print_bench(measurement, workload, search, met, soak, as_json)
    if stopped:
        raise stopped
    return not (measurement.failed_requests or measurement.stalled or met is False or (soak and soak.failure))


def _find_capacity(
    search: CapacitySearch, send: Callable[[Workload], Measurement], spec: StudySpec
) -> tuple[Measurement, BaseException | None]:
    """The result of the finished probes, and the signal or the server's death that cut the search short, if any."""
    stopped: BaseException | None = None
    sent: list[Measurement] = []

    def told(load: Workload) -> Measurement:
        nonlocal stopped
        try:
            if load.ramp:
                warn(f"Trying {f'{load.rate:g} requests a second' if load.rate else f'{load.concurrency} at once'}.")
            sent.append(measurement := send(load))
            # A server may turn requests away under load, which is a miss. One that serves nothing at all has died.
            if measurement.failed_requests or measurement.stalled:
                _check_serves(send(load.but(rate=None, replays=False, concurrency=1, ramp=0, requests=1)))
        except (KeyboardInterrupt, StudyError) as error:
            if not sent:
                raise
            stopped = error
            return sent[-1].but(abandoned=True)
        return measurement

    if (found := search.run(told, spec.concurrency if search.kind == "users" else spec.rate)).capacity is None:
        raise stopped or StudyError(
            "The time ran out before one load was measured. Give a larger --budget, or shorter requests."
        )
    if stopped:
        cause = "server" if isinstance(stopped, StudyError) else "signal"
        failures = {name: getattr(sent[-1], name) for name in ("error", "stalled") if cause == "server"}
        found = found.but(capacity=found.capacity.but(limited_by=cause), **failures)
        found = found.but(failed_requests=sum(each.failed_requests for each in sent))
    return found, stopped


def _check_serves(single: Measurement) -> None:
    if single.failed_requests or single.stalled:
        raise StudyError(
            "The server stopped serving during the search, so its capacity is not known. Its log says why: "
            "give that to `autotune explain`."
        )


def _sized(search: CapacitySearch, send: Callable[[Workload], Measurement]) -> Workload:
    """Under limits the ramp is left out, unless a file is replayed at its own times."""
    workload = search.workload
    if workload.converses:
        return workload
    if search.slos and not workload.replays:
        return search.steady(
            workload.rate or workload.concurrency, search.seconds_alone(send), long=not search.least_requests
        )
    if workload.rows:
        return workload
    return size_workload(workload, lambda pilot: send(pilot).seconds, _AS_IN_A_STUDY_OF).workload


def _fitted(workload: Workload, endpoint: Endpoint, context: int, notices: list[str], keep_lengths: bool) -> Workload:
    if workload.rows:
        return _whole_file(workload, endpoint, context, notices)
    if (fitted := fit_context(workload, context, keep_lengths)) != workload and workload.named:
        notices.append(
            f"Warning: The workload's lengths were shortened to fit the server's context of {context:,} tokens."
        )
    return fitted


def _whole_file(workload: Workload, endpoint: Endpoint, context: int, notices: list[str]) -> Workload:
    """The workload that sends each request of the file once, unless --requests says otherwise."""
    try:
        fitted, changes = fit_rows(workload, count_rows(endpoint, workload.rows), context)
    except (EndpointError, ValueError, LookupError, TypeError) as error:
        raise StudyError(f"The server could not count the file's tokens: {error}") from None
    notices += changes
    once = "requests" in workload.adjustable or workload.replays
    fitted = fitted.but(requests=len(fitted.rows) if once else fitted.requests, adjustable=())
    if fitted.replays and (seconds := fitted.rows[-1].at or 0) > 60:
        notices.append(f"Replaying these takes {format_seconds(seconds)}. --requests N replays only the first N.")
    return fitted
