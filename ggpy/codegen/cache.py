"""The disk cache of compiled kernels. When it is full, the least recently used are deleted."""

import contextlib
import glob
import hashlib
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

from ggpy.rounding import round_up
from ggpy.system.files import cache_folder, write_atomically

FORMAT = "kernels-1"
"""Each file holds its code's SHA-256 digest and then the code. Its mtime is its last use."""
MOST_BYTES = 512 << 20
_BLOCK_BYTES = 4096  # the least that a file takes from a disk
_SECONDS_TO_RENEW = 600  # so that a warm start writes nothing

_log = logging.getLogger("ggpy.compile")
_room: dict[Path, int] = {}  # what this process may write before it measures the folder again


def cached(backend: str, name: str, key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns. `key` must hold all that it depends on: source, compiler and device.

    A damaged file is built again, and a folder that cannot be written costs only time.
    """
    digest, folder = hashlib.sha256(key.encode()).hexdigest()[:32], cache_folder() / FORMAT
    path, stored = folder / backend / f"{name}-{digest}", b""
    with contextlib.suppress(OSError), path.open("rb") as file:
        stored = file.read()
        if time.time() - os.fstat(file.fileno()).st_mtime > _SECONDS_TO_RENEW:
            os.utime(path)
    if hashlib.sha256(stored[32:]).digest() == stored[:32]:
        return stored[32:]
    _log.info("compiling %s for %s", name, backend)
    code = build()
    try:
        _make_room(folder, round_up(32 + len(code), _BLOCK_BYTES))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(code).digest() + code, durable=False)
    except OSError as error:
        _log.debug("the kernel was not cached: %s", error)
    return code


def _make_room(folder: Path, nbytes: int) -> None:
    """Processes need no lock for this: a kernel that is deleted too soon is compiled again."""
    if _room.get(folder, 0) < nbytes:
        _room[folder] = max(MOST_BYTES // 16, nbytes)
        _trim(folder, MOST_BYTES - _room[folder])
    _room[folder] -= nbytes


def _trim(folder: Path, most: int) -> None:
    kernels = []
    for name in glob.iglob("*/*", root_dir=folder):  # not hidden ones, which are being written
        with contextlib.suppress(OSError):
            status = os.stat(path := os.path.join(folder, name))
            kernels.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(kernels, reverse=True):
        most -= round_up(size, _BLOCK_BYTES)
        if most < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
