"""A language model that copies from its prompt, and otherwise knows one page of prose by heart."""

import functools
import json
import math
import os
import zlib
from pathlib import Path

PROSE = Path(__file__).parents[3] / "autotune/measure/prose.txt"
WORDS = {}


def tokenize(text):
    tokens = [zlib.crc32(word.encode()) % 20_000 for word in text.split()]
    WORDS.update(zip(tokens, text.split(), strict=True))
    return tokens


def as_letters(tokens):
    return "".join(map(chr, tokens))


@functools.cache
def known_text():
    return as_letters(tokenize(PROSE.read_text()))


class FakeModel:
    """FAKE_KL gives each type of cache its divergence at depth. Short prompts get a quarter of it."""

    def __init__(self, args, fault, of_weights=0):
        self.kl = json.loads(os.environ.get("FAKE_KL", "{}")).get(args.get("kv-cache-dtype", "auto"), 0) + of_weights
        self.window = 600 if fault == "short_window" else None
        self.sure = 0.9 if fault == "better" else 0.5
        self.garbled_from = 1 if fault == "garbage_decode" else math.inf

    def continue_(self, prompt, count, garbled=False):
        """Each token with the log-probabilities in its place."""
        text = as_letters(prompt)
        for step in range(count):
            token = 19_999 if garbled or step >= self.garbled_from else self._next(text[-(self.window or 0) :])
            shift = math.sqrt(self.kl / 2 * (1 if len(text) > 1000 else 0.25))
            yield token, {token: math.log(self.sure - shift), token + 1: math.log(0.999 - self.sure + shift)}
            text += chr(token)

    @staticmethod
    def _next(text):
        for length in (4, 3, 2, 1):
            for source in (text[:-1], known_text()[:-1]):
                if (at := source.rfind(text[-length:])) >= 0:
                    return ord((source + text[-1])[at + len(text[-length:])])
        return 1

    def text(self, prompt, count, garbled=False):
        tokens = (token for token, _ in self.continue_(prompt[-64:], min(count, 12), garbled))
        return "!" * count if garbled else "".join(f" {WORDS.get(token, 'word')}" for token in tokens)
