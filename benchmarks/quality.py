"""The measure of quality on real weights: harmless changes must pass, and damage at depth must not.

Every server gives reference answers, so each pair of harmless ones is compared both ways. Each also gets a soak.
"""

import argparse
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from autotune.hardware.gpus import list_gpus, read_gpus
from autotune.measure.exam import USUAL_DEPTH, Answers, Exam, take_exam
from autotune.measure.quality import DEFAULT_MAX_KL, measure_quality, why_diverged, why_forgetful, why_garbled
from autotune.measure.soak import Kind, Plan, Round, run_soak
from autotune.measure.soak_rounds import send_round
from autotune.record import Record
from benchmarks.servers import SMALL_MODEL, serving


def overrides(**config):
    return f"--hf-overrides '{json.dumps(config)}'"


def wrong_rope(factor, theta):
    """Only the slow frequencies are scaled, which a short prompt hardly uses."""
    scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1, "high_freq_factor": 4}
    return overrides(rope_parameters=scaling | {"original_max_position_embeddings": 8192, "rope_theta": theta})


SHORT_WINDOW = overrides(sliding_window=512)
ON_CPU = {
    "plain": "--dtype float32",
    "bfloat16": "--dtype bfloat16",
    "other batch limits": "--dtype float32 --max-num-seqs 3 --max-num-batched-tokens 200",
    "other blocks": "--dtype float32 --block-size 64 --max-num-batched-tokens 512",
    "bfloat16 with other limits": "--dtype bfloat16 --max-num-seqs 5 --max-num-batched-tokens 333",
}
ON_GPU = {
    "plain": "",
    "Triton attention": "--attention-backend TRITON_ATTN",
    "other batch limits": "--max-num-seqs 8 --max-num-batched-tokens 256",
    "no prefix cache": "--no-enable-prefix-caching",
    "float16": "--dtype float16",
    "n-gram drafts": """--speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'""",
    "lossy: int8 KV": "--kv-cache-dtype int8_per_token_head --attention-backend TRITON_ATTN",
    "lossy: fp8 KV": "--kv-cache-dtype fp8",
}


class Seen(Record):
    quick: Answers
    answers: Answers
    seconds: float
    soak: str


def launches(theta):
    own = ON_GPU if list_gpus() else ON_CPU
    damaged = {"a window of 512": SHORT_WINDOW, "RoPE too fast": wrong_rope(0.2, theta)}
    damaged["RoPE too slow"] = wrong_rope(32, theta)
    return own | {f"damaged: {name}": f"{own['plain']} {flags}" for name, flags in damaged.items()}


def observe(options, name, flags):
    """One server's answers and soak, which are kept in a file so that a run can be taken up again."""
    if (path := options.out / f"{name}.json").exists():
        return Seen.model_validate_json(path.read_text())
    context, gpus = options.context, list_gpus()[:1]
    flags += f" --enforce-eager --max-model-len {context} --kv-cache-memory-bytes {options.cache_bytes}"
    with serving(options.vllm, options.model, flags + " --gpu-memory-utilization 0.05" * bool(gpus)) as endpoint:
        quick, began = take_exam(endpoint, Exam(context=context)), time.monotonic()
        exam = Exam(context=context, depth=min(context, USUAL_DEPTH), is_reference=True, seconds=options.seconds)
        answers, seconds, soaked = take_exam(endpoint, exam), time.monotonic() - began, "-"
        if options.soak and not name.startswith("damaged"):
            first = Round(context=context, capacity=endpoint.cache_tokens(), seconds=options.seconds)
            soak = run_soak(
                Plan(first=first, kinds=set(Kind) - {Kind.TOOLS, Kind.IMAGES}, least_seconds=options.soak),
                lambda order: send_round(endpoint, order).but(free_bytes=read_gpus(gpus).free_bytes),
                time.monotonic,
            )
            soaked = soak.model_dump_json(exclude_defaults=True)
    path.write_text((seen := Seen(quick=quick, answers=answers, seconds=seconds, soak=soaked)).model_dump_json())
    return seen


def refusal(reference, answers, lossy=False, quick=False):
    if garbled := why_garbled(answers):
        return garbled
    quality = measure_quality(reference, answers)
    return why_diverged(quality, DEFAULT_MAX_KL, lossy, quick) or why_forgetful(quality)


def report(seen):
    plain = seen["plain"].answers
    print(
        "| Server | KL, near | KL | p99 | Same top | Tokens | Recall | Seconds | Quick check | Verdict |",
        "|---" * 10 + "|",
        sep="\n",
    )
    for name, each in seen.items():
        quality, lossy = measure_quality(plain, each.answers), name.startswith("lossy")
        worst, recall = quality.worst, quality.recalls[-1]
        quick, verdict = refusal(plain, each.quick, lossy, quick=True), refusal(plain, each.answers, lossy)
        print(
            f"| {name} | {quality.divergences[0].kl:.4f} "
            f"| {worst.kl:.4f} | {worst.kl_p99:.3f} | {worst.same_top:.1%} | {worst.tokens} "
            f"| {recall.share:.2f} of {recall.facts} | {each.seconds:.0f} | {'refused' if quick else 'passed'} "
            f"| {verdict or 'passed'} |"
        )
    harmless = [each.answers for name, each in seen.items() if ":" not in name]
    refused = [refusal(*pair) for pair in itertools.permutations(harmless, 2)]
    mended = [refusal(each.answers, plain) for name, each in seen.items() if ":" in name]
    print(f"\nThe plain launch against itself: {measure_quality(plain, plain).noise:.4f}.")
    print(f"Harmless comparisons refused: {sum(map(bool, refused))} of {len(refused)}.", *filter(None, refused))
    print(
        f"Changes back to the plain launch refused: {sum(map(bool, mended))} of {len(mended)}.", *filter(None, mended)
    )
    print(*(f"Soak of {name}: {each.soak}" for name, each in seen.items() if each.soak != "-"), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL_MODEL)
    parser.add_argument("--out", type=Path, required=True, help="a folder for each server's answers")
    parser.add_argument("--vllm", default="vllm")
    parser.add_argument("--context", type=int, default=USUAL_DEPTH)
    parser.add_argument("--cache-bytes", type=int, default=1_000_000_000)
    parser.add_argument("--rope-theta", type=int, default=100_000, help="the model's own")
    parser.add_argument("--seconds", type=float, default=5, help="for a passage's questions, as in a study of 10m")
    parser.add_argument("--soak", type=float, default=1, help="the least seconds of each soak; 0 for none")
    parser.add_argument("--at-once", type=int, default=1, help="servers side by side")
    parser.add_argument("--without", action="append", default=[], help="leave out the launches with this in their name")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    chosen = {n: f for n, f in launches(options.rope_theta).items() if not any(part in n for part in options.without)}
    with ThreadPoolExecutor(options.at_once) as threads:
        running = {name: threads.submit(observe, options, name, flags) for name, flags in chosen.items()}
    print(*(f"{name} failed: {each.exception()}" for name, each in running.items() if each.exception()), sep="\n")
    report({name: each.result() for name, each in running.items() if not each.exception()})


if __name__ == "__main__":
    main()
