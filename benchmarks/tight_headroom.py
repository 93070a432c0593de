"""A real launch with just the memory for a full batch and for one prompt of its context. Does the soak catch it?

Another process takes the rest of the GPU, as if the card were smaller. It needs PyTorch in this interpreter.
"""

import argparse
import contextlib
import subprocess
import sys

from autotune.cli.bench_soak import soak_server
from autotune.measure.load import LoadClient
from autotune.measure.workload import Span, Workload
from autotune.report.safety_text import soak_text
from benchmarks.servers import serving

CONTEXT, SEQS, LEFT_FREE = 4096, 16, 100 * 2**20
# It needs CUDA graphs, since capturing them frees the memory of vLLM's own largest step. An eager server keeps that.
FLAGS = (
    f"--load-format dummy --max-model-len {CONTEXT} --max-num-seqs {SEQS} --max-num-batched-tokens 16384 "
    "--kv-cache-memory-bytes 5000000000 --gpu-memory-utilization 0.1 -cc.mode=0 -cc.cudagraph_mode=FULL_DECODE_ONLY"
)
HOLD = (
    "import sys, torch; torch.zeros(1, device='cuda'); "
    f"held = torch.empty(torch.cuda.mem_get_info()[0] - {LEFT_FREE}, dtype=torch.uint8, device='cuda'); "
    "print(flush=True); sys.stdin.read()"
)


def soak_with_no_room(endpoint):
    workload = Workload(prompt_tokens=Span(512, 512), output_tokens=Span(128, 128), concurrency=SEQS, requests=SEQS)
    with contextlib.closing(LoadClient()) as client:

        def send(load):
            return client.measure([endpoint], load, seed=len(sent), once=True)

        def stress():
            for load in (workload.crowd(SEQS, CONTEXT), workload.full_context(1, CONTEXT)):
                sent.append(send(load))
            return (
                f"{sum(each.failed_requests for each in sent)} requests of the full batch and the full prompt failed."
            )

        sent = []
        print("With room:", stress(), flush=True)
        with subprocess.Popen([sys.executable, "-c", HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            assert holder.stdout.readline(), "the GPU's memory could not be held"
            print("Without:", stress(), flush=True)
            print(soak_text(soak_server(endpoint, workload, 30, send)), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--vllm", default="vllm")
    options = parser.parse_args()
    with serving(options.vllm, options.model, FLAGS) as endpoint:
        soak_with_no_room(endpoint)


if __name__ == "__main__":
    main()
