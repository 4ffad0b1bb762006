"""A case's operands as data: a shape, a type, values, and how they lie in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import ggpy as gg
from ggpy.graph import dtypes
from ggpy.graph.layout import Shape
from ggpy_tools.conformance.values import NORMAL, Values, random_blocks


class View(NamedTuple):
    """`take` picks a view of shape `s` from a tensor or array of shape `base(s)`."""

    least_axes: int
    base: Callable[[Shape], Shape]
    take: Callable[[Any], Any]


def _swapped(items: Shape, first: int, second: int) -> Shape:
    result = list(items)
    result[first], result[second] = items[second], items[first]
    return tuple(result)


def _swapping(first: int, second: int) -> View:
    return View(
        -first,
        lambda shape: _swapped(shape, first, second),
        lambda x: x.transpose(_swapped(tuple(range(x.ndim)), first, second)),
    )


VIEWS = {
    "dense": View(0, lambda s: s, lambda x: x),
    "padded": View(1, lambda s: (*s[:-1], s[-1] + 16), lambda x: x[..., 8:-8]),
    "misaligned": View(1, lambda s: (*s[:-1], s[-1] + 3), lambda x: x[..., 1:-2]),
    "stepped": View(1, lambda s: (*s[:-1], 2 * s[-1]), lambda x: x[..., ::2]),
    "reversed": View(1, lambda s: s, lambda x: x[::-1]),
    "transposed": _swapping(-2, -1),
    "permuted": _swapping(-3, -2),
    "packed": View(  # as k lies in a packed QKV tensor
        2,
        lambda s: (*s[:-2], 3 * s[-2], s[-1]),
        lambda x: x[..., x.shape[-2] // 3 : 2 * x.shape[-2] // 3, :],
    ),
}


def views_of(shape: Shape) -> list[str]:
    """The names of the strided views that a tensor of this shape can be."""
    return [name for name, view in VIEWS.items() if 0 < view.least_axes <= len(shape)]


@dataclass(frozen=True)
class Data:
    """An operand. Its `role` is "input", "const", or "state", which the last result updates."""

    shape: Shape
    dtype: str = "f32"
    values: Values = NORMAL
    view: str = "dense"
    role: str = "input"

    def __str__(self) -> str:
        traits = [self.values.name, self.view, self.role]
        unusual = [trait for trait in traits if trait not in (NORMAL.name, "dense", "input")]
        return ":".join([f"{self.dtype}[{','.join(map(str, self.shape))}]", *unusual])

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """The whole tensor under the view. What the view leaves out is NaN, if it can be."""
        view = VIEWS[self.view]
        if self.dtype in dtypes.QUANTISED:
            return random_blocks(rng, self.dtype, view.base(self.shape))
        outside = -1 if self.dtype == "i32" else np.nan
        base = np.full(view.base(self.shape), outside, dtypes.numpy_type(self.dtype))
        with np.errstate(over="ignore"):
            view.take(base)[...] = self.values.draw(rng, self.shape)
        return base

    def leaf(self, name: str, rng: np.random.Generator | None) -> gg.Tensor:
        """The tensor under the view. Without `rng` it holds zeros, which cost nothing."""
        shape = VIEWS[self.view].base(self.shape)
        if self.role == "input":
            return gg.input(name, shape, self.dtype)
        if self.role == "state":
            zeros = np.broadcast_to(np.float32(0), shape)
            return gg.state(zeros if rng is None else self.draw(rng), self.dtype, name)
        stored = self.draw(rng) if rng else np.zeros(dtypes.nbytes(shape, self.dtype), np.uint8)
        return gg.const(stored, self.dtype, shape, name)


def weights(shape: Shape, dtype: str = "f32", values: Values = NORMAL, view: str = "dense") -> Data:
    return Data(shape, dtype, values, view, "const")


def indices(shape: Shape, values: Values, view: str = "dense") -> Data:
    return Data(shape, "i32", values, view)
