"""An allocator of offsets within one large buffer."""

import bisect

from ggpy.rounding import round_up


class Arena:
    """Best fit over a sorted list of holes."""

    def __init__(self, alignment: int) -> None:
        self.alignment = alignment
        self.size = 0
        self.holes: list[tuple[int, int]] = []  # (start, stop)

    def take(self, nbytes: int) -> int:
        nbytes = round_up(nbytes, self.alignment)
        fitting = [hole for hole in self.holes if hole[1] - hole[0] >= nbytes]
        if not fitting:
            ends_free = self.holes and self.holes[-1][1] == self.size
            start = self.holes.pop()[0] if ends_free else self.size
            self.size = start + nbytes
            return start
        start, stop = hole = min(fitting, key=lambda hole: hole[1] - hole[0])
        at = self.holes.index(hole)
        self.holes[at : at + 1] = [(start + nbytes, stop)] if start + nbytes < stop else []
        return start

    def give_back(self, start: int, nbytes: int) -> None:
        stop = start + round_up(nbytes, self.alignment)
        at = bisect.bisect(self.holes, (start, stop))
        if at < len(self.holes) and self.holes[at][0] == stop:
            stop = self.holes.pop(at)[1]
        if at and self.holes[at - 1][1] == start:
            at -= 1
            start = self.holes.pop(at)[0]
        self.holes.insert(at, (start, stop))
