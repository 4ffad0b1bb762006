"""Walking and rewriting graphs. Nothing here recurses, so depth is no limit."""

from collections.abc import Callable, Container, Iterable

from ggpy.graph.ops.movement import dense
from ggpy.graph.tensor import Tensor


def topological(roots: Iterable[Tensor], stop: Container[Tensor] = ()) -> list[Tensor]:
    """Every tensor that the roots depend on, inputs first, short of those in `stop`."""
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        tensor, finished = stack.pop()
        if finished:
            order.append(tensor)
        elif tensor not in seen and tensor not in stop:
            seen.add(tensor)
            stack.append((tensor, True))
            stack.extend((source, False) for source in reversed(tensor.inputs))
    return order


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
