"""Ops that find the largest or the smallest values."""

from collections.abc import Callable

import ggpy as gg
from ggpy import Tensor
from ggpy.graph.dims import lower
from ggpy.onnx.translator import translates


def _place_of(op: str, function: Callable[..., Tensor]) -> None:
    @translates(op)
    def translator(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        if not select_last_index:
            return function(x, axis, keepdims=keepdims)
        return x.shape[axis] - 1 - function(gg.flip(x, axis), axis, keepdims=keepdims)


_place_of("ArgMax", Tensor.argmax)
_place_of("ArgMin", Tensor.argmin)


@translates("TopK")
def top_k(
    x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    rows = x.swapaxes(axis, -1)
    if k > rows.shape[-1] or k < 0:
        raise ValueError(f"k is {k}")
    if largest and type(k) is int and k <= lower(rows.shape[-1]):
        ids = gg.top_k(rows, k)
    else:
        ids = gg.argsort(rows, "desc" if largest else "asc")[..., :k]
    return gg.take_along_axis(rows, ids).swapaxes(axis, -1), ids.swapaxes(axis, -1)
