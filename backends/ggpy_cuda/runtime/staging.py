"""Pinned staging buffers. A copy into pinned memory is several times faster than one into pageable
memory, and neither it nor a copy out of pinned memory makes the host wait for the stream."""

import collections
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggpy.rounding import power_above, round_up

LARGEST = 256 << 20
"""It holds the logits of 256 sequences with a large vocabulary."""
MAX_LENT = 4
"""Pinned memory is scarce, so a caller who keeps more results than this gets copies."""
LARGEST_INLINE = 64 << 10
"""The driver queues a small write from pageable memory. For a larger one it may wait."""
LARGEST_STAGED = 4 << 20
MAPPED_SIZES = range(384 << 10, LARGEST + 1)
"""A matmul writes such a result straight to pinned memory, so that it crosses while the rest is
computed. A smaller one gains less than a launch outside the graph costs."""
MAX_HELD = 32


class StagingBuffers:
    def __init__(self, cupy: Any) -> None:
        self._pool = cupy.cuda.PinnedMemoryPool()
        self._lent: list[weakref.ref[np.ndarray]] = []
        self._event = cupy.cuda.Event
        self._held: collections.deque[tuple[Any, np.ndarray]] = collections.deque()
        self._reused: np.ndarray | None = None

    def array(self, nbytes: int) -> np.ndarray:
        """Its memory returns to the pool with the last view of it."""
        if nbytes > LARGEST:
            return np.empty(nbytes, np.uint8)
        return np.frombuffer(self._pool.malloc(power_above(nbytes)), np.uint8, nbytes)

    def reused(self, sizes: Sequence[int]) -> list[np.ndarray] | None:
        """Arrays in memory that every caller gets, or None if they are too large for it."""
        starts = list(itertools.accumulate((round_up(x, 256) for x in sizes), initial=0))
        if starts[-1] > LARGEST_STAGED:
            return None
        if self._reused is None:
            self._reused = self.array(LARGEST_STAGED)
        return [self._reused[start : start + size] for start, size in zip(starts, sizes)]

    def hold(self, array: np.ndarray, stream: Any) -> Any:
        """Keep the array from the pool until its copy has run. Returns the event of that."""
        held, event = self._held, self._event(disable_timing=True)
        event.record(stream)
        held.append((event, array))
        if len(held) > MAX_HELD:
            held[0][0].synchronize()
        while len(held) > 1 and held[0][0].done:
            held.popleft()
        return event

    def handed_over(self, array: np.ndarray) -> np.ndarray:
        """Giving the buffer itself to the caller saves a second copy."""
        if array.flags.owndata:
            return array
        self._lent = [each for each in self._lent if each() is not None]
        if len(self._lent) >= MAX_LENT:
            return array.copy()
        self._lent.append(weakref.ref(array))
        return array
