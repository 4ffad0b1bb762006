"""Walking and rewriting graphs. Nothing here recurses, so depth is no limit."""

from collections.abc import Callable, Container, Iterable

from ggpy.graph.ops.movement import dense
from ggpy.graph.tensor import Tensor


def topological(roots: Iterable[Tensor], stop: Container[Tensor] = ()) -> list[Tensor]:
    """Every tensor that the roots depend on, inputs first, short of those in `stop`."""
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    path: list[Tensor] = []
    unvisited = [iter(roots)]  # the roots, and then the inputs of each tensor on the path
    while unvisited:
        for tensor in unvisited[-1]:
            if tensor not in seen and tensor not in stop:
                seen.add(tensor)
                path.append(tensor)
                unvisited.append(iter(tensor.inputs))
                break
        else:
            unvisited.pop()
            if path:
                order.append(path.pop())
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
