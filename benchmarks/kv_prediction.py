"""The KV capacity of other settings, predicted from one boot on a real GPU and then checked by booting each."""

import argparse
import contextlib
import json

from autotune.engine.spelling import launch_with
from autotune.execution.local import LocalWorker
from autotune.execution.worker import BootOrder, TrialFailedError
from autotune.search.history import Boot, Proposal
from autotune.search.models.memory import MemoryModel
from autotune.search.space import describe_settings
from autotune.study.run import plan_study
from autotune.study.setup.machine import DEFAULT_PATIENCE
from autotune.study.setup.spec import StudySpec

OTHERS = [
    {"kv-cache-dtype": "fp8"},
    {"max-num-seqs": 64, "max-num-batched-tokens": 2048},
    {"max-num-batched-tokens": 16384},
    {"max-num-seqs": 1, "max-num-batched-tokens": 512, "kv-cache-dtype": "fp8"},
    {"max-num-seqs": 256, "gpu-memory-utilization": 0.4},
]


def boot_facts(worker, deployment, settings):
    with contextlib.suppress(TrialFailedError):
        worker.boot(BootOrder(launch=launch_with(deployment, settings), gpus=deployment.gpus, import_ahead=True))
    return worker.stop().facts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--flags", required=True, help="of the first boot; a tight memory share is the hard case")
    parser.add_argument("--others", type=json.loads, default=OTHERS, help="a JSON list of settings")
    options = parser.parse_args()
    deployment = plan_study(StudySpec(model=options.model, args=options.flags, gpu=0)).problem.deployment
    with contextlib.closing(LocalWorker(deployment.install, {}, patience=DEFAULT_PATIENCE)) as worker:
        first = boot_facts(worker, deployment, {})
        print(f"The launch holds {first.capacity} tokens.", flush=True)
        memory = MemoryModel(deployment, [Boot(number=0, proposal=Proposal(settings={}, booted={}), facts=first)])
        for settings in options.others:
            predicted, facts = memory.capacity(deployment.shape(settings)), boot_facts(worker, deployment, settings)
            real = (
                f"real {facts.capacity:,}, off by {predicted / facts.capacity - 1:+.1%}" if facts.capacity else "failed"
            )
            print(f"{describe_settings(settings)}: predicted {predicted:,.0f}, {real}", flush=True)


if __name__ == "__main__":
    main()
