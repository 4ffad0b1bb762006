"""Open-ended patterns: a region that grows from a seed, and never closes a cycle."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from ggpy.fusion.dataflow import WINDOW, Dataflow, Unit
from ggpy.fusion.pattern import Match, Pattern
from ggpy.graph.op import Kind
from ggpy.graph.tensor import Tensor


class _Cone:
    """A region's ancestors or descendants, which are traced lazily, nearest first."""

    def __init__(self, later: bool) -> None:
        self._later = later
        self._sign = 1 if later else -1  # turns a position into a distance
        self._found: set[Unit] = set()
        self._untraced: list[tuple[int, Unit]] = []  # nearest first; no two share a position

    def widen(self, unit: Unit) -> None:
        for other in (unit.after if self._later else unit.before) - self._found:
            self._found.add(other)
            heapq.heappush(self._untraced, (self._sign * other.position, other))

    def meets(self, units: set[Unit]) -> bool:
        if units and self._untraced:
            farthest = max(self._sign * unit.position for unit in units)
            while self._untraced and self._untraced[0][0] < farthest:
                self.widen(heapq.heappop(self._untraced)[1])
        return not self._found.isdisjoint(units)


class Region:
    """Unclaimed nodes that could be merged into one span."""

    def __init__(self, flow: Dataflow, seed: Tensor, limit: int) -> None:
        self.flow = flow
        self.seed = seed
        self.nodes: dict[Tensor, None] = {}  # a set that keeps its order
        self._limit = limit
        position = flow.unit[seed].position
        self._range = (position - WINDOW, position + WINDOW)
        self._units: set[Unit] = set()
        self._earlier, self._later = _Cone(later=False), _Cone(later=True)
        self._take(flow.unit[seed])

    def __contains__(self, node: Tensor) -> bool:
        return node in self.nodes

    def _take(self, unit: Unit) -> None:
        self._units.add(unit)
        self.nodes.update(dict.fromkeys(unit.nodes))
        self._earlier.widen(unit)
        self._later.widen(unit)

    def add(self, node: Tensor) -> bool:
        """Take the node if it is free, near, and no other span would have to come between."""
        flow, unit = self.flow, self.flow.unit[node]
        low, high = self._range
        if node in self.nodes or node in flow.claimed or len(self.nodes) >= self._limit:
            return False
        if not low <= unit.position <= high or flow.places[node] != flow.places[self.seed]:
            return False
        if node in flow.apart and not flow.apart[node].isdisjoint(self.nodes):
            return False
        if self._later.meets(unit.before - self._units):
            return False
        if self._earlier.meets(unit.after - self._units):
            return False
        self._take(unit)
        return True

    def grow(
        self,
        start: Iterable[Tensor],
        neighbours: Callable[[Tensor], Iterable[Tensor]],
        fits: Callable[[Tensor], bool],
    ) -> None:
        """Take neighbours that fit, and theirs. One that is refused is tried again when another
        of its own neighbours joins."""
        queue = deque(start)
        while queue:
            for node in neighbours(queue.popleft()):
                if node not in self.nodes and fits(node) and self.add(node):
                    queue.append(node)

    def is_only_user(self, node: Tensor) -> bool:
        return not self.flow.escapes(node, self.nodes)

    def snapshot(self) -> Match:
        return Match(frozenset(self.nodes))


class OpenPattern(Pattern):
    """A pattern whose function grows a region, and yields each stage that is worth pricing."""

    open_ended = True

    def __init__(self, grow: Callable[[Region], Iterator[Match]], seeds: tuple[Kind, ...]) -> None:
        self.name = grow.__name__
        self.__doc__ = grow.__doc__
        self._grow = grow
        self._seeds = seeds

    def matches(self, flow: Dataflow, seed: Tensor, limit: int) -> Iterator[Match]:
        if seed.kind in self._seeds:
            yield from self._grow(Region(flow, seed, limit))


def open_pattern(*seeds: Kind) -> Callable[[Callable[[Region], Iterator[Match]]], OpenPattern]:
    """Declare an open-ended pattern that starts from nodes of these kinds."""
    return lambda grow: OpenPattern(grow, seeds)
