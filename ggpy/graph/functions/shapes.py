"""NumPy's functions that join, split and rearrange. All but joins and repeats give views."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggpy.errors import ShapeError
from ggpy.graph import checks
from ggpy.graph.const import as_typed
from ggpy.graph.dims import larger, smaller
from ggpy.graph.layout import Layout, as_axes, as_axis, as_shape, broadcast_shape
from ggpy.graph.ops.movement import broadcast, concat
from ggpy.graph.tensor import Axes, Operand, Tensor, for_methods


def _listed(who: str, parts: Any) -> list[Tensor]:
    if not isinstance(parts, list | tuple) or not parts:
        raise ShapeError(f"{who}: expected a list of tensors; got {parts!r}")
    return [as_typed(who, x) for x in parts]


def concatenate(parts: Sequence[Operand], axis: int | None = 0) -> Tensor:
    """`concat` of a list, by default along the first axis. With None, the parts are flattened."""
    tensors = _listed("concatenate", parts)
    return concat([x.flatten() for x in tensors]) if axis is None else concat(tensors, axis=axis)


def stack(parts: Sequence[Operand], axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    tensors = _listed("stack", parts)
    if len(shapes := dict.fromkeys(x.shape for x in tensors)) > 1:
        raise ShapeError(f"stack: the shapes {' and '.join(map(str, shapes))} must be the same")
    axis = as_axis("stack", axis, (*tensors[0].shape, len(tensors)))
    return concat([expand_dims(x, axis) for x in tensors], axis=axis)


def split(x: Operand, sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """So many equal parts; or, for a list, the parts between those indices."""
    x = as_typed("split", x)
    axis = as_axis("split", axis, x.shape)
    if checks.is_integer(sections):
        count, size = checks.integer("split", "sections", sections, 1), x.shape[axis]
        if size % count:
            raise ShapeError(f"split: axis {axis} of {x.shape} has no {count} equal parts")
        sections = [size // count * at for at in range(1, count)]
    try:
        ends = itertools.pairwise([None, *sections, None])  # type: ignore[misc]
    except TypeError:
        raise ShapeError(
            f"split: expected a number of parts, or a list; got {sections!r}"
        ) from None
    return [x[(*[slice(None)] * axis, slice(*pair))] for pair in ends]


def expand_dims(x: Operand, axis: int | tuple[int, ...]) -> Tensor:
    """With new axes of size 1, at these places of the result."""
    x = as_typed("expand_dims", x)
    listed = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    shape = (*x.shape, *[1] * len(listed))
    new = as_axes("expand_dims", listed, shape)
    return x[tuple(None if at in new else slice(None) for at in range(len(shape)))]


@for_methods
def squeeze(x: Operand, axis: Axes = None) -> Tensor:
    """Without these axes of size 1, or without all such."""
    x = as_typed("squeeze", x)
    axes = as_axes("squeeze", axis, x.shape)
    if axis is not None and any(x.shape[at] != 1 for at in axes):
        raise ShapeError(f"squeeze: axis {axis} of {x.shape} must have size 1")
    return x.reshape([size for at, size in enumerate(x.shape) if size != 1 or at not in axes])


def moveaxis(x: Operand, source: Axes, destination: Axes) -> Tensor:
    x = as_typed("moveaxis", x)
    moved, places = (as_axes("moveaxis", axes, x.shape) for axes in (source, destination))
    if len(moved) != len(places):
        raise ShapeError(f"moveaxis: {source} and {destination} must name as many axes")
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved)):
        order.insert(place, axis)
    return x.transpose(order)


def flip(x: Operand, axis: Axes = None) -> Tensor:
    """Reversed along these axes, or along all."""
    x = as_typed("flip", x)
    axes = as_axes("flip", axis, x.shape)
    return x[tuple(slice(None, None, -1 if at in axes else 1) for at in range(x.ndim))]


def broadcast_to(x: Operand, shape: Any) -> Tensor:
    x, sizes = as_typed("broadcast_to", x), as_shape("broadcast_to", shape)
    if broadcast_shape("broadcast_to", x.shape, sizes) != sizes:
        raise ShapeError(f"broadcast_to: {x.shape} is larger than {sizes}")
    return broadcast(x, sizes)


@for_methods
def repeated(x: Tensor, repeats: Any, axis: int | None) -> Tensor:
    """Each value so many times in a row: one count for all, or a list with a count for each."""
    x, axis = (x.flatten(), 0) if axis is None else (x, as_axis("repeat", axis, x.shape))
    if isinstance(repeats, list | tuple | np.ndarray):
        counts = [checks.integer("repeat", "a count", n, 0) for n in np.ravel(repeats).tolist()]
        if len(counts) == x.shape[axis]:
            return x.take(np.arange(len(counts)).repeat(counts), axis)
        if len(counts) != 1:
            raise ShapeError(f"repeat: {len(counts)} counts do not fit axis {axis} of {x.shape}")
        (repeats,) = counts
    count = checks.integer("repeat", "repeats", repeats, 0)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = broadcast(expand_dims(x, axis + 1), (*before, length, count, *after))
    return copies.reshape(*before, length * count, *after)


@for_methods
def diagonal(x: Tensor, offset: int, axis1: int, axis2: int) -> Tensor:
    rows, columns = as_axes("diagonal", (axis1, axis2), x.shape)
    offset = checks.integer("diagonal", "offset", offset, -(2**40))
    x = moveaxis(x, (rows, columns), (-2, -1))[..., larger(-offset, 0) :, larger(offset, 0) :]
    shape, strides, start = x.layout
    length, step = smaller(*shape[-2:]), strides[-2] + strides[-1]
    return x.viewed(Layout((*shape[:-2], length), (*strides[:-2], step), start))
