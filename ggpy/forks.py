"""Keeping a forked child from finding a lock held for ever, by a thread that it does not have."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        """As in Python 3.12. That of 3.11 has one lock for all instances."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))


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
