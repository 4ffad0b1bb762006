"""Strided layouts: where each element of a view lies in the tensor under it."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ggpy.errors import ShapeError

Shape = tuple[int, ...]

MOST_AXES = 32  # as many as NumPy broadcasts
MOST_VALUES = 2**40


class Layout(NamedTuple):
    """Element `i` of a view is element `offset + sum(i * strides)` of its flat base."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def dense(shape: Shape) -> "Layout":
        strides, step = [], 1
        for size in reversed(shape):
            strides.append(step)
            step *= size
        return Layout(shape, tuple(reversed(strides)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def runs(self) -> list[tuple[int, int]]:
        """The (size, stride) of each axis, once axes that continue each other are merged."""
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides):
            if size == 1:
                continue
            if runs and runs[-1][1] == size * stride:
                size *= runs.pop()[0]
            runs.append((size, stride))
        return runs

    @property
    def contiguous(self) -> bool:
        return self.size <= 1 or self.runs == [(self.size, 1)]

    @property
    def bounds(self) -> tuple[int, int]:
        """The first element of the base that is reached, and one past the last."""
        if not self.size:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in self.runs]
        low = self.offset + sum(reach for reach in reaches if reach < 0)
        return low, self.offset + sum(reach for reach in reaches if reach > 0) + 1

    def reshaped(self, shape: Shape) -> "Layout | None":
        """The same elements in another shape, or None where strides cannot say that."""
        if not self.size:
            return Layout.dense(shape)
        runs, strides = self.runs, []
        left, stride = 1, 1
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return Layout(shape, tuple(reversed(strides)), self.offset)

    def broadcast(self, shape: Shape) -> "Layout":
        own = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides))
        return Layout(shape, (0,) * (len(shape) - len(self.shape)) + tuple(own), self.offset)

    def transposed(self, axes: Sequence[int]) -> "Layout":
        shape = tuple(self.shape[axis] for axis in axes)
        return Layout(shape, tuple(self.strides[axis] for axis in axes), self.offset)

    def indexed(self, index: Any) -> "Layout":
        """NumPy's basic indexing: integers, slices, None and an ellipsis."""
        shape, strides, offset = [], [], self.offset
        axes = iter(zip(self.shape, self.strides))
        for item in self.spelled_out(index):
            if item is None:
                shape.append(1)
                strides.append(0)
                continue
            size, stride = next(axes)
            try:
                picked = range(size)[item]
            except (IndexError, TypeError, ValueError):
                raise ShapeError(
                    f"index: {item!r} does not fit an axis of {size} (shape {self.shape}); "
                    "use integers in range and slices, or gg.get_rows"
                ) from None
            if isinstance(picked, range):
                shape.append(len(picked))
                strides.append(picked.step * stride)
                picked = picked.start if picked else 0
            offset += picked * stride
        return Layout(tuple(shape), tuple(strides), offset)

    def spelled_out(self, index: Any) -> list[Any]:
        """The index with an item for each axis, and no ellipsis."""
        items = list(index) if isinstance(index, tuple) else [index]
        dots = [at for at, item in enumerate(items) if item is Ellipsis]
        missing = len(self.shape) - sum(item is not None for item in items) + len(dots)
        if missing < 0 or len(dots) > 1 or any(isinstance(item, bool) for item in items):
            raise ShapeError(f"index: {index!r} does not fit the shape {self.shape}")
        at = dots[0] if dots else len(items)
        items[at : at + 1] = [slice(None)] * missing
        return items

    def of(self, base: np.ndarray) -> np.ndarray:
        """This view of a contiguous array."""
        if not self.size:
            return np.empty(self.shape, base.dtype)
        strides = tuple(stride * base.itemsize for stride in self.strides)
        memory = base.reshape(-1).view(np.uint8)
        return np.ndarray(self.shape, base.dtype, memory, self.offset * base.itemsize, strides)


def as_shape(who: str, shape: Any, smallest: int = 0) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise ShapeError(f"{who}: a shape is a tuple of integers; got {shape!r}") from None
    if any(size < smallest for size in sizes):
        raise ShapeError(f"{who}: sizes cannot be negative; got {sizes}")
    if len(sizes) > MOST_AXES or math.prod(filter(None, sizes)) > MOST_VALUES:
        raise too_large(who, sizes)
    return sizes


def too_large(who: str, shape: Shape) -> ShapeError:
    limits = f"{MOST_AXES} axes and {MOST_VALUES:,} values"
    return ShapeError(f"{who}: a tensor has at most {limits}; got the shape {shape}")


def as_axis(who: str, axis: Any, shape: Shape) -> int:
    is_integer = isinstance(axis, int | np.integer) and not isinstance(axis, bool)
    if not is_integer or not -len(shape) <= axis < len(shape):
        raise ShapeError(f"{who}: the shape {shape} has no axis {axis!r}")
    return int(axis) % len(shape)


def broadcast_shape(who: str, *shapes: Shape) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ShapeError(f"{who}: the shapes {listed} do not broadcast") from None
