"""`autotune bench`: the study's load client, pointed at a server that is already up."""

import contextlib
import secrets
from typing import Any

from autotune.cli.screen import print_json, print_table, say, warn
from autotune.cli.server_access import reach_server
from autotune.engine.endpoint import Endpoint, EndpointError
from autotune.errors import StudyError
from autotune.launch.secrets import redact
from autotune.measure.load import ClientLostError, LoadClient
from autotune.measure.measurement import Measurement
from autotune.measure.row_fitting import count_rows, fit_rows
from autotune.measure.sizing import fit_context, size_workload
from autotune.measure.workload import Workload
from autotune.report.doubts import measurement_doubts, percentile_doubts
from autotune.study.setup.definition import workload_of
from autotune.study.setup.spec import build_spec
from autotune.units import format_seconds

_AS_IN_A_STUDY_OF = 600
"""Seconds: the budget by which the workload is sized."""


def bench_server(url: str, api_key: str, options: dict[str, Any], as_json: bool) -> bool:
    """Measure the server, and return whether every request succeeded."""
    notices: list[str] = []
    workload = workload_of(build_spec(options), notices, whole_file=True)
    endpoint, context = reach_server(url, api_key)
    with contextlib.closing(LoadClient()) as client:

        def run(load: Workload) -> Measurement:
            try:
                return client.measure(endpoint, load, seed=secrets.randbits(32))
            except (ClientLostError, EndpointError) as error:
                raise StudyError(str(error)) from None

        if workload.rows:
            workload = _whole_file(workload, endpoint, context, notices)
        elif (fitted := fit_context(workload, context)) != workload and workload.named:
            notices.append(
                f"Warning: The workload's lengths were shortened to fit the server's context of {context:,} tokens."
            )
        for notice in notices:
            warn(notice)
        if not workload.rows:
            workload = size_workload(fitted, lambda pilot: run(pilot).seconds, _AS_IN_A_STUDY_OF).workload
        measurement = run(workload)
    measurement = measurement.but(error=redact(measurement.error, {"API_KEY": endpoint.api_key}))
    for doubt in [*measurement_doubts([measurement], workload), *percentile_doubts(["p95"], workload)]:
        warn(f"Warning: {doubt}")
    if measurement.failed_requests or measurement.stalled:
        warn(f"{measurement.failed_requests} requests failed. {measurement.error or 'The server stopped sending.'}")
    if as_json:
        print_json(measurement.model_dump() | {"workload": str(workload)})
    else:
        say(
            f"{measurement.output_tokens_per_second:,.1f} output tokens a second, over {measurement.seconds:.1f} s",
            bold=True,
        )
        say(str(workload))
        latencies = {
            "first token": measurement.ttft_ms,
            "each token": measurement.tpot_ms,
            "whole request": measurement.e2e_ms,
        }
        rows = [(name, *(f"{ms:,.1f}" for ms in (of.p50, of.p95, of.p99))) for name, of in latencies.items()]
        print_table([("ms", "p50", "p95", "p99"), *rows], right=(1, 2, 3))
    return not (measurement.failed_requests or measurement.stalled)


def _whole_file(workload: Workload, endpoint: Endpoint, context: int, notices: list[str]) -> Workload:
    """Each request of the file once, unless --requests says otherwise."""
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
