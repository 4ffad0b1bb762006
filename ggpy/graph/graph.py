"""A whole graph (outputs, state updates and limits), and how the passes rewrite it."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace

from ggpy.graph import checks
from ggpy.graph.op import Limit
from ggpy.graph.ops.movement import dense
from ggpy.graph.ranges import is_within
from ggpy.graph.state import State
from ggpy.graph.tensor import Tensor
from ggpy.graph.walk import topological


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

    def with_roots(self, new: Callable[[Tensor], Tensor]) -> "Graph":
        return Graph(
            tuple(map(new, self.outputs)),
            {state: new(value) for state, value in self.updates.items()},
            tuple(limit._replace(values=new(limit.values)) for limit in self.limits),
        )


def with_limits(graph: Graph) -> Graph:
    """Collect the limits that the ops and updates put on values, before any op is decomposed."""
    asked = [limit for node in topological(graph.roots) for limit in node.op.limits(node)]
    for state, value in graph.updates.items():
        asked += checks.preserved(f"the update of {state!r}", value, state.dtype)
    limits: dict[Hashable, Limit] = {}
    for x in asked:
        if x.values.size and (
            x.distinct or x.rising or not is_within(x.values, x.start, x.stop - 1)
        ):
            key = (x.values.base, x.values.layout, x.start, x.stop, x.distinct, x.axes, x.rising)
            limits.setdefault(key, x)
    return replace(graph, limits=tuple(limits.values()))


def rewrite(roots: Iterable[Tensor], change: Callable[[Tensor], Tensor]) -> dict[Tensor, Tensor]:
    """What each tensor becomes when `change` sees every one, with its inputs already changed."""
    changed: dict[Tensor, Tensor] = {}
    for tensor in topological(roots):
        changed[tensor] = change(rebuilt(tensor, [changed[source] for source in tensor.inputs]))
    return changed


def rebuilt(tensor: Tensor, inputs: list[Tensor]) -> Tensor:
    """`tensor` over other inputs of the same shapes."""
    if tensor.base is tensor or inputs[0] is tensor.base:
        return tensor.with_inputs(tuple(inputs))
    return dense(inputs[0]).viewed(tensor.layout)
