"""The requests of one measurement, made one at a time so that memory stays flat."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

from autotune.measure.rows import Row
from autotune.measure.workload import Workload

# Tokenizers keep their special tokens at either end of the vocabulary.
_FIRST_ORDINARY_TOKEN = 300
_SPECIAL_AT_THE_END = 0.03


def request_body(workload: Workload, texts: list[list[int]], seed: int, number: int) -> dict[str, Any]:
    """The body of a request. Its lengths depend on its number alone, and the seed keeps the trials' caches apart.

    `texts` are the natural texts as tokens, if the workload needs them.
    """
    lengths = random.Random(number)
    prompt_tokens, output_tokens = (lengths.randint(*workload.prompt_tokens), lengths.randint(*workload.output_tokens))
    shared = workload.shared_tokens
    row = Row(prompt_tokens=prompt_tokens, blocks=(0,) * bool(shared), block_tokens=shared)
    lap = 0
    if workload.rows:
        lap, index = divmod(number, len(workload.rows))
        row = workload.rows[index]
    # Within one pass over a file, the user's own shared prefixes hit the cache as they would in use.
    salt = f"{seed}-{lap}"
    body: dict[str, Any] = {"max_tokens": row.max_tokens or output_tokens}
    if not row.capped:
        body |= {"temperature": 0, "ignore_eos": not workload.natural}
    if row.body:
        return row.body | body | _own_sampling(row) | {"cache_salt": f"{salt}{row.body.get('cache_salt', '')}"}
    if workload.natural:
        # Greedy decoding falls into loops, which a speculator would predict perfectly. So would a seed's answers,
        # from the second load on, and one seeded request slows the sampler for a whole step.
        sampling = {"temperature": 0.8, "cache_salt": salt if row.blocks else f"{salt}-{number}"}
        return body | sampling | {"prompt": _natural_prompt(row, texts, salt, number)}
    sampling = {"temperature": 0.8, "top_p": 0.9} if workload.sampled else {}
    return body | sampling | {"prompt": _random_prompt(row, workload.vocabulary, salt, number)}


def _own_sampling(row: Row) -> dict[str, Any]:
    return {"temperature": row.body["temperature"]} if "temperature" in row.body else {}


def _parts(row: Row, number: int) -> Iterator[tuple[str, int]]:
    """The name and length of each part of a prompt. Parts of one name begin with the same tokens."""
    left = row.length
    for block in row.blocks:
        yield f"block {block}", (length := min(row.block_tokens, left))
        left -= length
    yield f"request {number}", left


def _random_prompt(row: Row, vocabulary: int, salt: str, number: int) -> list[int]:
    ids = range(min(_FIRST_ORDINARY_TOKEN, vocabulary // 2), int(vocabulary * (1 - _SPECIAL_AT_THE_END)))
    parts = (random.Random(f"{salt}-{name}").choices(ids, k=length) for name, length in _parts(row, number))
    return list(itertools.chain.from_iterable(parts))


def _natural_prompt(row: Row, texts: Sequence[list[int]], salt: str, number: int) -> list[int]:
    """Prose and code take turns. A shared part is prose, from the half of it that no request's own part starts in."""
    prompt: list[int] = []
    for name, length in _parts(row, number):
        own = name.startswith("request")
        text = texts[number % len(texts) if own else 0]
        start = random.Random(f"{salt}-{name}").randrange(len(text) // 2) + len(text) // 2 * bool(row.blocks and own)
        prompt += (text[(start + step) % len(text)] for step in range(length))
    return prompt
