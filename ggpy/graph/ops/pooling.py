"""Pooling over any number of axes."""

import math
from collections.abc import Iterator
from typing import Any

from ggpy.graph import checks
from ggpy.graph.const import Literal
from ggpy.graph.dims import larger, smaller
from ggpy.graph.op import Kind, Limit, op
from ggpy.graph.ops.elementwise import equal, maximum, where
from ggpy.graph.ops.movement import as_floats, broadcast, dense
from ggpy.graph.ops.positional import padded
from ggpy.graph.ops.rows import max_or_nan
from ggpy.graph.ops.taps import (
    UNROLLED,
    Window,
    Windows,
    chained,
    count_taps,
    each_tap,
    for_every_axis,
    places_of,
    positions,
    sum_of_taps,
    window_view,
    windows_of,
)
from ggpy.graph.tensor import Operand, Tensor


def _largest_is_exact(node: Tensor) -> Iterator[Limit]:
    if node.params["mode"] == "max":
        yield from checks.preserved("pool", node.inputs[0], node.dtype)


def _flops(node: Tensor) -> float:
    return node.size * count_taps(node.params["windows"])


@op(Kind.GATHER, flops=_flops, limits=_largest_is_exact, places=places_of, rereads=True)
def pool(
    x: Operand,
    mode: str,
    size: Any,
    *,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    count_padding: bool = True,
) -> Tensor:
    """The "max", "avg" or "sum" of each window. A maximum skips the padding, but not NaN.

    `size` lists the window's sizes along the last axes; a number is for all axes of
    `x[batch, channels, ...]` past the channels. The stride is the size unless given, and the other
    arguments are as in `conv`. With `ceil_mode`, a last window may hang over the end.
    """
    is_listed = isinstance(size, list | tuple)
    x = checks.ranked("pool", "the input", x, len(size) if is_listed else 3)
    mode = checks.choice("pool", "mode", mode, {name: name for name in ("max", "avg", "sum")})
    sizes = size if is_listed else [size] * (x.ndim - 2)
    given = windows = windows_of(
        "pool", sizes, size if stride is None else stride, padding, dilation
    )
    if checks.flag("pool", "ceil_mode", ceil_mode):
        windows = tuple(map(_hanging_over, given))
    positions("pool", x, windows)
    count_padding = checks.flag("pool", "count_padding", count_padding)
    if mode != "avg":
        return pooled(x, mode, windows)
    ones = broadcast(Literal(1.0), x.shape[x.ndim - len(windows) :])
    uncounted = windows
    if count_padding:
        ones = padded(ones, tuple(window.margins for window in given), 1.0)
        uncounted = tuple(
            a._replace(padding=0, extra=a.extra - b.extra) for a, b in zip(windows, given)
        )
    is_even = not any(any(window.margins) for window in uncounted)
    counts = count_taps(windows) if is_even else pooled(ones, "sum", uncounted)
    return pooled(x, "sum", windows) / counts


def _hanging_over(window: Window) -> Window:
    """A last window may end past the padding, but it starts before the padding."""
    room = larger(window.reach - 1 - window.margins[1], 0)
    return window._replace(extra=window.extra + smaller(window.stride - 1, room))


def pooled(x: Tensor, mode: str, windows: Windows) -> Tensor:
    """The node, which has a window for every axis, and takes the "max" or the "sum"."""
    windows = for_every_axis(x, windows)
    shape = tuple(map(Window.positions, windows, x.shape))
    if not x.size:
        return broadcast(Literal(-math.inf if mode == "max" else 0.0), shape)
    return Tensor(pool, shape, "f32", x, mode=mode, windows=windows)


def without_nan(x: Tensor) -> Tensor:
    """For ggml's pools, whose maximum skips NaN."""
    return x if x.dtype == "i32" else where(equal(x, x), x, -math.inf)


@pool.decomposition
def _combined_taps(node: Tensor) -> Tensor:
    x, windows = as_floats(node.inputs[0]), node.params["windows"]
    if node.params["mode"] == "sum":
        return dense(sum_of_taps(window_view(x, windows), x.ndim), "f32")
    slid = window_view(x, windows, -math.inf)
    if count_taps(windows) > UNROLLED:
        return max_or_nan(slid.reshape(*node.shape, -1)).reshape(node.shape)
    return dense(chained(maximum, each_tap(slid, x.ndim)), "f32")
