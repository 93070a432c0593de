"""A fake server outside any study, and a default soak of it."""

import contextlib
import socket
import time

from autotune.engine.causes import Cause, Failure
from autotune.engine.endpoint import Endpoint, EndpointError
from autotune.measure.soak import Plan, Round, Sent, run_soak
from autotune.measure.soak_rounds import send_round


@contextlib.contextmanager
def served(rig, *flags, fault="", patience=60):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    rig.env |= {"FAKE_FAULTS": "[]", "CUDA_VISIBLE_DEVICES": "0"}
    rig.fault(fault)
    with rig.serving("model", "--host", "127.0.0.1", "--port", port, *flags):
        yield Endpoint(f"http://127.0.0.1:{port}", patience=patience)


def soak(rig, endpoint, baseline=None, **sizes):
    def send(order):
        try:
            sent = send_round(endpoint, order)
        except EndpointError as error:
            return Sent(failure=Failure(cause=Cause.REQUEST_FAILED, evidence=str(error)))
        return sent.but(free_bytes=int((rig.folder / "state/free-0").readlink().name))

    first = Round(context=endpoint.models[endpoint.model], capacity=endpoint.cache_tokens(), seconds=60, **sizes)
    return run_soak(Plan(first=first, baseline=baseline), send, time.monotonic)
