"""The disk cache of compiled kernels."""

import hashlib
import logging
from collections.abc import Callable

from ggpy.system.cache import FileCache

KERNELS = FileCache("kernels-1", 512 << 20)

_log = logging.getLogger("ggpy.compile")


def cached(backend: str, name: str, key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns. `key` must hold all that it depends on: source, compiler and device."""
    file = f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
    if (code := KERNELS.read(backend, file)) is None:
        _log.info("compiling %s for %s", name, backend)
        code = build()
        KERNELS.write(backend, file, code)
    return code
