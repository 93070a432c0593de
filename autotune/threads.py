"""Blocking calls in threads that can be left behind, so that a hung server never holds up an exit."""

import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, wait
from typing import TypeVar

Result = TypeVar("Result")


def in_thread(call: Callable[[], Result]) -> Future[Result]:
    result: Future[Result] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result


def all_at_once(calls: Iterable[Callable[[], Result]]) -> list[Result]:
    """The results of the calls, which run side by side. The first error is raised without waiting for the others."""
    running = list(map(in_thread, calls))
    for ended in wait(running, return_when=FIRST_EXCEPTION).done:
        ended.result()
    return [each.result() for each in running]


class Threads:
    """How work on several GPUs runs side by side. A simulation has its own, which keeps to a simulated clock."""

    def start(self, call: Callable[[], Result]) -> Future[Result]:
        return in_thread(call)

    def next_ended(self, running: Collection[Future[Result]]) -> Future[Result]:
        return next(iter(wait(running, return_when=FIRST_COMPLETED).done))
