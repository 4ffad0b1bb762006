"""Hazard tracking: a barrier is needed only between launches whose memory overlaps."""

import bisect
from collections.abc import Iterable, Sequence

Range = tuple[int, int]
"""Addresses, from the first to past the last."""


class _Ranges:
    """A union of ranges, as its sorted edges: an address lies inside after an odd number."""

    def __init__(self) -> None:
        self._edges: list[int] = []

    def meets(self, ranges: Iterable[Range]) -> bool:
        for start, stop in ranges:
            before = bisect.bisect_right(self._edges, start)
            if start < stop and (before % 2 or before != bisect.bisect_left(self._edges, stop)):
                return True
        return False

    def add(self, ranges: Iterable[Range]) -> None:
        for start, stop in ranges:
            low, high = bisect.bisect_left(self._edges, start), bisect.bisect(self._edges, stop)
            if start < stop:
                self._edges[low:high] = [start] * (1 - low % 2) + [stop] * (1 - high % 2)


class Hazards:
    """What has been read and written since the last barrier."""

    def __init__(self) -> None:
        self._read, self._written = _Ranges(), _Ranges()

    def must_wait(self, reads: Sequence[Range], writes: Sequence[Range]) -> bool:
        """Note the next launch, and say whether a barrier must come before it."""
        waits = self._written.meets([*reads, *writes]) or self._read.meets(writes)
        if waits:
            self._read, self._written = _Ranges(), _Ranges()
        self._read.add(reads)
        self._written.add(writes)
        return waits
