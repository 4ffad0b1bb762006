"""Turns SIGTERM and SIGHUP into a clean exit.

By default they skip every `finally`, and would leave workers, partial files and unwritten rows.
"""

import contextlib
import math
import signal
import sys
import time
from collections.abc import Iterator

_ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_SECONDS_TO_END = 5


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP raise `SystemExit`, unless they are ignored, as under nohup."""
    last = -math.inf

    def end(number: int, frame: object) -> None:
        nonlocal last
        # A closing terminal and `timeout` send two, and the second must not cut the first short.
        if time.monotonic() - last > _SECONDS_TO_END:
            last = time.monotonic()
            sys.exit(128 + number)

    with restoring_handlers():
        for number in _ENDING:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, end)
        yield


@contextlib.contextmanager
def restoring_handlers() -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in _ENDING}
    try:
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)
