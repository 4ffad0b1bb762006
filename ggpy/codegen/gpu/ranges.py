"""Launches whose code differs between ranges of a run-time size, such as a GEMM's tiles."""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ggpy.graph.dims import Sizes, is_fixed, lower, upper


class Ranged:
    """Stands in a list of launches for those of the range that a call's size falls in."""

    def __init__(self, size: int, ends: list[int], build: Callable[[int], list[Any]]) -> None:
        self.size, self.ends, self._build = size, ends, build
        self._built: dict[int, list[Any]] = {}

    def launches(self, end: int) -> list[Any]:
        if end not in self._built:
            self._built[end] = self._build(end)
        return self._built[end]


def by_range(size: int, limits: Sequence[int], build: Callable[[int], list[Any]]) -> list[Any]:
    """The launches that `build(most)` gives, which must be right for any size up to `most`.

    A fixed size is its own `most`. Any other is cut into ranges that end at the `limits`.
    """
    if is_fixed(size):
        return build(size)
    ends = [*(x for x in limits if lower(size) <= x < upper(size)), upper(size)]
    return [Ranged(size, ends, build)] if len(ends) > 1 else build(ends[0])


def picked(launches: Iterable[Any], sizes: Sizes) -> Iterator[Any]:
    """The launches of one call."""
    for x in launches:
        if isinstance(x, Ranged):
            end = x.ends[bisect.bisect_left(x.ends, sizes(x.size))]
            yield from picked(x.launches(end), sizes)
        else:
            yield x


def every(launches: Iterable[Any]) -> Iterator[Any]:
    """The launches of all ranges."""
    for x in launches:
        if isinstance(x, Ranged):
            for end in x.ends:
                yield from every(x.launches(end))
        else:
            yield x
