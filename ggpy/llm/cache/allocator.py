"""Hands out the ids of pages or slots, lowest first, and counts the references to each."""

import heapq
from collections.abc import Iterable


class SlotHandle:
    """A slot and its pages are freed when this is collected. That takes no lock."""

    def __init__(self, slot: int) -> None:
        self.slot = slot


class Allocator:
    def __init__(self) -> None:
        self.references: list[int] = []  # for each id that was ever taken
        self._free: list[int] = []  # a heap

    @property
    def used(self) -> int:
        return len(self.references) - len(self._free)

    def take(self) -> int:
        if not self._free:
            self.references.append(1)
            return len(self.references) - 1
        lowest = heapq.heappop(self._free)
        self.references[lowest] = 1
        return lowest

    def share(self, ids: Iterable[int]) -> None:
        for each in ids:
            self.references[each] += 1

    def release(self, ids: Iterable[int]) -> None:
        for each in ids:
            self.references[each] -= 1
            if not self.references[each]:
                heapq.heappush(self._free, each)
