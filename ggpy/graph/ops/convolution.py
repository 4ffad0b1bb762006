"""Convolutions over any number of axes: dense, grouped, depthwise and transposed.

A dense one is a matmul whose rows are the input's windows, so its result lies with the channels
last. `schedule/channels_last.py` keeps it so until the next layer.
"""

import math
from typing import Any

from ggpy.errors import ShapeError
from ggpy.graph import checks, dtypes
from ggpy.graph.const import Const
from ggpy.graph.dims import is_fixed, larger, upper
from ggpy.graph.layout import Layout, Shape
from ggpy.graph.op import Kind, Op, op
from ggpy.graph.ops.matmul import mul_mat
from ggpy.graph.ops.movement import as_floats, broadcast, cont, dense, zeros
from ggpy.graph.ops.positional import pad, padded
from ggpy.graph.ops.taps import (
    Window,
    Windows,
    count_taps,
    for_every_axis,
    per_axis,
    places_of,
    positions,
    sum_of_taps,
    window_view,
    windows_of,
)
from ggpy.graph.tensor import Operand, Tensor
from ggpy.rounding import ceil_div

FEW_CHANNELS = 8
"""Fewer do not fill a vector, so nothing is gained by having them last."""


def channels_last(x: Tensor) -> Tensor:
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_first(x: Tensor) -> Tensor:
    return x.transpose(0, -1, *range(1, x.ndim - 1))


def laid_as(w: Tensor, shape: Shape) -> Tensor:
    """Weights in this shape and in their own order. A const is copied only once."""
    is_plain = w.dtype in dtypes.PLAIN and w.base.literal is None
    if isinstance(w.base, Const) and is_plain and not w.layout.contiguous:
        return w.base.rearranged(w.layout, shape)
    return w.reshape(shape)


def _operands(who: str, x: Operand, kernel: Operand, groups: Any) -> tuple[Tensor, Tensor, int]:
    x, kernel = checks.ranked(who, "the input", x, 3), checks.ranked(who, "the kernel", kernel, 3)
    if x.ndim != kernel.ndim:
        raise ShapeError(f"{who}: the input {x.shape} and kernel {kernel.shape} differ in rank")
    if not is_fixed(*kernel.shape):
        raise ShapeError(f"{who}: the kernel's shape must be fixed; it is {kernel.shape}")
    return x, kernel, checks.integer(who, "groups", groups, 1)


def _check_channels(who: str, x: Tensor, kernel: Tensor, groups: int, channels: int) -> None:
    if x.shape[1] != channels or kernel.shape[0] % groups:
        raise ShapeError(
            f"{who}: the kernel {kernel.shape} does not fit the channels of the input {x.shape} "
            f"with groups={groups}"
        )


def _biased(who: str, y: Tensor, bias: Operand | None) -> Tensor:
    if bias is None:
        return y
    return y + checks.shaped(who, "the bias", bias, y.shape[1:2])[:, *[None] * (y.ndim - 2)]


def _flops(node: Tensor) -> float:
    return 2 * node.size * math.prod(node.inputs[1].shape[1:])


@op(Kind.OTHER, flops=_flops, places=places_of)
def conv(
    x: Operand,
    kernel: Operand,
    bias: Operand | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """`x[batch, channels, ...]` convolved with `kernel[outputs, channels / groups, ...]`.

    `stride`, `padding` and `dilation` are a number, or one for each of the last axes. An axis's
    padding may be `(before, after)`.
    """
    x, kernel, groups = _operands("conv", x, kernel, groups)
    _check_channels("conv", x, kernel, groups, kernel.shape[1] * groups)
    windows = windows_of("conv", kernel.shape[2:], stride, padding, dilation)
    shape = (x.shape[0], kernel.shape[0], *positions("conv", x, windows))
    if not x.size or not kernel.size:
        return _biased("conv", zeros(shape), bias)
    if groups > 1 and kernel.shape[:2] == (groups, 1):
        return _biased("conv", _depthwise(x, kernel, windows), bias)
    node = Tensor(conv, shape, "f32", x, kernel, windows=windows, groups=groups)
    return _biased("conv", node, bias)


def conv_in_any_layout(node: Tensor) -> Tensor:
    x, kernel = node.inputs
    windows, groups = node.params["windows"], node.params["groups"]
    if kernel.shape[1] == 1 and groups > 1:  # several kernels for each channel
        copies = (*x.shape[:1], *x.shape[2:], groups, kernel.shape[0] // groups)
        x = broadcast(channels_last(x)[..., None], copies).reshape(*copies[:-2], -1)
        return _depthwise(channels_first(x), kernel, windows)
    taps_first = kernel.dtype in dtypes.PLAIN and (
        x.layout.strides[1] == 1 or kernel.shape[1] >= FEW_CHANNELS
    )
    w = channels_last(kernel) if taps_first else kernel
    w = laid_as(
        w, (*[groups] * (groups > 1), kernel.shape[0] // groups, kernel.size // len(kernel))
    )
    return _ungrouped(mul_mat(w, _as_rows(x, windows, groups, taps_first)), node.shape)


@conv.decomposition
def _product_with_windows(node: Tensor) -> Tensor:
    return dense(conv_in_any_layout(node))


def _by_group(x: Tensor, groups: int) -> Tensor:
    """`[groups, batch, ..., channels of a group]`, from channels that are last."""
    return x.reshape(*x.shape[:-1], groups, -1).transpose(-2, *range(x.ndim - 1), -1)


def _ungrouped(y: Tensor, shape: Shape) -> Tensor:
    """From `[groups, places, outputs of a group]`, or without the groups, to channels first."""
    y = y.transpose(1, 0, 2) if y.ndim == 3 else y
    return channels_first(y.reshape(shape[0], *shape[2:], shape[1]))


def _as_rows(x: Tensor, windows: Windows, groups: int, taps_first: bool) -> Tensor:
    """Each group's windows, as the input of a matmul."""
    leading, channels = [groups] * (groups > 1), x.shape[1] // groups
    if all(window == Window(stride=window.stride) for window in windows):
        picked = x[:, :, *(slice(None, None, window.stride) for window in windows)]
        return _by_group(channels_last(picked), groups).reshape(*leading, -1, channels)
    if not taps_first or channels % FEW_CHANNELS:  # a margin would cut through the vectors
        margins = tuple(window.margins for window in windows)
        windows = tuple(window._replace(padding=0, extra=0) for window in windows)
        last = taps_first and any(map(any, margins))
        x = (
            channels_first(pad(channels_last(x), (*margins, (0, 0))))
            if last
            else padded(x, margins)
        )
    x = channels_last(x)
    x = cont(x) if taps_first and x.layout.strides[-1] != 1 else x
    places = x.shape[0] * math.prod(map(Window.positions, windows, x.shape[1:]))
    shape = (*leading, places, count_taps(windows) * channels)
    params = {"windows": windows, "groups": groups, "taps_first": taps_first}
    return Tensor(WINDOW_ROWS, shape, "f32", x, **params)


WINDOW_ROWS = Op(lambda: None, Kind.GATHER, name="WINDOW_ROWS", flops=0, rereads=True)
"""A convolution's windows. Only its decomposition builds this, as the prologue of its matmul."""


@WINDOW_ROWS.decomposition
def _copied_windows(node: Tensor) -> Tensor:
    (x,), axes = node.inputs, len(node.params["windows"])
    slid = window_view(x, (*node.params["windows"], Window()))[..., 0]
    slid = slid.reshape(*slid.shape[: axes + 1], node.params["groups"], -1, *slid.shape[-axes:])
    channel, taps = axes + 2, range(axes + 3, slid.ndim)
    within = (*taps, channel) if node.params["taps_first"] else (channel, *taps)
    return dense(slid.transpose(axes + 1, *range(axes + 1), *within), "f32").reshape(node.shape)


@op(
    Kind.GATHER,
    flops=lambda node: 2 * node.size * len(node.inputs[1]),
    places=places_of,
    rereads=True,
)
def conv_dw(
    x: Operand, kernel: Operand, *, stride: Any = 1, padding: Any = 0, dilation: Any = 1
) -> Tensor:
    """`x[batch, channels, ...]` convolved channel by channel, with `kernel[channels, 1, ...]`."""
    x, kernel, _ = _operands("conv_dw", x, kernel, 1)
    checks.shaped("conv_dw", "the kernel", kernel, (x.shape[1], 1, *kernel.shape[2:]))
    windows = windows_of("conv_dw", kernel.shape[2:], stride, padding, dilation)
    shape = (*x.shape[:2], *positions("conv_dw", x, windows))
    return _depthwise(x, kernel, windows) if x.size else zeros(shape)


def _depthwise(x: Tensor, kernel: Tensor, windows: Windows) -> Tensor:
    """The node has a window for every axis, and each tap's weights broadcast to its result."""
    weights = kernel.reshape(len(kernel), -1).T[:, None, :, *[None] * len(windows)]
    windows = for_every_axis(x, windows)
    shape = tuple(map(Window.positions, windows, x.shape))
    return Tensor(conv_dw, shape, "f32", x, weights, windows=windows)


@conv_dw.decomposition
def _weighted_taps(node: Tensor) -> Tensor:
    x, weights = node.inputs
    return sum_of_taps(window_view(as_floats(x), node.params["windows"]), x.ndim, weights)


CONV_DW_NHWC = Op(lambda: None, Kind.OTHER, name="CONV_DW_NHWC", flops=conv_dw.flops)
"""`conv_dw` of images with the channels last, and dense f32 operands. The scheduler builds it for
a backend that has a kernel for it."""


@CONV_DW_NHWC.decomposition
def _in_any_layout(node: Tensor) -> Tensor:
    return Tensor(conv_dw, node.shape, "f32", *node.inputs, **node.params)


def _transposed_flops(node: Tensor) -> float:
    return 2 * node.inputs[0].size * math.prod(node.inputs[1].shape[1:])


@op(
    Kind.OTHER,
    flops=_transposed_flops,
    places=lambda node: (*node.inputs[0].shape[2:], *node.shape[2:]),
)
def conv_transpose(
    x: Operand,
    kernel: Operand,
    bias: Operand | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """The transpose of `conv`, with `kernel[channels, outputs / groups, ...]`.

    Each value of `x` adds a multiple of the kernel to the result. `padding` is cut from the
    result's ends, and `output_padding` lengthens it after them.
    """
    who = "conv_transpose"
    x, kernel, groups = _operands(who, x, kernel, groups)
    _check_channels(who, x, kernel, groups, kernel.shape[0])
    longer = per_axis(who, "output_padding", output_padding, x.ndim - 2)
    windows = tuple(
        window._replace(extra=window.extra - checks.integer(who, "output_padding", more, 0))
        for window, more in zip(
            windows_of(who, kernel.shape[2:], stride, padding, dilation), longer
        )
    )
    shape = (x.shape[0], kernel.shape[1] * groups, *_spread_lengths(who, x.shape[2:], windows))
    if not x.size or not kernel.size:
        return _biased(who, zeros(shape), bias)
    node = Tensor(conv_transpose, shape, "f32", x, kernel, windows=windows, groups=groups)
    return _biased(who, node, bias)


def _spread_lengths(who: str, lengths: Shape, windows: Windows) -> Shape:
    spread = tuple(map(Window.spread, windows, lengths))
    if min(map(upper, (*lengths, *spread))) < 1:
        raise ShapeError(f"{who}: an input of {lengths} is too small for {windows}")
    return spread


def conv_transpose_in_any_layout(node: Tensor) -> Tensor:
    """A matmul gives what each place adds to its window, and the windows are then overlapped."""
    x, kernel = node.inputs
    windows, groups = node.params["windows"], node.params["groups"]
    taps, (channels, outputs) = kernel.shape[2:], kernel.shape[:2]
    w = kernel.reshape(groups, channels // groups, outputs, -1)
    if channels == groups:
        w = laid_as(w[:, 0].transpose(2, 0, 1), (w.shape[-1], groups, outputs))
        added = as_floats(channels_last(x))[..., None, :, None] * w
    else:
        w = laid_as(w.transpose(0, 3, 2, 1), (groups, w.shape[-1] * outputs, w.shape[1]))
        rows = _by_group(channels_last(x), groups).reshape(groups, -1, w.shape[-1])
        products = mul_mat(w[0], rows[0]) if groups == 1 else mul_mat(w, rows)
        added = products.reshape(groups, rows.shape[1], -1, outputs).transpose(1, 2, 0, 3)
    added = added.reshape(x.shape[0], *x.shape[2:], *taps, node.shape[1])
    for axis, window in enumerate(windows, 1):
        added = _overlapped(added, axis, len(windows) + 1, window)
    return channels_first(dense(added))


@conv_transpose.decomposition
def _overlapped_products(node: Tensor) -> Tensor:
    return dense(conv_transpose_in_any_layout(node))


def _overlapped(x: Tensor, axis: int, taps: int, window: Window) -> Tensor:
    """Adds tap `t` of place `p` to place `p * stride + t * dilation`, and drops the axis `taps`."""
    between = (axis for axis in range(axis + 1, x.ndim) if axis != taps)
    x = x.transpose(*range(axis + 1), taps, *between)
    outer, length, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 2 :]
    whole, along = ((0, 0),) * len(inner), (slice(None),) * axis
    if window.dilation > 1:
        spaced = pad(x[*along, :, :, None], ((0, window.dilation - 1), *whole))
        x = spaced.reshape(*outer, length, -1, *inner)[*along, :, : window.reach]
    # A window is cut into segments of one stride, and segment `s` lands `s` places later.
    stride, segments = window.stride, ceil_div(window.reach, window.stride)
    x = padded(x, ((segments - 1,) * 2, (0, segments * stride - window.reach), *whole))
    *before, place, tap = x.layout.strides[: axis + 2]
    strides = (*before, place, tap, *x.layout.strides[axis + 2 :], place - stride * tap)
    shape = (*outer, length + segments - 1, stride, *inner, segments)
    landed = x.viewed(Layout(shape, strides, x.layout.offset + (segments - 1) * stride * tap))
    total = sum_of_taps(landed, 1).reshape(*outer, -1, *inner)
    stop = window.padding + window.spread(length)
    total = padded(total, ((0, larger(stop - total.shape[axis], 0)), *whole))
    layout = total.layout
    cut = (*outer, window.spread(length), *inner), layout.strides
    return total.viewed(Layout(*cut, layout.offset + window.padding * layout.strides[axis]))


@op(
    Kind.GATHER,
    flops=lambda node: node.inputs[0].size,
    places=lambda node: (node.inputs[0].shape[0], node.shape[1]),
)
def col2im_1d(x: Operand, s0: int, oc: int, p0: int = 0) -> Tensor:
    """Overlaps the rows of `x[length, oc * taps]`, `s0` apart, into `[oc, places]`.

    This is what follows the matmul in a transposed convolution. `p0` is cut from each end.
    """
    x = checks.laid_out("col2im_1d", "the input", x, "length, oc * taps")
    if x.shape[1] % checks.integer("col2im_1d", "oc", oc, 1):
        raise ShapeError(f"col2im_1d: the rows of {x.shape} do not divide among {oc} channels")
    windows = windows_of("col2im_1d", [x.shape[1] // oc], s0, p0, 1)
    shape = (int(oc), *_spread_lengths("col2im_1d", x.shape[:1], windows))
    return Tensor(col2im_1d, shape, "f32", x, windows=windows)


@col2im_1d.decomposition
def _overlapped_rows(node: Tensor) -> Tensor:
    (x,), (window,) = node.inputs, node.params["windows"]
    by_channel = as_floats(x).reshape(x.shape[0], -1, window.size).transpose(1, 0, 2)
    return dense(_overlapped(by_channel, 1, 2, window), "f32")
