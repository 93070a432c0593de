"""The sized workload that the competing studies of a sweep share."""

import threading
from collections.abc import Callable
from typing import Protocol

from autotune.measure.sizing import Sizing, for_tokenizer
from autotune.measure.workload import Workload


class Sized(Protocol):
    @property
    def workload(self) -> Workload | None: ...
    @property
    def shortened(self) -> Workload | None: ...
    @property
    def seconds(self) -> float | None: ...
    @property
    def text_tokens(self) -> int | None: ...


class SharedSizing:
    """A workload that the first server to ask sizes for all."""

    def __init__(self, earlier: Sized | None = None) -> None:
        self._lock, self._sized = threading.Lock(), list[tuple[Sizing, int]]()
        if earlier and earlier.workload and earlier.text_tokens:
            self._sized.append((Sizing(earlier.workload, earlier.seconds or 1, earlier.shortened), earlier.text_tokens))

    def get(self, size: Callable[[], Sizing], text_tokens: int) -> Sizing:
        """The sizing, for a server whose tokenizer makes `text_tokens` of a fixed text. All get as much text."""
        with self._lock:
            if not self._sized:
                self._sized.append((size(), text_tokens))
        first, theirs = self._sized[0]
        shortened = first.shortened and for_tokenizer(first.shortened, text_tokens / theirs)
        return Sizing(for_tokenizer(first.workload, text_tokens / theirs), first.seconds, shortened)
