"""As much of torch as the profiler's hook uses."""

import os
import time
from types import SimpleNamespace

CUDA = "cuda"


def as_module(args, fault):
    return SimpleNamespace(
        profiler=SimpleNamespace(
            profile=lambda activities: Profile(args, fault), ProfilerActivity=SimpleNamespace(CUDA=CUDA)
        ),
        cuda=SimpleNamespace(synchronize=lambda: None),
        autograd=SimpleNamespace(DeviceType=SimpleNamespace(CUDA=CUDA)),
        distributed=SimpleNamespace(is_initialized=lambda: True, get_rank=lambda: 0),
    )


class Profile:
    """The GPU works all the time, unless FAKE_IDLE says otherwise. A slice has the whole output head."""

    def __init__(self, args, fault):
        self.args, self.fault = args, fault

    def start(self):
        if self.fault == "no_profile":
            raise RuntimeError("CUPTI is not available")
        self.since = time.monotonic()

    def stop(self):
        layers = self.args.get("hf-overrides", {}).get("num_hidden_layers", 32)
        busy = (time.monotonic() - self.since) * (1 - float(os.environ.get("FAKE_IDLE", 0)))
        each = 1e6 if layers < 32 else busy * 1e9 / 100
        linear = 1.2 if self.args.get("linear-backend") == "marlin" else 2
        kernels = [("cutlass_3x_gemm_sm90_fp8", linear), ("flash::FlashAttnFwdSm90", 1)] * layers
        events, now = [], 0
        for name, share in [*kernels, ("nvjet_sm90_tst_384x8", 3), ("_gumbel_sample_kernel", 1)]:
            events.append(event(name, now, int(each * share)))
            now += int(each * share)
        self.profiler = SimpleNamespace(kineto_results=SimpleNamespace(events=lambda: events))


def event(name, start, duration):
    return SimpleNamespace(
        name=lambda: name, start_ns=lambda: start, duration_ns=lambda: duration, device_type=lambda: CUDA
    )
