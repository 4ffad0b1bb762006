"""Mapping a function over items in several processes, for work that needs no device."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import TypeVar

from ggpy.errors import Error

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def mapped(
    function: Callable[[Item], Answer], items: Sequence[Item], jobs: int
) -> Iterator[Answer]:
    """The answers, in the order of the items. One job runs in this process."""
    if min(jobs, len(items)) <= 1:
        yield from map(function, items)
        return
    others = set(multiprocessing.active_children())
    quiet = (signal.SIGINT, signal.SIG_IGN)  # the parent takes Ctrl-C, and stops them
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(jobs, len(items)), context, signal.signal, quiet) as pool:
        try:
            yield from (future.result() for future in [pool.submit(function, x) for x in items])
        except BrokenExecutor:
            raise Error("a worker process died; it may have run out of memory") from None
        except BaseException:
            for process in set(multiprocessing.active_children()) - others:
                process.kill()
            raise
