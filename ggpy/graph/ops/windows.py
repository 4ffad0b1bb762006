"""ggml's own ops over sliding windows: `im2col`, `pool_2d` and `ssm_conv`.

As in ggml, an argument that ends in 0 is for the last axis, and one in 1 for the axis before.
"""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from ggpy.errors import ShapeError
from ggpy.graph import checks, dtypes
from ggpy.graph.dims import surely_below
from ggpy.graph.op import Kind, Limit, op
from ggpy.graph.ops.elementwise import less, mul, where
from ggpy.graph.ops.movement import (
    as_floats,
    cast,
    concat,
    dense,
    get_rows,
    read_slots,
    write_slots,
)
from ggpy.graph.ops.positional import places
from ggpy.graph.ops.ragged import at_least, at_most, entries, locate
from ggpy.graph.ops.rows import max_rows, mean
from ggpy.graph.ops.taps import Windows, count_taps, places_of, positions, window_view, windows_of
from ggpy.graph.tensor import Operand, Tensor

LOWEST = float(np.finfo(np.float32).min)
"""What padding holds when the largest value is pooled."""


def _copied_input(node: Tensor) -> Iterator[Limit]:
    if node.params.get("mode") != "avg":
        yield from checks.preserved(node.op.name.lower(), node.inputs[0], node.dtype)


@op(Kind.GATHER, flops=0, limits=_copied_input, places=places_of)
def im2col(
    kernel: Operand,
    x: Operand,
    s0: int = 1,
    s1: int = 1,
    p0: int = 0,
    p1: int = 0,
    d0: int = 1,
    d1: int = 1,
    is_2d: bool = True,
    dtype: str = "f32",
) -> Tensor:
    """Each window of `x[batch, channels, height, width]` as a row, for a `mul_mat` to convolve.

    The kernel `[outputs, channels, height, width]` gives only its shape. The arguments are strides,
    paddings and dilations. Without `is_2d`, neither tensor has a height.
    """
    is_2d = checks.flag("im2col", "is_2d", is_2d)
    axes = "channels, height, width" if is_2d else "channels, width"
    kernel = checks.laid_out("im2col", "the kernel", kernel, f"outputs, {axes}")
    x = checks.laid_out("im2col", "the input", x, f"batch, {axes}")
    moves = ((s1, s0), (p1, p0), (d1, d0)) if is_2d else (s0, p0, d0)
    return _columns("im2col", kernel, x, windows_of("im2col", kernel.shape[2:], *moves), dtype)


def im2col_3d(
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
    dtype: str = "f32",
) -> Tensor:
    """`im2col` of `x[batch, channels, depth, height, width]`."""
    who, axes = "im2col_3d", "channels, depth, height, width"
    kernel = checks.laid_out(who, "the kernel", kernel, f"outputs, {axes}")
    x = checks.laid_out(who, "the input", x, f"batch, {axes}")
    windows = windows_of(who, kernel.shape[2:], (s2, s1, s0), (p2, p1, p0), (d2, d1, d0))
    return _columns(who, kernel, x, windows, dtype)


def _columns(who: str, kernel: Tensor, x: Tensor, windows: Windows, dtype: str) -> Tensor:
    if kernel.shape[1] != x.shape[1]:
        raise ShapeError(f"{who}: the kernel {kernel.shape} and input {x.shape} differ in channels")
    shape = (x.shape[0], *positions(who, x, windows), math.prod(kernel.shape[1:]))
    dtype = dtypes.check_dtype(who, dtype, dtypes.PLAIN)
    return Tensor(im2col, shape, dtype, x, kernel, windows=windows)


@im2col.decomposition
def _copied_windows(node: Tensor) -> Tensor:
    slid, axes = window_view(node.inputs[0], node.params["windows"]), len(node.params["windows"])
    order = (0, *range(2, 2 + axes), 1, *range(2 + axes, slid.ndim))
    return cast(slid.transpose(order), node.dtype).reshape(node.shape)


def _pooled_rows(node: Tensor) -> tuple[int, int]:
    return node.size, count_taps(node.params["windows"])


@op(Kind.ROW, rows=_pooled_rows, limits=_copied_input, places=places_of)
def pool_2d(
    x: Operand, mode: str | int, k0: int, k1: int, s0: int, s1: int, p0: int = 0, p1: int = 0
) -> Tensor:
    """The "max" (ggml's 0) or "avg" (1) of each window of `x[..., height, width]`.

    The arguments are sizes, strides and paddings. An average counts the padding as zeros.
    """
    x = checks.ranked("pool_2d", "the input", x, 2)
    mode = checks.choice("pool_2d", "mode", mode, checks.numbered(("max", "avg")))
    windows = windows_of("pool_2d", (k1, k0), (s1, s0), (p1, p0), 1)
    stops = positions("pool_2d", x, windows)
    return Tensor(pool_2d, (*x.shape[:-2], *stops), "f32", x, mode=mode, windows=windows)


@pool_2d.decomposition
def _reduced_windows(node: Tensor) -> Tensor:
    (x,) = node.inputs
    reduction, filler = (max_rows, LOWEST) if node.params["mode"] == "max" else (mean, 0.0)
    slid = window_view(x if x.dtype == "f32" else cast(x, "f32"), node.params["windows"], filler)
    return reduction(slid.reshape(*node.shape, -1)).reshape(node.shape)


def _conv_limits(node: Tensor) -> Iterator[Limit]:
    return checks.sequence_limits("ssm_conv", node, node.params["tokens"])


def _conv_flops(node: Tensor) -> float:
    return 2 * node.size * node.operands["c"].shape[1]


@op(Kind.GATHER, flops=_conv_flops, limits=_conv_limits)
def ssm_conv(
    sx: Operand,
    c: Operand,
    state: Operand | None = None,
    *,
    slots: Tensor | None = None,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Any:
    """A causal convolution of each channel: `out[s, t, i] = sum(sx[s, i, t : t + taps] * c[i])`.

    `sx` is `[sequences, channels, taps - 1 + tokens]`. Given a `state` of
    `[sequences or slots, channels, taps - 1]`, which holds the earlier inputs, `sx` has just the
    tokens, and the result is `(out, new_state)`. With `offsets`, which need a state, `sx` is
    `[1, channels, tokens]`, and sequence `s` has the tokens from `offsets[s]` to `offsets[s + 1]`.
    """
    sx = checks.laid_out("ssm_conv", "sx", sx, "sequences, channels, time")
    c = checks.laid_out("ssm_conv", "c", c, "channels, taps")
    batch, channels, time = sx.shape
    earlier = max(c.shape[1] - 1, 0)
    checks.shaped("ssm_conv", "c", c, (channels, earlier + 1))
    tokens = time - earlier if state is None else time
    sequences, given = checks.sequence_operands("ssm_conv", (batch, time), slots, lengths, offsets)
    operands = {"sx": sx} | given
    if state is None and offsets is not None:
        raise ShapeError(
            "ssm_conv: offsets need a state, which holds each sequence's earlier inputs"
        )
    if state is None and slots is not None:
        raise ShapeError("ssm_conv: slots name the rows of a state, and none was given")
    if surely_below(tokens, 0):
        raise ShapeError(f"ssm_conv: sx {sx.shape} is too short for the taps of c {c.shape}")
    if state is not None:
        operands["state"] = checks.pool("ssm_conv", state, (sequences, channels, earlier), slots)

    def node(declared: Any, shape: tuple[int, ...], **more: Tensor) -> Tensor:
        inputs = operands | more
        return Tensor(declared, shape, "f32", *inputs.values(), tokens=tokens, roles=tuple(inputs))

    out = node(ssm_conv, (batch, tokens, channels), c=c)
    if state is None:
        return out
    if not out.size or not earlier:
        return out, operands["state"]
    last = node(ssm_conv_state, (sequences, channels, earlier))
    return out, write_slots(operands["state"], last, operands.get("slots"))


@op(Kind.GATHER, flops=0, limits=_conv_limits)
def ssm_conv_state() -> None:
    """The last `taps - 1` real inputs of each sequence. Only `ssm_conv` builds it."""


def _over_time(node: Tensor) -> Tensor:
    """A convolution's earlier inputs and then its tokens, as `[sequences, time, channels]`."""
    operands = node.operands
    if "state" not in operands or not operands["state"].size:
        return operands["sx"].mT
    return concat(read_slots(operands["state"], operands.get("slots")).mT, operands["sx"].mT, 1)


def _ragged_inputs(node: Tensor, slots: Tensor | None, token: Tensor, place: Tensor) -> Tensor:
    """`[slots, count, channels]`: the inputs at these tokens, or the state's where a token's
    `place` in its sequence is negative."""
    x, state = node.operands["sx"][0].T, node.operands["state"]
    earlier = state.shape[-1]
    kept = get_rows(read_slots(state, slots).mT, at_most(place + earlier, earlier - 1))
    new = get_rows(x, at_least(token, 0))
    return where(less(place, 0)[..., None], as_floats(kept), as_floats(new))


def _under_each_tap(node: Tensor) -> list[Tensor]:
    """The input that each tap meets, in the output's shape."""
    operands, tokens, taps = node.operands, node.params["tokens"], node.operands["c"].shape[1]
    if "offsets" not in operands or taps == 1:
        inputs = as_floats(_over_time(node))
        return [inputs[:, at : at + tokens] for at in range(taps)]
    sequence, place = locate(operands["offsets"], tokens)
    slots = entries(operands["slots"], sequence) if "slots" in operands else sequence
    token, place = places(tokens)[:, None], place[:, None]
    earlier = (_ragged_inputs(node, slots, token - x, place - x) for x in range(taps - 1, 0, -1))
    return [*(x.reshape(node.shape) for x in earlier), as_floats(operands["sx"].mT)]


@ssm_conv.decomposition
def _sum_of_taps(node: Tensor) -> Tensor:
    tokens, products = node.params["tokens"], map(mul, _under_each_tap(node), node.operands["c"].T)
    out = functools.reduce(operator.add, products)
    if "lengths" not in node.operands:
        return out
    return where(less(places(tokens)[:, None], node.operands["lengths"][:, None, None]), out, 0.0)


@ssm_conv_state.decomposition
def _last_inputs(node: Tensor) -> Tensor:
    if (offsets := node.operands.get("offsets")) is not None:
        token = offsets[1:, None] + (places(node.shape[-1]) - node.shape[-1])
        last = _ragged_inputs(node, node.operands.get("slots"), token, token - offsets[:-1, None])
        return dense(last.mT)
    inputs, lengths = _over_time(node), node.operands.get("lengths")
    if lengths is None:
        return dense(inputs[:, node.params["tokens"] :].mT, "f32")
    return dense(get_rows(inputs, lengths[:, None] + places(node.shape[-1])).mT, "f32")
