"""Reductions, norms and softmax over the last axis. All decompose into sum_rows and max_rows."""

import enum
import math
from collections.abc import Iterator

from ggpy.errors import ShapeError
from ggpy.graph import checks, dtypes
from ggpy.graph.axes import across, as_rows, is_last, reduced
from ggpy.graph.const import as_tensor
from ggpy.graph.dims import upper
from ggpy.graph.layout import as_axes, as_axis
from ggpy.graph.op import AnyOp, Kind, Limit, op
from ggpy.graph.ops.elementwise import TRANSCENDENTAL, equal, exp, less, maximum, sqr, sqrt, where
from ggpy.graph.ops.masks import additive, with_alibi
from ggpy.graph.ops.movement import as_floats, broadcast, cast, compute_dtype, concat, zeros
from ggpy.graph.ops.positional import arange
from ggpy.graph.ranges import ANY_I32, integer_range
from ggpy.graph.tensor import Axes, Boolean, Operand, Tensor
from ggpy.rounding import ceil_div

MAX_EXACT = dtypes.WHOLE_UP_TO["f32"]


class Default(enum.Enum):
    ROWS = "the last axis, which stays"


def _filled_rows(who: str, x: Operand) -> Tensor:
    x = checks.ranked(who, "the input", x)
    if not x.shape[-1]:
        raise ShapeError(f"{who}: the rows of {x.shape} are empty")
    return x


def as_summands(who: str, x: Operand) -> Tensor:
    """Booleans are counted in integers."""
    return as_tensor(who, x, "i32" if isinstance(x, Boolean) else "f32")


def sums_fit(node: Tensor) -> Iterator[Limit]:
    """A sum of integers that has wrapped is a multiple of 2**32 away from the sum in f32."""
    if node.dtype == "i32" and integer_range(node) == ANY_I32:
        gap = node.op(cast(node.inputs[0], "f32")) - cast(node, "f32")
        wraps = cast(gap * 2.0**-31, "i32")
        fault = "a sum does not fit in i32; cast the input to f32"
        yield Limit(node.op.name.lower(), wraps, 1, fault=fault)


@op(Kind.ROW, limits=sums_fit)
def sum_rows(x: Operand, axis: Axes = -1, *, keepdims: bool = True) -> Tensor:
    """The sum over the last axis, which stays, with size 1."""
    x = as_summands("sum_rows", x)
    if not is_last(axis) or keepdims is not True:
        return reduced("sum_rows", sum_rows, x, axis, keepdims)
    x = checks.ranked("sum_rows", "the input", x)
    shape, dtype = (*x.shape[:-1], 1), compute_dtype(x)
    return Tensor(sum_rows, shape, dtype, x) if x.shape[-1] else zeros(shape, dtype)


@op(Kind.ROW)
def max_rows(x: Operand, axis: Axes = -1, *, keepdims: bool = True) -> Tensor:
    """The largest value that is not NaN in each row, or -inf."""
    if not is_last(axis) or keepdims is not True:
        return reduced("max_rows", max_rows, as_tensor("max_rows", x), axis, keepdims)
    x = _filled_rows("max_rows", x)
    return Tensor(max_rows, (*x.shape[:-1], 1), compute_dtype(x), x)


def max_or_nan(x: Tensor) -> Tensor:
    """`max_rows`, but NaN for a row that holds one."""
    if x.dtype == "i32":
        return max_rows(x)
    return max_rows(x) + sum_rows(where(equal(x, x), 0.0, x))


@op(Kind.ROW, rows=lambda node: (1, node.inputs[0].size), limits=sums_fit)
def sum(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The sum over some axes, by default all."""
    x = as_summands("sum", x)
    if len(as_axes("sum", axis, x.shape)) < x.ndim:
        return reduced("sum", sum_rows, x, axis, keepdims)
    total = Tensor(sum, (), compute_dtype(x), x) if x.size else zeros((), compute_dtype(x))
    return total.reshape((1,) * x.ndim) if checks.flag("sum", "keepdims", keepdims) else total


@sum.decomposition
def _sum_of_one_row(node: Tensor) -> Tensor:
    return sum_rows(node.inputs[0].reshape(-1)).reshape(())


@op(Kind.ROW)
def mean(
    x: Operand, axis: Axes | Default = Default.ROWS, *, keepdims: bool | None = None
) -> Tensor:
    """The mean over the last axis, which stays, with size 1. With an `axis`, it is NumPy's."""
    if axis is not Default.ROWS or keepdims is not None:
        axes = -1 if axis is Default.ROWS else axis
        return reduced("mean", mean, as_tensor("mean", x), axes, keepdims or False)
    x = _filled_rows("mean", x)
    return Tensor(mean, (*x.shape[:-1], 1), "f32", x)


@mean.decomposition
def _sum_over_width(node: Tensor) -> Tensor:
    (x,) = node.inputs
    return sum_rows(as_floats(x)) / x.shape[-1]


@op(Kind.ROW, flops=4, bound=lambda node: node.inputs[0].shape[-1])
def argmax(x: Operand, axis: int | None = -1, *, keepdims: bool = False) -> Tensor:
    """The i32 index of the first largest value of each row; the axis goes. NaN is skipped."""
    if not is_last(axis) or keepdims is not False:
        x = as_tensor("argmax", x)
        axis = None if axis is None else as_axis("argmax", axis, x.shape)
        return reduced("argmax", argmax, x, axis, keepdims)
    x = _filled_rows("argmax", x)
    if upper(x.shape[-1]) > MAX_EXACT:
        raise ShapeError(f"argmax: rows may hold up to {MAX_EXACT} values; got {x.shape}")
    return Tensor(argmax, x.shape[:-1], "i32", x)


@argmax.decomposition
def _first_place_of_the_largest(node: Tensor) -> Tensor:
    x = as_floats(node.inputs[0])
    width = upper(x.shape[-1])
    first = -max_rows(where(equal(x, max_rows(x)), arange(0, -x.shape[-1], -1), -width))
    return cast(where(less(first, width), first, 0.0), "i32").reshape(node.shape)


def _normalisation(declared: AnyOp, x: Operand, eps: float, axis: Axes) -> Tensor:
    who = declared.name.lower()
    x = checks.ranked(who, "the input", x)
    checked = checks.number(who, "eps", eps, least=0)
    checks.no_axis(who, "eps", eps, x, "eps as a float")
    if not is_last(axis):
        return across(who, lambda rows: declared(rows, checked), x, axis)
    return Tensor(declared, x.shape, "f32", x, eps=checked)


@op(Kind.ROW, flops=5)
def norm(x: Operand, eps: float, *, axis: Axes = -1) -> Tensor:
    """Each row less its mean, over `sqrt(variance + eps)`."""
    return _normalisation(norm, x, eps, axis)


@norm.decomposition
def _centred_rms_norm(node: Tensor) -> Tensor:
    (x,) = node.inputs
    return rms_norm(x - mean(x), node.params["eps"])


@op(Kind.ROW, flops=3)
def rms_norm(x: Operand, eps: float, *, axis: Axes = -1) -> Tensor:
    """Each row over `sqrt(mean(x * x) + eps)`."""
    return _normalisation(rms_norm, x, eps, axis)


@rms_norm.decomposition
def _scaled_by_mean_square(node: Tensor) -> Tensor:
    (x,) = node.inputs
    return x * (1.0 / sqrt(mean(sqr(x)) + node.params["eps"]))


@op(Kind.ROW, flops=3)
def l2_norm(x: Operand, eps: float, *, axis: Axes = -1) -> Tensor:
    """Each row over `max(its length, eps)`."""
    return _normalisation(l2_norm, x, eps, axis)


@l2_norm.decomposition
def _scaled_by_length(node: Tensor) -> Tensor:
    (x,) = node.inputs
    return x * (1.0 / maximum(sqrt(sum_rows(sqr(x))), node.params["eps"]))


def _group_rows(node: Tensor) -> tuple[int, int]:
    """The groups, where they are all of one size; otherwise the images, which divide evenly."""
    channels, per_group = node.shape[-3], node.params["per_group"]
    width = (channels if channels % per_group else per_group) * math.prod(node.shape[-2:])
    return node.size // width, width


@op(Kind.ROW, flops=5, rows=_group_rows)
def group_norm(x: Operand, n_groups: int, eps: float) -> Tensor:
    """`norm` over each group of the channels of `x[..., channels, height, width]`.

    A group has `ceil(channels / n_groups)` channels, and the last may have fewer.
    """
    x = checks.ranked("group_norm", "x [..., channels, height, width]", x, 3)
    n_groups = checks.integer("group_norm", "n_groups", n_groups, least=1)
    per_group = ceil_div(x.shape[-3], n_groups)
    eps = checks.number("group_norm", "eps", eps, least=0)
    return Tensor(group_norm, x.shape, "f32", x, n_groups=n_groups, per_group=per_group, eps=eps)


@group_norm.decomposition
def _norm_of_each_group(node: Tensor) -> Tensor:
    (x,) = node.inputs
    per_group = node.params["per_group"]
    spare = x.shape[-3] % per_group

    def normalised(part: Tensor, channels: int) -> Tensor:
        groups = part.reshape(*x.shape[:-3], -1, channels * math.prod(x.shape[-2:]))
        return norm(groups, node.params["eps"]).reshape(part.shape)

    if not spare:
        return normalised(x, per_group)
    whole, last = x[..., :-spare, :, :], x[..., -spare:, :, :]
    return concat(normalised(whole, per_group), normalised(last, spare), -3)


@op(Kind.ROW, flops=TRANSCENDENTAL + 4)
def soft_max(
    x: Operand,
    mask: Operand | None = None,
    scale: float = 1.0,
    max_bias: float = 0.0,
    sinks: Operand | None = None,
    *,
    axis: Axes = -1,
) -> Tensor:
    """The softmax of each row of `x * scale + mask`.

    For `x[..., heads, tokens, keys]`, a `max_bias` gives each head its ALiBi slope, which scales
    the mask, and `sinks[heads]` are scores that take a share and have no column. A boolean mask
    keeps the scores where it is true. A score that is masked by -inf or False may hold anything.
    """
    x = checks.ranked("soft_max", "the input", x)
    if not is_last(axis) and as_axes("soft_max", axis, x.shape) != [x.ndim - 1]:
        if max_bias or sinks is not None:
            raise ShapeError(f"soft_max: max_bias and sinks need the last axis; got axis={axis}")
        return _soft_max_across(x, mask, scale, axis)
    operands = {"x": x}
    if mask is not None:
        operands["mask"] = additive("soft_max", mask, x.shape)
    scale = checks.number("soft_max", "scale", scale)
    max_bias = checks.number("soft_max", "max_bias", max_bias, least=0)
    if max_bias or sinks is not None:
        checks.ranked("soft_max", "x [..., heads, tokens, keys]", x, 3)
    if sinks is not None:
        operands["sinks"] = checks.shaped("soft_max", "sinks", sinks, (x.shape[-3],))
    params = {"scale": scale, "max_bias": max_bias, "roles": tuple(operands)}
    return Tensor(soft_max, x.shape, "f32", *operands.values(), **params)


def _soft_max_across(x: Tensor, mask: Operand | None, scale: float, axis: Axes) -> Tensor:
    added = None if mask is None else broadcast(additive("soft_max", mask, x.shape), x.shape)
    if added is not None:
        added, _ = as_rows(added, as_axes("soft_max", axis, x.shape))
    return across("soft_max", lambda rows: soft_max(rows, added, scale), x, axis)


@soft_max.decomposition
def _shifted_exponentials(node: Tensor) -> Tensor:
    x, mask, sinks = node.inputs[0], node.operands.get("mask"), node.operands.get("sinks")
    scores, max_bias = x * node.params["scale"], node.params["max_bias"]
    if mask is not None:
        added = with_alibi(mask, x.shape[-3], max_bias) if max_bias else mask
        scores = where(equal(mask, -math.inf), -math.inf, scores + added)  # it may hide a NaN
    top = max_rows(scores)
    if sinks is not None:
        top = maximum(top, sinks[:, None, None])
    weights = exp(scores - top)
    total = sum_rows(weights)
    if sinks is not None:
        total = total + exp(sinks[:, None, None] - top)
    return weights * (1.0 / total)
