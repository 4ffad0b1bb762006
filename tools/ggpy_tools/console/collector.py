"""Postpones garbage collection while a command starts, and makes it rare in a server.

A start makes modules, vocabularies and graphs, which all stay. Searching them for garbage again
and again takes a tenth of its time.
"""

import gc

_SERVER_THRESHOLD = 20_000  # new objects; Python's own is 700 or 2,000
_is_postponed = False


def postpone() -> None:
    global _is_postponed
    _is_postponed = gc.isenabled()
    gc.disable()


def resume() -> None:
    """What has been made so far is never searched, at exit either."""
    global _is_postponed
    if _is_postponed:
        _is_postponed = False
        gc.freeze()
        gc.enable()


def relax() -> None:
    """A full collection stops every thread for tenths of a second, as it searches the plans."""
    gc.set_threshold(_SERVER_THRESHOLD)
