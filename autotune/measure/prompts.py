"""The requests of one measurement, made one at a time so that memory stays flat."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

from autotune.measure.workload import Workload

# Tokenizers keep their special tokens at either end of the vocabulary.
_FIRST_ORDINARY_TOKEN = 300
_SPECIAL_AT_THE_END = 0.03


def request_body(workload: Workload, paragraphs: list[list[int]], seed: int, number: int) -> dict[str, Any]:
    """Lengths depend on the number alone, so all trials do the same work. The seed keeps their text apart."""
    lengths = random.Random(number)
    prompt_tokens, output_tokens = (lengths.randint(*workload.prompt_tokens), lengths.randint(*workload.output_tokens))
    body: dict[str, Any] = {"max_tokens": output_tokens, "temperature": 0, "ignore_eos": not workload.natural}
    if workload.sampled:
        body |= {"temperature": 0.8, "top_p": 0.9}
    if workload.rows:
        lap, index = divmod(number, len(workload.rows))
        row = workload.rows[index]
        # Within one pass over the file, the user's own shared prefixes hit the cache as they would in use.
        return body | row.body | {"max_tokens": row.max_tokens or output_tokens, "cache_salt": f"{seed}-{lap}"}
    if workload.natural:
        tokens = itertools.chain.from_iterable(lengths.sample(paragraphs, len(paragraphs)))
        # Greedy decoding falls into loops, which a speculator would predict perfectly.
        sampling = {"temperature": 0.8, "seed": number, "cache_salt": f"{seed}-{number}"}
        return body | sampling | {"prompt": list(itertools.islice(tokens, prompt_tokens))}
    ids = range(
        min(_FIRST_ORDINARY_TOKEN, workload.vocabulary // 2), int(workload.vocabulary * (1 - _SPECIAL_AT_THE_END))
    )
    shared = int(workload.shared_prefix * workload.prompt_tokens.low)
    own = random.Random(f"{seed}-{number}").choices(ids, k=prompt_tokens - shared)
    return body | {"prompt": random.Random(seed).choices(ids, k=shared) + own}


def arrival_times(rate: float) -> Iterator[float]:
    """Seconds from the start, as a Poisson process that is the same for every trial."""
    gaps = random.Random(0)
    return itertools.accumulate((gaps.expovariate(rate) for _ in itertools.count()), initial=0.0)
