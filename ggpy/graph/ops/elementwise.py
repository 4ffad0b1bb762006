"""Ops on single values. Each states its formula once, for every backend.

A formula's first argument, `m`, has NumPy's functions: the true ones in the reference, those of
`ggpy.codegen.scalars.Math` when a kernel is generated, and ops when it is decomposed. Formulas
compare with `m.less` and `m.equal`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ggpy.errors import ShapeError
from ggpy.graph import checks
from ggpy.graph.layout import broadcast_shape
from ggpy.graph.leaves import Literal, as_tensor
from ggpy.graph.op import AnyOp, Arguments, Kind, Op, op
from ggpy.graph.ops.formulas import Functions
from ggpy.graph.ops.movement import cast
from ggpy.graph.tensor import Operand, Tensor
from ggpy.graph.walk import topological

TRANSCENDENTAL = 16
"""What an exponential or the like costs, in flops."""


def apply(declared: AnyOp, *operands: Operand, integers: bool = False, **params: Any) -> Tensor:
    """The node of an elementwise op. It is f32, or i32 if the op and all operands allow that."""
    who = declared.name.lower()
    inputs = [as_tensor(who, operand) for operand in operands]
    whole = [isinstance(operand, int | np.integer) for operand in operands]
    dtype = "f32"
    if integers and not all(whole) and all(w or x.dtype == "i32" for w, x in zip(whole, inputs)):
        dtype = "i32"
        inputs = [
            Literal(operand, "i32") if isinstance(operand, int | np.integer) else tensor
            for operand, tensor in zip(operands, inputs)
        ]
    shape = broadcast_shape(who, *(tensor.shape for tensor in inputs))
    numbers = {name: checks.number(who, name, value) for name, value in params.items()}
    return Tensor(declared, shape, dtype, *inputs, **numbers)


def elementwise(
    formula: Callable[..., Any], flops: float = 1, **traits: Any
) -> Callable[[Callable[Arguments, Tensor]], Op[Arguments, Tensor]]:
    """Declare an op by its formula, which is also its decomposition."""

    def declare(build: Callable[Arguments, Tensor]) -> Op[Arguments, Tensor]:
        declared = op(Kind.ELEMENTWISE, expression=formula, flops=flops, **traits)(build)
        declared.decomposition(_in_primitives)
        return declared

    return declare


def _in_primitives(node: Tensor) -> Tensor | None:
    assert node.op.expression
    operands = [cast(x, node.dtype) if x.dtype == "i32" else x for x in node.inputs]
    result = node.op.expression(_Ops, *operands, **node.params)
    is_primitive = any(part.op is node.op for part in topological([result], stop=node.inputs))
    return None if is_primitive else result


def unary(
    name: str, formula: Callable[[Any, Any], Any], flops: float = 1, integers: bool = False
) -> Op[[Operand], Tensor]:
    def build(x: Operand) -> Tensor:
        return apply(declared, x, integers=integers)

    build.__name__ = build.__qualname__ = name
    declared = elementwise(formula, flops)(build)
    return declared


def binary(
    name: str, formula: Callable[[Any, Any, Any], Any], integers: bool = False, **traits: Any
) -> Op[[Operand, Operand], Tensor]:
    def build(a: Operand, b: Operand) -> Tensor:
        return apply(declared, a, b, integers=integers)

    build.__name__ = build.__qualname__ = name
    declared = elementwise(formula, **traits)(build)
    return declared


def _sign(m: Any, x: Any) -> Any:
    return m.where(m.less(0.0, x), 1.0, m.where(m.less(x, 0.0), -1.0, 0.0))


def _half_away_from_zero(m: Any, x: Any) -> Any:
    whole = m.trunc(x)
    return m.where(m.less(m.abs(x - whole), 0.5), whole, whole + _sign(m, x))


def _hard_sigmoid(m: Any, x: Any) -> Any:
    return m.clip((x + 3.0) / 6.0, 0.0, 1.0)


def _tanh_gelu(m: Any, x: Any) -> Any:
    # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel for negative x.
    return x / (1.0 + m.exp(x * (x * x * 0.044715 + 1.0) * -math.sqrt(8 / math.pi)))


def _softplus(m: Any, x: Any) -> Any:
    return m.maximum(x, 0.0) + m.log1p(m.exp(-m.abs(x)))


add = binary("add", lambda m, a, b: a + b, integers=True, commutative=True)
sub = binary("sub", lambda m, a, b: a - b, integers=True)
mul = binary("mul", lambda m, a, b: a * b, integers=True, commutative=True)
div = binary("div", lambda m, a, b: a / b, flops=4)
maximum = binary(
    "maximum", lambda m, a, b: m.where(m.equal(b, b), m.maximum(a, b), b), commutative=True
)
less = binary("less", lambda m, a, b: m.where(m.less(a, b), 1, 0), integers=True)
equal = binary(
    "equal", lambda m, a, b: m.where(m.equal(a, b), 1, 0), integers=True, commutative=True
)

neg = unary("neg", lambda m, x: -x, integers=True)
abs = unary("abs", lambda m, x: m.abs(x))
sgn = unary("sgn", _sign)
step = unary("step", lambda m, x: m.where(m.less(0.0, x), 1.0, 0.0))
floor = unary("floor", lambda m, x: m.floor(x))
ceil = unary("ceil", lambda m, x: m.ceil(x))
trunc = unary("trunc", lambda m, x: m.trunc(x), flops=4)
round = unary("round", _half_away_from_zero, flops=8)
sqr = unary("sqr", lambda m, x: x * x)
sqrt = unary("sqrt", lambda m, x: m.sqrt(x), flops=4)
relu = unary("relu", lambda m, x: m.maximum(x, 0.0))
hardsigmoid = unary("hardsigmoid", _hard_sigmoid, flops=6)
hardswish = unary("hardswish", lambda m, x: x * _hard_sigmoid(m, x), flops=7)
exp = unary("exp", lambda m, x: m.exp(x), TRANSCENDENTAL)
expm1 = unary("expm1", lambda m, x: m.expm1(x), 2 * TRANSCENDENTAL)
log = unary("log", lambda m, x: m.log(x), TRANSCENDENTAL)
sin = unary("sin", lambda m, x: m.sin(x), TRANSCENDENTAL)
cos = unary("cos", lambda m, x: m.cos(x), TRANSCENDENTAL)
tanh = unary("tanh", lambda m, x: m.tanh(x), TRANSCENDENTAL)
sigmoid = unary("sigmoid", lambda m, x: 1.0 / (1.0 + m.exp(-x)), TRANSCENDENTAL)
silu = unary("silu", lambda m, x: x / (1.0 + m.exp(-x)), TRANSCENDENTAL)
softplus = unary("softplus", _softplus, 3 * TRANSCENDENTAL)
elu = unary("elu", lambda m, x: m.where(m.less(0.0, x), x, m.expm1(x)), 2 * TRANSCENDENTAL)
gelu = unary("gelu", _tanh_gelu, TRANSCENDENTAL + 4)
gelu_quick = unary("gelu_quick", lambda m, x: x / (1.0 + m.exp(x * -1.702)), TRANSCENDENTAL)
gelu_erf = unary("gelu_erf", lambda m, x: 0.5 * x * m.erfc(x * -(0.5**0.5)), 3 * TRANSCENDENTAL)


@elementwise(lambda m, condition, a, b: m.where(m.equal(condition, 0), b, a))
def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where the condition is not zero, else `b`. The side not chosen may hold anything."""
    condition, sides = as_tensor("where", condition), apply(where, a, b, integers=True)
    shape = broadcast_shape("where", condition.shape, sides.shape)
    return Tensor(where, shape, sides.dtype, condition, *sides.inputs)


@elementwise(lambda m, x, s, b: x * s + b if b else x * s)
def scale(x: Operand, s: float, b: float = 0.0) -> Tensor:
    """`x * s + b`."""
    return apply(scale, x, s=s, b=b)


def _clamped_bound(node: Tensor) -> int | None:
    low, high = node.params["low"], node.params["high"]
    return math.ceil(high) + 1 if low >= 0 and high <= 2**24 else None


@elementwise(lambda m, x, low, high: m.clip(x, low, high), flops=2, bound=_clamped_bound)
def clamp(x: Operand, low: float, high: float) -> Tensor:
    """`x` held between two numbers. NaN stays NaN."""
    node = apply(clamp, x, low=low, high=high)
    if low > high:
        raise ShapeError(f"clamp: low must not exceed high; got {low!r} and {high!r}")
    return node


@elementwise(lambda m, x, slope: m.where(m.less(x, 0.0), x * slope, x), flops=2)
def leaky_relu(x: Operand, slope: float) -> Tensor:
    """`x`, times `slope` where it is negative."""
    return apply(leaky_relu, x, slope=slope)


def _xielu(m: Any, x: Any, alpha_n: float, alpha_p: float, beta: float, eps: float) -> Any:
    positive = x * x * float(np.logaddexp(0, alpha_p))
    negative = (m.expm1(m.minimum(x, eps)) - x) * float(np.logaddexp(0, alpha_n) + beta)
    return m.where(m.less(0.0, x), positive, negative) + x * beta


@elementwise(_xielu, 3 * TRANSCENDENTAL)
def xielu(x: Operand, alpha_n: float, alpha_p: float, beta: float, eps: float) -> Tensor:
    """The xIELU activation. The alphas are as models store them, before their softplus."""
    return apply(xielu, x, alpha_n=alpha_n, alpha_p=alpha_p, beta=beta, eps=eps)


class _Ops(Functions):
    """A formula's functions, as nodes of a graph."""

    abs, cos, equal, exp, floor, less = abs, cos, equal, exp, floor, less
    log, sin, sqrt, tanh, where = log, sin, sqrt, tanh, where
