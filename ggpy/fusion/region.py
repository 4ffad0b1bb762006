"""Open-ended patterns: a region that grows from a seed, and never closes a cycle."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from ggpy.fusion.dataflow import WINDOW, Dataflow, Unit, reach
from ggpy.fusion.pattern import Match, Pattern
from ggpy.graph.op import Kind
from ggpy.graph.tensor import Tensor


class Region:
    """Unclaimed nodes that could be merged into one step."""

    def __init__(self, flow: Dataflow, seed: Tensor, limit: int) -> None:
        self.flow = flow
        self.seed = seed
        self.nodes: dict[Tensor, None] = {}  # a set that keeps its order
        self._limit = limit
        position = flow.unit[seed].position
        self._range = (position - WINDOW, position + WINDOW)
        self._units: set[Unit] = set()
        self._earlier: set[Unit] = set()
        self._later: set[Unit] = set()
        self._take(flow.unit[seed])

    def __contains__(self, node: Tensor) -> bool:
        return node in self.nodes

    def _take(self, unit: Unit) -> None:
        self._units.add(unit)
        self.nodes.update(dict.fromkeys(unit.nodes))
        reach(self._earlier, unit.before, "before", *self._range)
        reach(self._later, unit.after, "after", *self._range)

    def add(self, node: Tensor) -> bool:
        """Take the node if it is free, near, and no other step would have to come between."""
        flow, unit = self.flow, self.flow.unit[node]
        low, high = self._range
        if node in self.nodes or node in flow.claimed or len(self.nodes) >= self._limit:
            return False
        if not low <= unit.position <= high or flow.places[node] != flow.places[self.seed]:
            return False
        if node in flow.apart and not flow.apart[node].isdisjoint(self.nodes):
            return False
        if (unit.before - self._units) & self._later or (unit.after - self._units) & self._earlier:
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

    def alone_needs(self, node: Tensor) -> bool:
        return not self.flow.escapes(node, self.nodes)

    def snapshot(self) -> Match:
        return Match(frozenset(self.nodes))


class OpenPattern(Pattern):
    """A pattern whose function grows a region, and yields each stage that is worth weighing."""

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
