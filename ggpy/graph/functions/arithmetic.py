"""NumPy's elementwise functions that are a few ops."""

from ggpy.graph import checks
from ggpy.graph.const import as_tensor, as_typed, is_boolean
from ggpy.graph.functions.logic import logical_and
from ggpy.graph.layout import broadcast_shape
from ggpy.graph.ops.elementwise import abs, equal, floor, less, maximum, sqrt, where
from ggpy.graph.tensor import Operand, Tensor, for_methods


def minimum(a: Operand, b: Operand) -> Tensor:
    """NaN if either is."""
    x, y = as_typed("minimum", a), as_typed("minimum", b)
    broadcast_shape("minimum", x.shape, y.shape)
    if is_boolean(x) and is_boolean(y):
        return logical_and(x, y)
    if x.dtype in ("i32", "bool") and y.dtype in ("i32", "bool"):
        return where(x < y, x, y)
    x, y = as_tensor("minimum", a), as_tensor("minimum", b)
    return where(less(x, y), x, where(equal(x, x), y, x))


@for_methods
def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`clamp`, with bounds that may be tensors, or None."""
    x = as_typed("clip", x) if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def rsqrt(x: Operand) -> Tensor:
    """`1 / sqrt(x)`."""
    return 1.0 / sqrt(as_tensor("rsqrt", x))


def rint(x: Operand) -> Tensor:
    """The nearest integer. As in NumPy, and unlike `round`, a half goes to the even one."""
    x = as_typed("rint", x)
    if x.dtype in ("i32", "bool"):
        return x
    below = floor(x)
    nearest = where(less(x - below, 0.5), below, below + 1.0)
    is_half = equal(abs(x) - floor(abs(x)), 0.5)
    return where(is_half, floor(x * 0.5 + 0.5) * 2.0, where(equal(x, below), x, nearest))


@for_methods
def rounded(x: Tensor, decimals: int) -> Tensor:
    """`rint`, to so many decimal places."""
    decimals = checks.integer("round", "decimals", decimals, -9, 38)
    if x.dtype in ("i32", "bool") and decimals < 0:
        unit = 10**-decimals
        units, rest = divmod(x, unit)
        return (units + (2 * rest + units % 2 > unit)) * unit
    if x.dtype in ("i32", "bool") or not decimals:
        return rint(x)
    unit = 10 ** max(decimals, -decimals) * 1.0
    return rint(x * unit) / unit if decimals > 0 else rint(x / unit) * unit
