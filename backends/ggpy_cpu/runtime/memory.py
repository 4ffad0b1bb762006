"""Allocates repacked weights in slabs, so that they lie on huge pages."""

import ctypes
import mmap
import threading
import time
import weakref
from collections.abc import Callable

import numpy as np

from ggpy.rounding import round_up
from ggpy.runtime.backend import Buffer
from ggpy_cpu.kernels.vector.code import CACHE_LINE

SLAB_BYTES = 32 << 20
SMALLEST_IN_A_SLAB = 128 << 10
HUGE_PAGE = 2 << 20
SLOW_SECONDS = 1.2e-3
"""About what it takes to get a huge page's bytes as small pages."""
MOST_ON_SMALL_PAGES = 192 << 20
"""Small pages are quick only while the system has scraps of memory to make them from."""


class Slabs:
    """Lays weights side by side, since NumPy asks for huge pages only under large arrays.

    A matvec reads a quarter faster from those. A slab is freed with the last weight in it.
    """

    def __init__(self, allocate: Callable[[int], Buffer]) -> None:
        self._allocate = allocate
        self._lock = threading.Lock()
        self._memory: Callable[[], np.ndarray | None] = lambda: None
        self._start = self._stop = 0
        self._on_small_pages = 0

    def take(self, nbytes: int, in_a_hurry: bool = False) -> Buffer:
        if not SMALLEST_IN_A_SLAB <= nbytes <= SLAB_BYTES // 2:
            return self._new(nbytes, in_a_hurry)
        with self._lock:
            memory = self._memory()
            if memory is None or self._start + nbytes > self._stop:
                memory, self._start, _ = self._new(SLAB_BYTES, in_a_hurry)
                self._memory, self._stop = weakref.ref(memory), self._start + SLAB_BYTES
            start, self._start = self._start, self._start + round_up(nbytes, CACHE_LINE)
        return Buffer(memory, start, nbytes)

    def _new(self, nbytes: int, in_a_hurry: bool) -> Buffer:
        """A virtual machine may have given its free huge pages back to the host, and then takes
        several times as long for each as for small ones. In a hurry, we settle for those."""
        buffer = self._allocate(nbytes)
        has_room = self._on_small_pages + nbytes <= MOST_ON_SMALL_PAGES
        if in_a_hurry and has_room and hasattr(mmap, "MADV_NOHUGEPAGE"):
            memory = buffer.memory
            first = -memory.ctypes.data % HUGE_PAGE
            pages = memory[first : first + max(len(memory) - first, 0) // HUGE_PAGE * HUGE_PAGE]
            rest = pages if self._on_small_pages else _past_the_first_slow_page(pages)
            if len(rest):
                start, size = ctypes.c_void_p(rest.ctypes.data), ctypes.c_size_t(len(rest))
                ctypes.CDLL(None).madvise(start, size, mmap.MADV_NOHUGEPAGE)
                self._on_small_pages += len(rest)
        return buffer


def _past_the_first_slow_page(pages: np.ndarray) -> np.ndarray:
    for start in range(0, len(pages), HUGE_PAGE):
        before = time.thread_time()
        pages[start] = 0
        if time.thread_time() - before > SLOW_SECONDS:
            return pages[start + HUGE_PAGE :]
    return pages[:0]
