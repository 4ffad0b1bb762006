"""Pooling, over windows and over whole images."""

import math
from typing import Any

import ggpy as gg
from ggpy import Tensor
from ggpy.graph.ops.taps import Window, window_view
from ggpy.graph.ops.windows import LOWEST
from ggpy.onnx.ops.gather import places_along
from ggpy.onnx.ops.windows import sliding
from ggpy.onnx.translator import Call, Ints, translates
from ggpy.onnx.types import Unsupported


@translates("MaxPool", "AveragePool", "LpPool")
def pool(
    call: Call,
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    p: float = 2,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    moves = sliding(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations)
    options: dict[str, Any] = moves | {"ceil_mode": ceil_mode and not auto_pad.startswith("SAME")}
    if call.node.schema.name == "AveragePool":
        if count_include_pad and options["ceil_mode"] and max(moves["dilation"]) > 1:
            raise Unsupported(
                "count_include_pad with ceil_mode and dilations is not supported, as ONNX's "
                "reference and its runtimes count such windows differently"
            )
        return gg.pool(x, "avg", kernel_shape, count_padding=bool(count_include_pad), **options)
    if call.node.schema.name == "LpPool":
        return gg.pool(abs(x) ** p, "sum", kernel_shape, **options) ** (1 / p)
    largest = gg.pool(x, "max", kernel_shape, **options)
    y = largest.astype("i32") if x.dtype == "i32" else largest
    return (y, _places(x, largest, kernel_shape, moves, storage_order)) if call.wants(1) else y


def _places(
    x: Tensor, largest: Tensor, sizes: Ints, moves: dict[str, Any], by_column: int
) -> Tensor:
    """Where in the flat input each window's first largest value lies."""
    axes = zip(sizes, *moves.values())
    windows = tuple(  # with room for a last window that hangs over
        Window(size, step, before, gap, after - before + step - 1)
        for size, step, (before, after), gap in axes
    )
    above_padding = gg.maximum(x.astype("f32"), LOWEST)
    taps = window_view(above_padding, windows, -math.inf)[tuple(map(slice, largest.shape))]
    tap = taps.reshape(*largest.shape, -1).argmax(-1)
    lengths = x.shape[2:]
    images = places_along(largest.shape, 0) * x.shape[1] + places_along(largest.shape, 1)
    flat = images * math.prod(lengths)
    for at, window in reversed(list(enumerate(windows))):
        tap, own = divmod(tap, window.size)
        start = places_along(largest.shape, at + 2) * window.stride - window.padding
        stride = math.prod(lengths[:at] if by_column else lengths[at + 1 :])
        flat = flat + (start + own * window.dilation) * stride
    return flat


def _spatial(x: Tensor) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


@translates("GlobalAveragePool")
def global_average(x: Tensor) -> Tensor:
    return x.mean(_spatial(x), keepdims=True)


@translates("GlobalMaxPool")
def global_max(x: Tensor) -> Tensor:
    return x.max(_spatial(x), keepdims=True)


@translates("GlobalLpPool")
def global_lp(x: Tensor, *, p: float = 2) -> Tensor:
    return (abs(x) ** p).sum(_spatial(x), keepdims=True) ** (1 / p)
