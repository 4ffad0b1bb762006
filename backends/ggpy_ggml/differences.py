"""Where ggml's CPU backend differs from the reference. docs/backends/ggml.md shows each one."""

from typing import Any

import numpy as np

import ggpy as gg
from ggpy.graph import dtypes

F16_MAX, F16_TINY = 65504.0, 2.0**-14
ATTENTION_TILE = 64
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


def _activations_underflow(span: gg.Span, w: np.ndarray, x: np.ndarray, *ids: np.ndarray) -> Any:
    dtype = span.arguments[0].dtype
    scales = abs(x).max(-1) / (1 if dtype == "f16" else 127)
    return dtype not in ("f32", "bf16") and ((scales > 0) & (scales < F16_TINY)).any()


def _has_long_blocks(span: gg.Span, *arrays: np.ndarray) -> Any:
    return dtypes.BLOCKS[span.arguments[0].dtype].values == 256


def _is_often_tiny(span: gg.Span, x: np.ndarray) -> Any:
    return ((x != 0) & (abs(x) < 1e-2)).mean() > 0.05


def _outside_the_table(span: gg.Span, x: np.ndarray, *others: np.ndarray) -> Any:
    return (abs(x) > F16_MAX).any() or ((x != 0) & (abs(x) < F16_TINY)).mean() > 0.01


def _has_large_angles(span: gg.Span, x: np.ndarray, positions: np.ndarray, *others: Any) -> Any:
    return abs(positions.astype(np.int64)).max() * span.node.params["n_dims"] > 2**18


def _caps_a_partial_tile(span: gg.Span, q: np.ndarray, k: np.ndarray, *others: Any) -> Any:
    is_tiled = q.shape[2] >= ATTENTION_TILE
    return span.node.params.get("softcap") and is_tiled and k.shape[2] % ATTENTION_TILE


def _sums_many_halves(span: gg.Span, q: np.ndarray, k: np.ndarray, *others: Any) -> Any:
    return span.arguments[2].dtype == "f16" and k.shape[2] > 2048


def _queries_overflow(span: gg.Span, q: np.ndarray, *others: np.ndarray) -> Any:
    return span.arguments[1].dtype == "f16" and (abs(q) > F16_MAX).any()


def _hides_a_score(span: gg.Span, x: np.ndarray, *others: np.ndarray) -> Any:
    return "mask" in span.node.operands and (~(x < np.inf) & (others[0] == -np.inf)).any()


def declare(registry: gg.Registry) -> None:
    tolerate, expect = registry.tolerates, registry.expects_failure
    gelus = (gg.gelu, gg.gelu_quick, gg.geglu, gg.geglu_quick)
    clipping = (gg.relu, gg.reglu, gg.leaky_relu, gg.hardsigmoid, gg.clamp)
    sorts, matmuls, attention = (
        (gg.argsort, gg.top_k),
        (gg.mul_mat, gg.mul_mat_id),
        gg.flash_attn_ext,
    )

    tolerate(*gelus, nmse=4e-6, reason="GELU comes from a table of f16 values")
    expect(*gelus, reason="GELU has only the range of f16", when=_outside_the_table)
    expect(gg.expm1, reason="expm1 cancels near 0", when=_is_often_tiny)
    expect(*clipping, reason="an activation turns NaN into a number", when=_has_nan)
    expect(gg.pool, reason="a pool's maximum may skip NaN", when=_has_nan)
    expect(gg.cast, reason="a cast to i32 does not saturate", when=_outside_i32)

    expect(gg.argmax, reason="argmax takes the last of equal values", when=_largest_is_tied)
    expect(*sorts, reason="a sort is not stable", when=_has_ties)
    expect(gg.argmax, *sorts, reason="NaN has no fixed place in an order", when=_has_nan)
    expect(gg.soft_max, reason="a mask does not hide NaN or infinity", when=_hides_a_score)
    tolerate(gg.rope, nmse=1e-3, reason="rope's frequencies drift in f32", when=_has_large_angles)

    expect(*matmuls, reason="large activations overflow f16", when=_activations_overflow)
    expect(*matmuls, reason="small activations underflow f16", when=_activations_underflow)
    tolerate(*matmuls, nmse=4e-3, reason="256 activations share one scale", when=_has_long_blocks)

    expect(attention, reason="large queries overflow f16", when=_queries_overflow)
    expect(attention, reason="a soft cap unmasks the padding of a tile", when=_caps_a_partial_tile)
    expect(attention, reason="attention sums f16 values in f16", when=_sums_many_halves)
