"""`autotune bench --soak`: the soak of a study, for a server that is already up."""

import secrets
import time
from collections.abc import Callable

from autotune.cli.screen import warn
from autotune.engine.causes import Cause, Failure
from autotune.engine.endpoint import Endpoint, EndpointError
from autotune.launch.secrets import redact
from autotune.measure.exam import Exam, take_exam
from autotune.measure.measurement import Measurement
from autotune.measure.quality import why_garbled
from autotune.measure.soak import Plan, Round, Sent, Soak, run_soak
from autotune.measure.soak_rounds import send_round
from autotune.measure.workload import Workload

_USUAL_SEQS = 256
"""The size of the full batch. A server does not tell its batch limit, so this is vLLM's usual one."""


def soak_server(
    endpoint: Endpoint, workload: Workload, seconds: float, send: Callable[[Workload], Measurement]
) -> Soak:
    context = endpoint.models[endpoint.model] or workload.longest
    first_steps = {
        "a full batch": workload.crowd(_USUAL_SEQS, context),
        "a prompt of the full context": workload.full_context(1, context),
    }

    def failure(evidence: str) -> Failure:
        return Failure(cause=Cause.REQUEST_FAILED, evidence=redact(evidence, {"API_KEY": endpoint.api_key}))

    def send_told(order: Round) -> Sent:
        warn(f"Sending {order.kind}.")
        try:
            sent = send_round(endpoint, order)
        except EndpointError as error:
            return Sent(failure=failure(str(error)))
        return sent.but(evidence=failure(sent.evidence).evidence)

    traffic = "a few short prompts"
    try:
        makes_sense = not why_garbled(take_exam(endpoint, Exam(context=context)))
        for traffic, load in first_steps.items():
            warn(f"Sending {traffic}.")
            if (seen := send(load)).failed_requests or seen.stalled:
                raise EndpointError(seen.error or "The server stopped sending.")
    except EndpointError as error:
        return Soak(failure=failure(str(error)).but(traffic=traffic))
    first = Round(
        seed=secrets.randbits(31),
        context=context,
        capacity=endpoint.cache_tokens(),
        seqs=_USUAL_SEQS,
        seconds=seconds / 3,
        judges_text=makes_sense,
    )
    plan = Plan(first=first, least_seconds=seconds, most_seconds=seconds)
    return run_soak(plan, send_told, time.monotonic)
