"""Fork safety: a child process must not inherit a lock that another thread holds."""

# A fork takes the locks of modules that were imported later first. A thread that it waits for may
# need those of this one, and of `logging`, which it imports.
import concurrent.futures.thread  # noqa: F401
import functools
import os
import threading
import weakref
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


_FIRST_TIMEOUT = 0.05  # seconds

_locks: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_forking = threading.local()


def pause_for_forks(lock: Any) -> None:
    """A fork waits until no other thread holds this lock, so that the child finds it free."""
    _locks[id(lock)] = lock


def _take_all() -> None:
    """Take every lock. After a timeout, which may be a deadlock, retry with that lock first."""
    held = _forking.held = []
    first: list[Any] = []
    timeout = _FIRST_TIMEOUT
    while True:
        newest_first = (reference() for reference in reversed(_locks.valuerefs()))
        wanted = [x for x in dict.fromkeys([*first, *newest_first]) if x and x not in held]
        if not wanted:  # nor was one made while we waited
            return
        for lock in wanted:
            if not lock.acquire(timeout=timeout if held else -1):
                _release_all()
                first, timeout = [lock, *first], 2 * timeout
                break
            held.append(lock)


def _release_all() -> None:
    while _forking.held:
        _forking.held.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
