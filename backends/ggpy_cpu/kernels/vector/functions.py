"""exp, log, tanh, sin, cos and fmod of f32 vectors, within a few ulp over the whole range."""

import math
from collections.abc import Sequence

from ggpy_cpu.kernels.vector.code import Variable
from ggpy_cpu.kernels.vector.values import Value

_ROUNDER = 1.5 * 2**23
"""Adding this leaves the nearest integer in the low bits of an f32."""
_LN2_HIGH = 355 / 512  # so short that its product with any exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_QUARTER_HIGH = round(math.pi / 2 * 2**30) / 2**30
_QUARTER_LOW = math.pi / 2 - _QUARTER_HIGH + math.cos(math.pi / 2)  # cos gives what math.pi lacks
_LARGE_ANGLE = 2.0**22
_LARGE_QUOTIENT = 2.0**28
"""Below this, a quotient's whole part and its product with the divisor are exact in f64."""


def nearest_integer(x: Value) -> Value:
    """For sizes below 2 ** 22. Anything else gives some integer, and never a trap."""
    return (x + _ROUNDER).view("i32") - x.like(_ROUNDER).view("i32")


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).view("float")


def _split_exponential(x: Value) -> tuple[Value, Value]:
    """`(n, p)` such that `exp(x) = 2 ** n * (1 + p)`."""
    exponent = nearest_integer(x * math.log2(math.e))
    whole = exponent.to("float")
    rest = whole.fma(-_LN2_LOW, whole.fma(-_LN2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(2, 8)])
    return exponent, series.fma(rest * rest, rest)


def exp(x: Value) -> Value:
    exponent, excess = _split_exponential(x.at_least(-105.0).at_most(89.0))
    half = exponent.signed_shift(1)  # in two steps, which reach both subnormals and infinity
    return (excess + 1.0) * _power_of_two(half) * _power_of_two(exponent - half)


def tanh(x: Value) -> Value:
    exponent, excess = _split_exponential(abs(x).at_most(10.0) * 2.0)
    power = _power_of_two(exponent)
    less_one = excess.fma(power, power - 1.0)
    return (less_one / (less_one + 2.0)).intrinsic("copysign", x)


def log(x: Value) -> Value:
    tiny = x < 2.0**-126
    bits = tiny.select(x * 2.0**24, x).view("i32")
    exponent = (bits - x.like(math.sqrt(0.5)).view("i32")).signed_shift(23)
    excess = (bits - (exponent << 23)).view("float") - 1.0
    whole = tiny.select(exponent - 24, exponent).to("float")
    ratio = excess / (excess + 2.0)  # log(1 + excess) is 2 * atanh(ratio)
    series = _polynomial(ratio * ratio, [2 / odd for odd in (3, 5, 7, 9)]) * (ratio * ratio)
    result = whole.fma(_LN2_HIGH, whole.fma(_LN2_LOW, ratio.fma(series - excess, excess)))
    special = (x < 0.0).select(math.nan, x.equals(0.0).select(-math.inf, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def _wave(x: Value, name: str, quarters_ahead: int) -> Value:
    precise = x.to("double")
    shifted = precise.fma(2 / math.pi, 1.5 * 2**52)
    turns = shifted - 1.5 * 2**52
    rest = turns.fma(-_QUARTER_LOW, turns.fma(-_QUARTER_HIGH, precise)).to("float")
    quarter = shifted.view("i64").to("i32") + quarters_ahead
    square = rest * rest
    taylor = [(-1) ** (power // 2) / math.factorial(power) for power in range(11)]
    sine, cosine = _polynomial(square, taylor[1::2]) * rest, _polynomial(square, taylor[::2])
    size = (quarter & 1).equals(0).select(sine, cosine)
    result = Variable((quarter & 2).equals(0).select(size, -size))
    large = abs(x) > _LARGE_ANGLE
    with x.code.when(large.any()):  # these need more bits of pi, which the C library has
        result.value = large.select(x.intrinsic(name), result.value)
    return result.value


def sin(x: Value) -> Value:
    return _wave(x, "sin", 0)


def cos(x: Value) -> Value:
    return _wave(x, "cos", 1)


def fmod(a: Value, b: Value) -> Value:
    """It is exact."""
    a, b = a.paired(b)
    top, bottom = abs(a).to("double"), abs(b).to("double")
    quotient = (top / bottom).intrinsic("floor")
    rest = (top - quotient * bottom).to("float").intrinsic("copysign", a)
    result = Variable(quotient.equals(0.0).select(a, rest))
    large = quotient >= _LARGE_QUOTIENT
    with a.code.when(large.any()):  # the C library divides these
        result.value = a.code.emit(f"frem {a}, {b.name}", a.element, a.lanes)
    return result.value
