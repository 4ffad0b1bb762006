"""What the passes hand to each other."""

from collections.abc import Callable
from dataclasses import dataclass

from ggpy.graph.leaves import State
from ggpy.graph.op import Limit
from ggpy.graph.tensor import Tensor
from ggpy.graph.walk import rewrite


@dataclass(frozen=True)
class Graph:
    """All that a call must compute."""

    outputs: tuple[Tensor, ...]
    updates: dict[State, Tensor]
    limits: tuple[Limit, ...] = ()

    @property
    def roots(self) -> list[Tensor]:
        return [*self.outputs, *self.updates.values(), *(limit.values for limit in self.limits)]

    @property
    def guards(self) -> list[Tensor]:
        """The computed values that must pass their checks before any state may change."""
        checked = (limit.values.base for limit in self.limits)
        return [x for x in checked if x.inputs] if self.updates else []

    def rewritten(self, change: Callable[[Tensor], Tensor]) -> "Graph":
        return self.with_roots(rewrite(self.roots, change).__getitem__)

    def with_roots(self, new: Callable[[Tensor], Tensor]) -> "Graph":
        return Graph(
            tuple(map(new, self.outputs)),
            {state: new(value) for state, value in self.updates.items()},
            tuple(limit._replace(values=new(limit.values)) for limit in self.limits),
        )
