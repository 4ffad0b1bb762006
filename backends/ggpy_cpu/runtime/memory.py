"""Allocates repacked weights in slabs, so that they lie on huge pages."""

import threading
import weakref
from collections.abc import Callable

import numpy as np

from ggpy.rounding import round_up
from ggpy.runtime.backend import Buffer
from ggpy_cpu.kernels.vector.code import CACHE_LINE

SLAB_BYTES = 32 << 20
SMALLEST_IN_A_SLAB = 128 << 10


class Slabs:
    """Lays weights side by side, since NumPy asks for huge pages only under large arrays.

    A matvec reads a quarter faster from those. A slab is freed with the last weight in it.
    """

    def __init__(self, allocate: Callable[[int], Buffer]) -> None:
        self._allocate = allocate
        self._lock = threading.Lock()
        self._memory: Callable[[], np.ndarray | None] = lambda: None
        self._start = self._stop = 0

    def take(self, nbytes: int) -> Buffer:
        if not SMALLEST_IN_A_SLAB <= nbytes <= SLAB_BYTES // 2:
            return self._allocate(nbytes)
        with self._lock:
            memory = self._memory()
            if memory is None or self._start + nbytes > self._stop:
                memory, self._start, _ = self._allocate(SLAB_BYTES)
                self._memory, self._stop = weakref.ref(memory), self._start + SLAB_BYTES
            start, self._start = self._start, self._start + round_up(nbytes, CACHE_LINE)
        return Buffer(memory, start, nbytes)
