"""Compiled kernels on disk."""

import hashlib
import logging
from collections.abc import Callable

from ggpy.files import cache_folder, write_atomically

FORMAT = "kernels-1"
"""Each file is the SHA-256 digest of its code, and then the code."""

_log = logging.getLogger("ggpy.compile")


def cached(backend: str, name: str, key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns. `key` must hold all that it depends on: source, compiler and device.

    A damaged file is built again, and a folder that cannot be written costs only time.
    """
    digest = hashlib.sha256(key.encode()).hexdigest()[:32]
    path = cache_folder() / FORMAT / backend / f"{name}-{digest}"
    try:
        stored = path.read_bytes()
    except OSError:
        stored = b""
    if hashlib.sha256(stored[32:]).digest() == stored[:32]:
        return stored[32:]
    _log.info("compiling %s for %s", name, backend)
    code = build()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(code).digest() + code, durable=False)
    except OSError as error:
        _log.debug("the kernel was not cached: %s", error)
    return code
