"""Faults of elementwise ops: a function that is nearly the right one."""

from collections.abc import Callable
from typing import Any

import numpy as np

import ggpy as gg
from ggpy.graph.op import AnyOp
from ggpy_numpy import functions
from ggpy_tools.conformance.mutants.listed import fault
from ggpy_tools.conformance.mutants.mutant import Launch


def formula(op: AnyOp, words: str, function: Callable[..., Any], kind: str = "near miss") -> None:
    """The function takes f32 operands and the parameters, so that it overflows as a kernel does."""

    def run(launch: Launch) -> np.ndarray:
        operands = (x.astype(np.float32) for x in launch.operands.values())
        return function(*operands, **launch.params)

    def in_floats(node: gg.Tensor) -> bool:
        return node.dtype == "f32" and all(x.dtype != "i32" for x in node.inputs)

    fault(op, words, in_floats, kind)(run)


def _as(op: AnyOp) -> Callable[..., Any]:
    expression = op.expression
    assert expression
    return lambda *operands: expression(functions, *(x.astype(np.float64) for x in operands))


def _finite(wrong: Callable[..., Any], op: AnyOp) -> Callable[..., Any]:
    """Wrong on ordinary values alone, so that an infinity does not give it away."""
    return lambda x, *rest: np.where(abs(x) < 10, wrong(x, *rest), _as(op)(x, *rest))


def _through_i32(op: AnyOp) -> Callable[..., Any]:
    return lambda x: np.where(np.isfinite(x), _as(op)(x).clip(-(2**31), 2**31), x)


def _naive_tanh(x: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(np.exp(2 * x)) & np.isfinite(x), np.nan, np.tanh(x))


def _overflowing(op: AnyOp, factor: float = 1.0) -> Callable[..., Any]:
    """As when a sigmoid is exp(x) / (1 + exp(x))."""

    def wrong(x: np.ndarray, *rest: np.ndarray) -> np.ndarray:
        return np.where(np.isinf(np.exp(factor * x)) & np.isfinite(x), np.nan, _as(op)(x, *rest))

    return wrong


def _reduced_in_f32(function: Callable[..., Any]) -> Callable[..., Any]:
    turn = np.float32(2 * np.pi)
    return lambda x: function(x - np.rint(x / turn) * turn)


for _op, _other in [
    (gg.gelu_erf, gg.gelu),
    (gg.gelu, gg.gelu_erf),
    (gg.gelu, gg.gelu_quick),
    (gg.geglu_erf, gg.geglu),
    (gg.geglu, gg.geglu_erf),
    (gg.geglu_quick, gg.geglu),
]:
    formula(_op, f"is {_other.name.lower()}", _finite(_as(_other), _op))
for _op in (gg.floor, gg.ceil, gg.trunc, gg.round):
    formula(_op, "converts to i32 and back", _through_i32(_op), "special value")
for _op in (gg.sigmoid, gg.silu, gg.swiglu, gg.softplus, gg.gelu_quick, gg.geglu_quick, gg.gelu):
    formula(_op, "takes exp(x), which overflows", _overflowing(_op), "special value")
for _op in (gg.sub, gg.div, gg.less, gg.reglu, gg.swiglu, gg.geglu):
    formula(_op, "swaps its operands", lambda a, b, op=_op: _as(op)(b, a))

formula(
    gg.gelu_quick, "has 1.7 for 1.702", _finite(lambda x: x / (1 + np.exp(-1.7 * x)), gg.gelu_quick)
)
formula(gg.round, "rounds halves to even", np.rint)
formula(gg.round, "is floor(x + 0.5)", lambda x: np.floor(x + np.float32(0.5)))
formula(gg.step, "gives 1 at 0", lambda x: x >= 0)
formula(gg.sgn, "gives 1 at 0", lambda x: np.where(x == 0, 1, _as(gg.sgn)(x)))
formula(gg.less, "is also true of equals", lambda a, b: a <= b)
formula(gg.less, "is true of NaN", lambda a, b: ~(a >= b), "special value")
formula(gg.equal, "compares bits", lambda a, b: a.view("i4") == b.view("i4"), "special value")
formula(gg.maximum, "skips NaN", np.fmax, "special value")
formula(gg.expm1, "is exp(x) - 1", lambda x: np.exp(x) - 1, "precision")
formula(gg.elu, "takes exp(x) - 1", lambda x: np.where(x > 0, x, np.exp(x) - 1), "precision")
formula(gg.softplus, "is x past 5", lambda x: np.where(x > 5, x, _as(gg.softplus)(x)))
formula(gg.tanh, "takes exp(2x), which overflows", _naive_tanh, "special value")
formula(gg.tanh, "is 1 past 4", lambda x: np.where(abs(x) > 4, np.sign(x), np.tanh(x)))
formula(gg.exp, "clamps x to 80", lambda x: np.exp(np.where(np.isinf(x), x, x.clip(None, 80))))
formula(gg.sin, "reduces its angle in f32", _reduced_in_f32(np.sin), "precision")
formula(gg.cos, "reduces its angle in f32", _reduced_in_f32(np.cos), "precision")
formula(gg.sqrt, "is x * rsqrt(x), so NaN at 0", lambda x: x / np.sqrt(x), "special value")
formula(gg.log, "adds 1e-8 to x", lambda x: np.log(x + np.float32(1e-8) * (x > 0)))
formula(gg.hardsigmoid, "has a slope of 0.2", lambda x: (0.2 * x + 0.5).clip(0, 1))
formula(gg.hardswish, "has a slope of 0.2", lambda x: x * (0.2 * x + 0.5).clip(0, 1))
formula(gg.leaky_relu, "is max(x, slope * x)", lambda x, slope: np.maximum(x, x * slope))
formula(gg.scale, "is (x + b) * s", lambda x, s, b: (x + b) * s)
formula(gg.where, "chooses by condition > 0", lambda c, a, b: np.where(c > 0, a, b))
formula(gg.where, "blends both sides", lambda c, a, b: (c != 0) * a + (c == 0) * b, "special value")


@fault(gg.div, "multiplies by a reciprocal of 12 bits", kind="precision")
def _approximate_reciprocal(launch: Launch) -> np.ndarray:
    fraction, exponent = np.frexp(1 / launch.operands["b"].astype(np.float64))
    return launch.first * np.ldexp(np.rint(fraction * 2**12) / 2**12, exponent)


@fault((gg.swiglu_oai, gg.swiglu_clamp), "clamps the gate from below too")
def _gate_clamped(launch: Launch) -> Any:
    return launch.reference(gate=np.maximum(launch.first, -launch.params["limit"]))


def _casts_to(dtype: str) -> Callable[[gg.Tensor], bool]:
    return lambda node: node.dtype == dtype and node.inputs[0].dtype == "f32"


@fault(gg.cast, "truncates to bf16", _casts_to("bf16"), "precision")
def _truncated(launch: Launch) -> np.ndarray:
    return (launch.first.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)


@fault(gg.cast, "flushes f16's subnormals", _casts_to("f16"), "special value")
def _flushed(launch: Launch) -> np.ndarray:
    return np.where(abs(launch.first) < 2**-14, 0, launch.first)


@fault(gg.cast, "clips to f16's range", _casts_to("f16"), "special value")
def _clipped(launch: Launch) -> np.ndarray:
    return np.where(np.isinf(launch.first), launch.first, launch.first.clip(-65504, 65504))


@fault(gg.cast, "rounds to the nearest i32", _casts_to("i32"))
def _rounded(launch: Launch) -> Any:
    return launch.reference(x=np.rint(launch.first))


@fault(gg.cast, "gives the lowest i32 for what does not fit", _casts_to("i32"), "special value")
def _unsaturated(launch: Launch) -> np.ndarray:
    return np.where(abs(launch.first) < 2**31, launch.right()[0], -(2**31))
