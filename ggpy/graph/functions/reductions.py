"""NumPy's reductions, scans and sort that ggml has no op for. They have NumPy's defaults."""

import builtins
import math

from ggpy.errors import ShapeError
from ggpy.graph import checks
from ggpy.graph.axes import across, along, reduced
from ggpy.graph.const import as_tensor, as_typed, is_boolean
from ggpy.graph.dims import larger, upper
from ggpy.graph.functions.indexing import take_along_axis
from ggpy.graph.functions.logic import logical_not, truth
from ggpy.graph.layout import as_axes, as_axis
from ggpy.graph.ops.elementwise import abs, equal, exp, less, log, sqr, sqrt, where
from ggpy.graph.ops.movement import as_floats, compute_dtype
from ggpy.graph.ops.positional import pad, padded
from ggpy.graph.ops.rows import argmax, as_summands, max_or_nan, max_rows, mean, sum_rows
from ggpy.graph.ops.sorting import argsort
from ggpy.graph.tensor import Axes, Operand, Tensor, for_methods
from ggpy.rounding import ceil_div


def _reversed_order(x: Tensor) -> Tensor:
    """It is its own inverse, and overflows nothing."""
    return -1 - x if x.dtype == "i32" else -x


def _filled(who: str, x: Operand, axis: Axes) -> Tensor:
    x = as_typed(who, x)
    if not builtins.all(x.shape[at] for at in as_axes(who, axis, x.shape)):
        raise ShapeError(f"{who}: {x.shape} has no values along that axis")
    return x


@for_methods
def max(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """NaN if any value is, unlike `max_rows`."""
    x = _filled("max", x, axis)
    if is_boolean(x):
        return any(x, axis, keepdims=keepdims)
    return reduced("max", max_or_nan, x, axis, keepdims)


@for_methods
def min(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """NaN if any value is."""
    x = _filled("min", x, axis)
    if is_boolean(x):
        return all(x, axis, keepdims=keepdims)
    return reduced(
        "min", lambda y: _reversed_order(max_or_nan(_reversed_order(y))), x, axis, keepdims
    )


def _first_largest(x: Tensor) -> Tensor:
    if x.dtype == "i32":
        return argmax(x)
    is_nan = 1.0 - equal(x, x)
    return argmax(where(max_rows(is_nan), is_nan, x))


def _place_of_largest(who: str, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    axis = None if axis is None else as_axis(who, axis, x.shape)
    return reduced(who, _first_largest, x, axis, keepdims)


@for_methods
def argmax_or_nan(x: Operand, axis: int | None, *, keepdims: bool = False) -> Tensor:
    """NumPy's `argmax`, in which the first NaN wins."""
    x = as_tensor("argmax", _filled("argmax", x, axis))
    return _place_of_largest("argmax", x, axis, keepdims)


@for_methods
def argmin(x: Operand, axis: int | None = -1, *, keepdims: bool = False) -> Tensor:
    """By default along the last axis, as `argmax` is. The first NaN wins, as in NumPy."""
    x = as_tensor("argmin", _filled("argmin", x, axis))
    return _place_of_largest("argmin", _reversed_order(x), axis, keepdims)


@for_methods
def any(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return reduced("any", sum_rows, as_tensor("any", truth("any", x)), axis, keepdims) > 0


@for_methods
def all(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return reduced("all", sum_rows, as_tensor("all", logical_not(x)), axis, keepdims) == 0


def _factors(who: str, x: Operand) -> Tensor:
    x = as_summands(who, x)
    return x.astype(compute_dtype(x))


def _steps(x: Tensor) -> int:
    """How often the longest row can be halved."""
    return (larger(upper(x.shape[-1]), 1) - 1).bit_length()


def _product(x: Tensor) -> Tensor:
    """Each step multiplies one half of a row by the other."""
    width = larger(x.shape[-1], 1)
    for step in range(_steps(x)):
        half = ceil_div(width, 2 << step)
        x = padded(x, ((0, 2 * half - x.shape[-1]),), 1)
        x = x[..., :half] * x[..., half:]
    return padded(x, ((0, 1 - x.shape[-1]),), 1)


@for_methods
def prod(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return reduced("prod", _product, _factors("prod", x), axis, keepdims)


def _running_products(x: Tensor) -> Tensor:
    for power in range(_steps(x)):
        x = x * pad(x, [(2**power, 0)], 1)[..., : x.shape[-1]]
    return x


@for_methods
def cumprod(x: Operand, axis: int | None = -1) -> Tensor:
    """As `cumsum`: by default along the last axis."""
    return along("cumprod", _running_products, _factors("cumprod", x), axis)


def _variance(who: str, x: Operand, axis: Axes, ddof: int, keepdims: bool) -> Tensor:
    ddof = checks.integer(who, "ddof", ddof, 0)

    def of_rows(rows: Tensor) -> Tensor:
        squares = sqr(rows - mean(rows))
        return sum_rows(squares) / larger(rows.shape[-1] - ddof, 0) if ddof else mean(squares)

    return reduced(who, of_rows, as_floats(as_tensor(who, _filled(who, x, axis))), axis, keepdims)


@for_methods
def var(x: Operand, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    return _variance("var", x, axis, ddof, keepdims)


@for_methods
def std(x: Operand, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    return sqrt(_variance("std", x, axis, ddof, keepdims))


def _shifted(x: Tensor) -> tuple[Tensor, Tensor]:
    """What is taken from each row so that `exp` cannot overflow; and the log of the sum of that."""
    top = max_rows(x)
    shift = where(less(abs(top), math.inf), top, 0.0)
    return shift, log(sum_rows(exp(x - shift)))


def logsumexp(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(exp(x).sum(axis))`, without overflow."""

    def of_rows(rows: Tensor) -> Tensor:
        shift, rest = _shifted(rows)
        return shift + rest

    x = as_floats(as_tensor("logsumexp", _filled("logsumexp", x, axis)))
    return reduced("logsumexp", of_rows, x, axis, keepdims)


def log_soft_max(x: Operand, axis: Axes = -1) -> Tensor:
    """`log(soft_max(x))`, which stays finite where that would underflow."""

    def of_rows(rows: Tensor) -> Tensor:
        shift, rest = _shifted(rows)
        return rows - shift - rest

    x = as_floats(as_tensor("log_soft_max", x))
    return across("log_soft_max", of_rows, x, axis) if x.size else x


def sort(x: Operand, axis: int | None = -1) -> Tensor:
    """In ascending order, with NaN last."""
    return along("sort", lambda y: take_along_axis(y, argsort(y)), as_typed("sort", x), axis)
