"""ggml's convolutions and pooling, with its order of arguments, as cases of the general ops.

The kernel comes first. `s`, `p` and `d` are the stride, padding and dilation; the suffix 0 is for
the last axis, 1 for the axis before, and 2 for the one before that.
"""

from ggpy.graph import checks
from ggpy.graph.const import as_tensor
from ggpy.graph.ops.convolution import conv, conv_dw, conv_transpose
from ggpy.graph.ops.pooling import pool, without_nan
from ggpy.graph.tensor import Operand, Tensor

_LINES = "batch, channels, length"
_IMAGES = "batch, channels, height, width"


def conv_1d(kernel: Operand, x: Operand, s0: int = 1, p0: int = 0, d0: int = 1) -> Tensor:
    """`conv` of `x[batch, channels, length]`."""
    x = checks.laid_out("conv_1d", "the input", x, _LINES)
    return conv(x, kernel, stride=s0, padding=p0, dilation=d0)


def conv_1d_dw(kernel: Operand, x: Operand, s0: int = 1, p0: int = 0, d0: int = 1) -> Tensor:
    """`conv_dw` of `x[batch, channels, length]`."""
    x = checks.laid_out("conv_1d_dw", "the input", x, _LINES)
    return conv_dw(x, kernel, stride=s0, padding=p0, dilation=d0)


def conv_2d(
    kernel: Operand,
    x: Operand,
    s0: int = 1,
    s1: int = 1,
    p0: int = 0,
    p1: int = 0,
    d0: int = 1,
    d1: int = 1,
) -> Tensor:
    """`conv` of `x[batch, channels, height, width]`."""
    x = checks.laid_out("conv_2d", "the input", x, _IMAGES)
    return conv(x, kernel, stride=(s1, s0), padding=(p1, p0), dilation=(d1, d0))


def conv_2d_dw(
    kernel: Operand,
    x: Operand,
    s0: int = 1,
    s1: int = 1,
    p0: int = 0,
    p1: int = 0,
    d0: int = 1,
    d1: int = 1,
) -> Tensor:
    """`conv_dw` of `x[batch, channels, height, width]`."""
    x = checks.laid_out("conv_2d_dw", "the input", x, _IMAGES)
    return conv_dw(x, kernel, stride=(s1, s0), padding=(p1, p0), dilation=(d1, d0))


def conv_3d(
    kernel: Operand,
    x: Operand,
    s0: int = 1,
    s1: int = 1,
    s2: int = 1,
    p0: int = 0,
    p1: int = 0,
    p2: int = 0,
    d0: int = 1,
    d1: int = 1,
    d2: int = 1,
) -> Tensor:
    """`conv` of `x[batch, channels, depth, height, width]`."""
    x = checks.laid_out("conv_3d", "the input", x, "batch, channels, depth, height, width")
    return conv(x, kernel, stride=(s2, s1, s0), padding=(p2, p1, p0), dilation=(d2, d1, d0))


def conv_transpose_1d(kernel: Operand, x: Operand, s0: int = 1, p0: int = 0, d0: int = 1) -> Tensor:
    """`conv_transpose` of `x[batch, channels, length]`."""
    x = checks.laid_out("conv_transpose_1d", "the input", x, _LINES)
    return conv_transpose(x, kernel, stride=s0, padding=p0, dilation=d0)


def conv_transpose_2d(kernel: Operand, x: Operand, stride: int = 1) -> Tensor:
    """`conv_transpose` of `x[batch, channels, height, width]`, with no padding."""
    x = checks.laid_out("conv_transpose_2d", "the input", x, _IMAGES)
    return conv_transpose(x, kernel, stride=stride)


def pool_1d(x: Operand, mode: str | int, k0: int, s0: int, p0: int = 0) -> Tensor:
    """The "max" (0) or "avg" (1) of each window along the last axis, without the padding."""
    mode = checks.choice("pool_1d", "mode", mode, checks.numbered(("max", "avg")))
    x = without_nan(as_tensor("pool_1d", x)) if mode == "max" else x
    return pool(x, mode, [k0], stride=s0, padding=p0, count_padding=False)
