"""Deferring Ctrl-C until a change is complete."""

import importlib
import threading
from typing import Any

# What `signal` wraps. The wrappers take 30 microseconds to swap a handler, at every token.
_signal = importlib.import_module("_signal")


class Uninterrupted:
    """Ctrl-C takes effect when the block ends, or at once if it is pressed again."""

    _handler: Any = None
    _pressed = False

    def __enter__(self) -> None:
        handler = _signal.getsignal(_signal.SIGINT)
        is_due = callable(handler) and not isinstance(handler, Uninterrupted)
        if is_due and threading.current_thread() is threading.main_thread():
            self._handler = handler
            _signal.signal(_signal.SIGINT, self)

    def __call__(self, number: int, frame: Any) -> None:
        self._pressed = not self._pressed
        if not self._pressed:
            _signal.signal(number, self._handler)  # now, as `__exit__` may be what is cut short
            self._handler(number, frame)

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._pressed:
                self._handler(_signal.SIGINT, None)
