"""How long a load takes: continuous batching played step by step, with a cost for each step."""

import functools
from collections import deque
from typing import NamedTuple

import numpy as np


class Costs(NamedTuple):
    """Milliseconds."""

    weights: float
    """Reading the weights, once a step."""
    token: float
    """Computing one token."""
    cache: float
    """Reading a thousand cached tokens."""
    stream: float
    """Sampling and sending, for each running request."""
    request: float
    """Taking one request in."""
    piecewise: float
    """The least that a step which reads a prompt takes under a graph: its attention is still launched by hand."""
    launch: float
    """The least that a compiled step without a graph takes."""
    eager: float
    """The same without compilation."""
    marlin: float
    """Not a time: how many times dearer a token is under a weight-only kernel."""
    preemption: float
    """Not a time: the share lost when more requests are admitted than the cache holds."""


class Setup(NamedTuple):
    seqs: int
    tokens: int
    decode_graphs: int
    prefill_graphs: int
    compiled: bool
    capacity: float
    fp8_cache: bool = False
    marlin: bool = False


@functools.cache
def _steps(requests, prompt, output, batch, budget, depth):
    """For each step: tokens decoded, prompt tokens read, and cached tokens attended to."""
    steps, finishing, waiting = [], deque(), requests
    decoding = cached = unread = step = 0
    while waiting or unread or decoding:
        room, read, started = budget - decoding, 0, 0
        while room > 0 and (unread or (waiting and decoding + started < batch)):
            if not unread:
                unread, waiting = prompt, waiting - 1
            chunk = min(unread, room)
            unread, room, read = unread - chunk, room - chunk, read + chunk
            started += not unread
        steps.append((decoding, read, cached + decoding * depth + read * (prompt + 2 * depth) / 400))
        step, cached, decoding = step + 1, cached + decoding + started * prompt, decoding + started
        finishing.extend([step + output - 1] * started)
        while finishing and finishing[0] <= step:
            finishing.popleft()
            decoding, cached = decoding - 1, cached - prompt - output + 1
    return np.array(steps, dtype=float).T


def load_seconds(costs, setup, requests, prompt, output, concurrency, depth=0):
    """`depth` is the history before each prompt. It is read again where the cache cannot keep all conversations."""
    admitted, fitting = min(setup.seqs, concurrency, requests), setup.capacity / (depth + prompt + 0.7 * output)
    batch, lost = max(min(admitted, int(fitting)), 1), round(depth * max(1 - fitting / concurrency, 0) ** 0.5, -3)
    decoded, read, cached = _steps(requests, prompt + int(lost), output, batch, setup.tokens, max(depth - lost, 0))
    size = decoded + read
    compute = size * costs.token * (costs.marlin if setup.marlin else 1)
    device = np.hypot(costs.weights, compute) + cached / 1000 * costs.cache * (0.75 if setup.fp8_cache else 1)
    graphed = size <= np.where(read > 0, setup.prefill_graphs, setup.decode_graphs)
    host = np.where(graphed, costs.piecewise * (read > 0), costs.launch if setup.compiled else costs.eager)
    seconds = (((device**4 + host**4) ** 0.25 + decoded * costs.stream).sum() + requests * costs.request) / 1000
    return float(seconds * (1 + costs.preemption * (batch < admitted)))
