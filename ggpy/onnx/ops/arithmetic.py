"""Arithmetic on pairs of values, and rounding."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

import ggpy as gg
from ggpy import Tensor
from ggpy.graph.dtypes import I32
from ggpy.graph.layout import broadcast_shape
from ggpy.onnx import types
from ggpy.onnx.ops.integers import fitted, in_type
from ggpy.onnx.translator import Call, translates
from ggpy.onnx.values import Value


def _may_overflow(op: str, function: Callable[..., Tensor]) -> None:
    @translates(op)
    def translator(call: Call, *operands: Tensor) -> Tensor:
        return in_type(call.dtype, function, *operands)


def _of_all(op: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @translates(op)
    def translator(*operands: Tensor) -> Tensor:
        return functools.reduce(function, operands)


def plain(op: str, function: Callable[..., Tensor]) -> None:
    """Declare an op with no attributes, whose result needs no check."""

    @translates(op)
    def translator(*operands: Tensor) -> Tensor:
        return function(*operands)


_may_overflow("Sub", operator.sub)
_may_overflow("Mul", operator.mul)
_may_overflow("Neg", operator.neg)
_of_all("Sum", operator.add)
_of_all("Max", gg.maximum)
_of_all("Min", gg.minimum)
plain("Ceil", gg.ceil)
plain("Floor", gg.floor)
plain("Round", gg.rint)
plain("Sqrt", gg.sqrt)
plain("Reciprocal", lambda x: 1.0 / x)
plain("Mean", lambda *operands: functools.reduce(operator.add, operands) / len(operands))


@translates("Add")
def add(call: Call, a: Value, b: Value) -> Tensor:
    """Exports add a mask of zeros to attention's scores, where nothing is masked."""
    for x, other in ((a, b), (b, a)):
        is_zero = other.is_constant and not np.asarray(other.data).any()
        if is_zero and broadcast_shape("Add", x.shape, other.shape) == x.shape:
            return x.tensor
    return in_type(call.dtype, operator.add, a.tensor, b.tensor)


@translates("Abs")
def absolute(call: Call, x: Tensor) -> Tensor:
    return fitted(abs(x), call.dtype) if types.is_integer(call.dtype) else abs(x)


@translates("Sign")
def sign(x: Tensor) -> Tensor:
    return gg.sgn(x) if x.dtype == "i32" else gg.where(gg.isnan(x), x, gg.sgn(x))


def towards_zero(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """C's quotient and remainder of integers."""
    quotient, rest = divmod(a, b)
    rounded_down = (rest != 0) & ((a < 0) != (b < 0))
    return quotient + rounded_down, gg.where(rounded_down, rest - b, rest)


@translates("Div")
def div(call: Call, a: Tensor, b: Tensor) -> Tensor:
    if not types.is_integer(call.dtype):
        return a / b
    may_be_minus_one = call.inputs[1].number in (None, -1)
    overflows = (a == I32[0]) & (b == -1) if may_be_minus_one else None
    return fitted(towards_zero(a, b)[0], call.dtype, overflows)


@translates("Mod")
def mod(call: Call, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if types.is_integer(call.dtype):
        return towards_zero(a, b)[1] if fmod else a % b
    return gg.fmod(a, b) if fmod else a % b


@translates("Pow")
def power(call: Call, x: Tensor, exponent: Value) -> Tensor:
    number = exponent.number
    if not types.is_integer(call.dtype):
        x = gg.broadcast_to(x, (1,) * (exponent.ndim - x.ndim) + x.shape)
        return x ** (exponent.tensor if number is None else float(number))
    if not types.is_integer(exponent.dtype):
        raise types.Unsupported("an integer to the power of a float is not supported")
    return in_type(call.dtype, gg.pow, x, exponent.tensor)


@translates("Clip")
def clip(x: Tensor, min: Value | float | None = None, max: Value | float | None = None) -> Tensor:
    low, high = _bound(min, x, -1), _bound(max, x, 1)
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        return gg.clip(x, low, high)
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    return gg.clamp(x, low if low <= high else high, high)


def _bound(end: Value | float | None, x: Tensor, side: int) -> Tensor | float | None:
    """None for a bound that nothing can pass."""
    if not isinstance(end, Value):
        return end
    if end.number is None:
        return end.tensor.reshape(())
    return None if x.dtype == "i32" and end.number * side > I32.stop else end.number
