"""What a server's `/metrics` say about the requests that it has served."""

import math
from collections import defaultdict
from dataclasses import dataclass

from autotune.engine.endpoint import metric_samples

PROMPTS, OUTPUTS = "vllm:request_prompt_tokens", "vllm:request_generation_tokens"
_STARTED = "process_start_time_seconds"


@dataclass(frozen=True)
class Histogram:
    at_most: dict[float, float]
    """For each bucket's upper bound, the requests that had no more tokens."""
    tokens: float

    @property
    def count(self) -> int:
        return int(self.at_most.get(math.inf, 0))

    def since(self, earlier: "Histogram") -> "Histogram":
        added = {bound: count - earlier.at_most.get(bound, 0) for bound, count in self.at_most.items()}
        return Histogram(added, self.tokens - earlier.tokens)


@dataclass(frozen=True)
class Scrape:
    """The figures at one moment, summed over engines and models."""

    prompts: Histogram
    outputs: Histogram
    in_flight: float
    prefix_queries: float
    prefix_hits: float
    started: float

    def follows(self, earlier: "Scrape") -> bool:
        """Whether this scrape is of the same server run as `earlier`, with no restart between them."""
        return self.started == earlier.started and self.prompts.count >= earlier.prompts.count


def read_scrape(text: str) -> Scrape:
    """Parse the text of `/metrics`. Raises ValueError if it is not vLLM's."""
    totals: dict[str, float] = defaultdict(float)
    buckets: dict[str, dict[float, float]] = defaultdict(lambda: defaultdict(float))
    wanted = (PROMPTS, OUTPUTS, "vllm:num_requests_", "vllm:prefix_cache_", _STARTED)
    for sample in metric_samples(text, wanted):
        totals[sample.name] += sample.value
        if "le" in sample.labels:
            buckets[sample.name][float(sample.labels["le"])] += sample.value
    if f"{PROMPTS}_bucket" not in buckets:
        raise ValueError(f"it has no {PROMPTS}")
    prompts, outputs = (Histogram(buckets[f"{name}_bucket"], totals[f"{name}_sum"]) for name in (PROMPTS, OUTPUTS))
    return Scrape(
        prompts=prompts,
        outputs=outputs,
        in_flight=totals["vllm:num_requests_running"] + totals["vllm:num_requests_waiting"],
        prefix_queries=totals["vllm:prefix_cache_queries_total"],
        prefix_hits=totals["vllm:prefix_cache_hits_total"],
        started=totals[_STARTED],
    )
