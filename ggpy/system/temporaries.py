"""Temporary files that are cleaned up even if their writer is killed.

Each has an empty lock file beside it, which its writer holds, and which the system frees however
the writer ends. The next writer in that folder removes those that nobody holds.
"""

import contextlib
import os
import platform
import re
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

_NAME = re.compile(r"(\.ggpy-(?:[0-9a-f]{8}-)?[0-9a-f]{16})\.(?:tmp|lock)")
_DAY = 24 * 3600
_NAMES_FOR_A_WRITE = 256  # a larger folder is listed less often, so that a write's cost is flat

_writes_to_skip: dict[Path, int] = {}


@contextlib.contextmanager
def temporary_in(folder: Path) -> Iterator[Path]:
    """A new hidden name. Whatever has it when the block ends is removed."""
    if skips := _writes_to_skip.pop(folder, None) or 0:
        _writes_to_skip[folder] = skips - 1
    elif skips := remove_abandoned(folder) // _NAMES_FOR_A_WRITE:
        _writes_to_skip[folder] = skips
    while True:
        lock = folder / f"{_own_prefix()}{os.urandom(8).hex()}.lock"
        try:
            with lock.open("xb") as file:
                with contextlib.suppress(OSError):  # without locks, nobody can remove it either
                    _lock(file.fileno(), wait=True)
                if lock.exists():  # or it was taken for abandoned, just before it was locked
                    try:
                        yield lock.with_suffix(".tmp")
                    finally:
                        lock.with_suffix(".tmp").unlink(missing_ok=True)
                    return
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()


def remove_abandoned(folder: Path) -> int:
    """Returns how many names the folder had."""
    try:
        names = os.listdir(folder)
    except OSError:
        return 0
    for stem in {match[1] for match in map(_NAME.fullmatch, names) if match}:
        with contextlib.suppress(OSError):  # it is in use, gone, or somebody else's
            _remove(folder / f"{stem}.tmp", folder / f"{stem}.lock")
    return len(names)


def _remove(temporary: Path, lock: Path) -> None:
    if not lock.name.startswith(_own_prefix()):  # another machine's lock may not show here
        times = [each.stat().st_mtime for each in (temporary, lock) if each.exists()]
        if time.time() - max(times, default=0) < _DAY:
            return
    with contextlib.ExitStack() as held:
        if sys.platform != "win32" and lock.exists():
            _lock(held.enter_context(lock.open("r+b")).fileno(), wait=False)
        lock.unlink(missing_ok=True)  # Windows refuses this while the writer has it open
        temporary.unlink(missing_ok=True)


def _lock(descriptor: int, wait: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _own_prefix() -> str:
    return f".ggpy-{zlib.crc32(os.fsencode(platform.node())):08x}-"
