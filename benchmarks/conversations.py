"""The short measurement of conversations against playing them whole, on real vLLM."""

import argparse
import contextlib
import time
from statistics import fmean

from autotune.measure.load import LoadClient
from autotune.measure.workload import Span, WorkloadOptions, build_workload
from benchmarks.servers import serving


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--vllm", default="vllm")
    parser.add_argument("--flags", default="")
    parser.add_argument("--scale", type=float, default=1, help="the share of the preset's lengths, for a slow server")
    parser.add_argument("--agents", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    preset = build_workload(WorkloadOptions("coding"), [])
    prompt, output, turn = (
        Span.scaled(s, options.scale, 4) for s in (preset.prompt_tokens, preset.output_tokens, preset.turn_tokens)
    )
    asked = WorkloadOptions("coding", prompt, output, options.agents, turn_tokens=turn)
    whole, short = (
        build_workload(asked, [], whole_file=True),
        build_workload(asked, []).but(requests=2 * options.agents),
    )
    print(f"{whole}. Its shape implies {1 - whole.mean_read / whole.mean_prompt:.1%} of cache hits.")
    with serving(options.vllm, options.model, options.flags) as endpoint, contextlib.closing(LoadClient()) as client:

        def timed(name, workload, seed):
            began, load = time.monotonic(), client.measure([endpoint], workload, seed, once=True)
            assert not load.failed_requests, load.error
            speed, seconds = load.output_tokens_per_second, time.monotonic() - began
            depth = load.prompt_tokens / load.completed_requests
            print(
                f"{name}: {speed:.2f} tok/s in {seconds:.0f} s, {load.prefix_hit_rate:.1%} hits, depth {depth:,.0f}",
                flush=True,
            )
            return speed

        timed("Warm-up, which fills the cache", short.warm_up(), 0)
        before = [timed("Short", short, seed) for seed in range(1, 1 + options.repeats)]
        print(f"The short measurement gives {fmean(before) / timed('Whole', whole, 100):.3f} of the whole one.")


if __name__ == "__main__":
    main()
