"""Gated linear units: `activation(gate) * up`.

Each takes two tensors, or one whose rows hold the gate and then `up` (the reverse if `swapped`).
"""

from typing import Any

from ggpy.errors import ShapeError
from ggpy.graph import checks
from ggpy.graph.op import AnyOp
from ggpy.graph.ops.elementwise import (
    TRANSCENDENTAL,
    apply,
    elementwise,
    gelu,
    gelu_erf,
    gelu_quick,
    relu,
    silu,
)
from ggpy.graph.ops.movement import as_floats
from ggpy.graph.tensor import Operand, Tensor


def _gated(
    declared: AnyOp, gate: Operand, up: Operand | None, swapped: bool, **params: Any
) -> Tensor:
    who = declared.name.lower()
    swapped = checks.flag(who, "swapped", swapped)
    if checks.is_integer(up):
        raise ShapeError(
            f"{who}: it splits the last axis, and its second argument is up, not an axis; got {up}"
        )
    if up is None:
        packed = checks.ranked(who, "the input", gate)
        half = packed.shape[-1] // 2
        checks.shaped(
            who, "an input that holds both halves", packed, (*packed.shape[:-1], 2 * half)
        )
        halves = packed[..., :half], packed[..., half:]
        gate, up = halves[::-1] if swapped else halves
    elif swapped:
        raise ShapeError(f"{who}: swapped is for one input that holds both halves; got two")
    return apply(declared, gate, up, **params)


def glu(name: str, activation: AnyOp) -> AnyOp:
    def build(gate: Operand, up: Operand | None = None, *, swapped: bool = False) -> Tensor:
        return _gated(declared, gate, up, swapped)

    formula, flops = activation.expression, activation.flops
    assert formula and not callable(flops)
    build.__doc__ = f"`{activation.name.lower()}(gate) * up`, of two tensors or the halves of one."
    declared = elementwise(lambda m, gate, up: formula(m, gate) * up, flops, name)(build)
    declared.decomposition(lambda node: activation(as_floats(node.inputs[0])) * node.inputs[1])
    return declared


reglu = glu("reglu", relu)
geglu = glu("geglu", gelu)
geglu_erf = glu("geglu_erf", gelu_erf)
geglu_quick = glu("geglu_quick", gelu_quick)
swiglu = glu("swiglu", silu)


def _limited_gate(m: Any, gate: Any, limit: float, alpha: float = 1.0) -> Any:
    gate = m.minimum(gate, limit)
    return gate / (1.0 + m.exp(gate * -alpha))


def _swiglu_oai(m: Any, gate: Any, up: Any, alpha: float, limit: float) -> Any:
    return _limited_gate(m, gate, limit, alpha) * (m.clip(up, -limit, limit) + 1.0)


def _swiglu_clamp(m: Any, gate: Any, up: Any, limit: float) -> Any:
    return _limited_gate(m, gate, limit) * m.clip(up, -limit, limit)


@elementwise(_swiglu_oai, TRANSCENDENTAL + 6)
def swiglu_oai(
    gate: Operand,
    up: Operand | None = None,
    alpha: float = 1.702,
    limit: float = 7.0,
    *,
    swapped: bool = False,
) -> Tensor:
    """`gate * sigmoid(alpha * gate) * (up + 1)`, with `gate` and `abs(up)` held to `limit`."""
    limit = checks.number("swiglu_oai", "limit", limit, least=0)
    return _gated(swiglu_oai, gate, up, swapped, alpha=alpha, limit=limit)


@elementwise(_swiglu_clamp, TRANSCENDENTAL + 5)
def swiglu_clamp(
    gate: Operand, up: Operand | None = None, limit: float = 7.0, *, swapped: bool = False
) -> Tensor:
    """`silu(gate) * up`, with `gate` and `abs(up)` held to `limit`."""
    limit = checks.number("swiglu_clamp", "limit", limit, least=0)
    return _gated(swiglu_clamp, gate, up, swapped, limit=limit)
