"""Where ggml's CPU backend differs from the reference. docs/backends/ggml.md shows each one."""

from typing import Any

import numpy as np

import ggpy as gg

F16_MAX = 65504.0
WKV7_STEP = 64
"""The most values that its vector loop takes at once, which is with AVX-512."""


def unsafe(span: gg.Span) -> str | None:
    """What would corrupt the process for the cases that follow."""
    if span.node.op is gg.rwkv_wkv7 and span.node.shape[-1] % WKV7_STEP:
        return f"ggml writes out of bounds unless the head size is a multiple of {WKV7_STEP}"
    return None


def _has_nan(span: gg.Span, x: np.ndarray, *others: np.ndarray) -> Any:
    return np.isnan(x).any()


def _has_ties(span: gg.Span, x: np.ndarray) -> Any:
    ordered = np.sort(x)
    return (ordered[..., 1:] == ordered[..., :-1]).any()


def _largest_is_tied(span: gg.Span, x: np.ndarray) -> Any:
    return ((x == x.max(-1, keepdims=True)).sum(-1) > 1).any()


def _outside_i32(span: gg.Span, x: np.ndarray) -> Any:
    return span.node.dtype == "i32" and not (abs(x.astype(np.float64)) < 2**31).all()


def _activations_overflow(span: gg.Span, w: np.ndarray, x: np.ndarray, *ids: np.ndarray) -> Any:
    dtype = span.arguments[0].dtype
    if dtype in ("q4_1", "q5_1"):  # q8_1 holds the sum of each block too
        x = abs(x).reshape(-1, 32).sum(-1)
    elif dtype != "f16":
        x = x / 127  # the scale of a block of q8_0
    return dtype not in ("f32", "bf16") and (abs(x) > F16_MAX).any()


def _queries_overflow(span: gg.Span, q: np.ndarray, *others: np.ndarray) -> Any:
    return span.arguments[1].dtype == "f16" and (abs(q) > F16_MAX).any()


def _hides_a_score(span: gg.Span, x: np.ndarray, *others: np.ndarray) -> Any:
    return "mask" in span.node.operands and (~(x < np.inf) & (others[0] == -np.inf)).any()


def declare(registry: gg.Registry) -> None:
    expect, orders = registry.expects_failure, (gg.argsort, gg.top_k)
    registry.tolerates(
        *(gg.gelu, gg.gelu_quick, gg.geglu, gg.geglu_quick),
        nmse=4e-6,
        reason="GELU comes from a table of f16 values",
    )
    expect(
        *(gg.relu, gg.reglu, gg.leaky_relu, gg.hardsigmoid, gg.clamp),
        reason="an activation turns NaN into a number",
        when=_has_nan,
    )
    expect(gg.argmax, reason="argmax takes the last of equal values", when=_largest_is_tied)
    expect(*orders, reason="a sort is not stable", when=_has_ties)
    expect(gg.argmax, *orders, reason="NaN has no fixed place in an order", when=_has_nan)
    expect(gg.cast, reason="a cast to i32 does not saturate", when=_outside_i32)
    expect(
        *(gg.mul_mat, gg.mul_mat_id),
        reason="large activations overflow f16",
        when=_activations_overflow,
    )
    expect(gg.flash_attn_ext, reason="large queries overflow f16", when=_queries_overflow)
    expect(gg.soft_max, reason="a mask does not hide NaN or infinity", when=_hides_a_score)
