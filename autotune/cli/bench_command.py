"""`autotune bench`: the study's load client, pointed at a server that is already up."""

import contextlib
import json
import secrets
from typing import Any

from autotune.cli.screen import print_json, print_table, say, warn
from autotune.engine.endpoint import Endpoint, EndpointError
from autotune.errors import InputError, StudyError
from autotune.launch.secrets import redact
from autotune.measure.load import ClientLostError, LoadClient
from autotune.measure.measurement import Measurement
from autotune.measure.sizing import fit_context, size_workload
from autotune.measure.workload import Workload
from autotune.report.doubts import measurement_doubts, percentile_doubts
from autotune.study.setup.definition import workload_of
from autotune.study.setup.spec import build_spec

_AS_IN_A_STUDY_OF = 600
"""Seconds: the budget by which the workload is sized."""


def bench_server(url: str, api_key: str, options: dict[str, Any], as_json: bool) -> bool:
    """Measure the server, and return whether every request succeeded."""
    workload = workload_of(build_spec(options))
    if not ((api_key := api_key.strip()).isascii() and api_key.isprintable()):
        raise InputError("--api-key holds a character that no key can have. Copy it again.")
    endpoint = Endpoint(url if "://" in url else f"http://{url}", api_key)
    if "@" in endpoint.url:
        raise InputError("--url holds a user or a password, which vLLM does not take. Give its key with --api-key.")
    try:
        listed = {str(model["id"]): model for model in json.loads(endpoint.get("/v1/models"))["data"]}
        context = int(listed[endpoint.model].get("max_model_len") or 2**30)
    except (EndpointError, ValueError, LookupError, TypeError, OverflowError) as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else redact(str(error), {"API_KEY": api_key})
        raise InputError(
            f"--url {url} is not a server that lists its model ({why}). Check it, and --api-key."
        ) from None
    with contextlib.closing(LoadClient()) as client:

        def run(load: Workload) -> Measurement:
            try:
                return client.measure(endpoint, load, seed=secrets.randbits(32))
            except (ClientLostError, EndpointError) as error:
                raise StudyError(str(error)) from None

        if (fitted := fit_context(workload, context)) != workload and workload.named:
            warn(f"Warning: The workload's lengths were shortened to fit the server's context of {context:,} tokens.")
        workload = size_workload(fitted, lambda pilot: run(pilot).seconds, _AS_IN_A_STUDY_OF).workload
        measurement = run(workload)
    measurement = measurement.but(error=redact(measurement.error, {"API_KEY": api_key}))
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
