"""Postpones garbage collection while a command starts.

A start makes modules, vocabularies and graphs, which all stay. Searching them for garbage again
and again takes a tenth of its time.
"""

import gc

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
