"""Pinned staging buffers for device-to-host copies. A copy into pinned memory is several times
faster than one into pageable memory, and giving the buffer to the caller saves a second copy."""

import weakref
from typing import Any

import numpy as np

from ggpy.rounding import power_above

LARGEST = 64 << 20
MAX_LENT = 4
"""Pinned memory is scarce, so a caller who keeps more results than this gets copies."""


class StagingBuffers:
    def __init__(self, cupy: Any) -> None:
        self._pool = cupy.cuda.PinnedMemoryPool()
        self._lent: list[weakref.ref[np.ndarray]] = []

    def array(self, nbytes: int) -> np.ndarray:
        """Its memory returns to the pool with the last view of it."""
        if nbytes > LARGEST:
            return np.empty(nbytes, np.uint8)
        return np.frombuffer(self._pool.malloc(power_above(nbytes)), np.uint8, nbytes)

    def handed_over(self, array: np.ndarray) -> np.ndarray:
        if array.flags.owndata:
            return array
        self._lent = [each for each in self._lent if each() is not None]
        if len(self._lent) >= MAX_LENT:
            return array.copy()
        self._lent.append(weakref.ref(array))
        return array
