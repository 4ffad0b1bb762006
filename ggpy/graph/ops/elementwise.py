"""Ops on single values. Each states its formula once, for every backend.

A formula's first argument, `m`, is NumPy in the reference, and `ggpy.codegen.scalars.Math` when
a kernel is generated.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ggpy.graph import checks
from ggpy.graph.layout import broadcast_shape
from ggpy.graph.leaves import Literal, as_tensor
from ggpy.graph.op import AnyOp, Kind, Op, op
from ggpy.graph.tensor import Operand, Tensor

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
    return Tensor(declared, shape, dtype, *inputs, **params)


def unary(
    name: str, formula: Callable[[Any, Any], Any], flops: float = 1, integers: bool = False
) -> Op[[Operand], Tensor]:
    def build(x: Operand) -> Tensor:
        return apply(declared, x, integers=integers)

    build.__name__ = build.__qualname__ = name
    declared = op(Kind.ELEMENTWISE, expression=formula, flops=flops)(build)
    return declared


def binary(
    name: str, formula: Callable[[Any, Any, Any], Any], integers: bool = False, **traits: Any
) -> Op[[Operand, Operand], Tensor]:
    def build(a: Operand, b: Operand) -> Tensor:
        return apply(declared, a, b, integers=integers)

    build.__name__ = build.__qualname__ = name
    declared = op(Kind.ELEMENTWISE, expression=formula, **traits)(build)
    return declared


add = binary("add", lambda m, a, b: a + b, integers=True, commutative=True)
sub = binary("sub", lambda m, a, b: a - b, integers=True)
mul = binary("mul", lambda m, a, b: a * b, integers=True, commutative=True)
div = binary("div", lambda m, a, b: a / b, flops=4)
maximum = binary(
    "maximum",
    lambda m, a, b: m.where(m.equal(b, b), m.maximum(a, b), b),
    commutative=True,
)

neg = unary("neg", lambda m, x: -x, integers=True)
sqr = unary("sqr", lambda m, x: x * x)
sqrt = unary("sqrt", lambda m, x: m.sqrt(x), flops=4)
relu = unary("relu", lambda m, x: m.maximum(x, 0.0))
exp = unary("exp", lambda m, x: m.exp(x), TRANSCENDENTAL)
log = unary("log", lambda m, x: m.log(x), TRANSCENDENTAL)
sin = unary("sin", lambda m, x: m.sin(x), TRANSCENDENTAL)
cos = unary("cos", lambda m, x: m.cos(x), TRANSCENDENTAL)
tanh = unary("tanh", lambda m, x: m.tanh(x), TRANSCENDENTAL)
sigmoid = unary("sigmoid", lambda m, x: 1.0 / (1.0 + m.exp(-x)), TRANSCENDENTAL)
silu = unary("silu", lambda m, x: x / (1.0 + m.exp(-x)), TRANSCENDENTAL)


@op(Kind.ELEMENTWISE, expression=lambda m, x, s, b: x * s + b if b else x * s)
def scale(x: Operand, s: float, b: float = 0.0) -> Tensor:
    """`x * s + b`."""
    return apply(scale, x, s=checks.number("scale", "s", s), b=checks.number("scale", "b", b))


@op(
    Kind.ELEMENTWISE,
    expression=lambda m, gate, up: gate / (1.0 + m.exp(-gate)) * up,
    flops=TRANSCENDENTAL,
)
def swiglu(gate: Operand, up: Operand | None = None) -> Tensor:
    """`silu(gate) * up`. Given one tensor, the first half of each row gates the second."""
    return apply(swiglu, *(_halves("swiglu", gate) if up is None else (gate, up)))


@swiglu.decomposition
def _gated_by_silu(node: Tensor) -> Tensor:
    return silu(node.inputs[0]) * node.inputs[1]


def _halves(who: str, packed: Operand) -> tuple[Tensor, Tensor]:
    x = checks.ranked(who, "the input", packed)
    half = x.shape[-1] // 2
    checks.shaped(who, "an input that holds both halves", x, (*x.shape[:-1], 2 * half))
    return x[..., :half], x[..., half:]
