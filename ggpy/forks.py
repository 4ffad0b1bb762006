"""Keeping a forked child from finding a lock held for ever, by a thread that it does not have."""

import os
import weakref
from collections.abc import Callable
from typing import Any


def pause_for_forks(lock: Any) -> None:
    """A fork waits for this lock. It takes those that were named later first."""
    if hasattr(os, "register_at_fork"):
        reference = weakref.ref(lock)

        def on_lock(method: str) -> Callable[[], None]:
            return lambda: getattr(alive, method)() if (alive := reference()) else None

        release = on_lock("release")
        os.register_at_fork(
            before=on_lock("acquire"), after_in_parent=release, after_in_child=release
        )
