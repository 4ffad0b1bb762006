"""The named patterns. Each function is the pattern's template and its meaning."""

import ggpy as gg
from ggpy import Tensor

ROWS, ROW = (4, 64), (64,)
HEADS, HEAD = (3, 2, 64), (2, 64)


@gg.pattern(examples=[ROWS, ROWS, ROW])
def lerp(cur: Tensor, prev: Tensor, weight: Tensor) -> Tensor:
    return cur + (prev - cur) * weight


@gg.pattern(examples=[ROWS, ROWS, ROW])
def add_mul(x: Tensor, y: Tensor, scale: Tensor) -> Tensor:
    return (x + y) * scale


@gg.pattern(examples=[ROWS, ROW])
def norm_mul(x: Tensor, weight: Tensor, *, eps: float = 1e-5) -> Tensor:
    return gg.norm(x, eps) * weight


@norm_mul.also
def rms_norm_mul(x: Tensor, weight: Tensor, *, eps: float = 1e-5) -> Tensor:
    return gg.rms_norm(x, eps) * weight


@gg.pattern(examples=[ROWS, ROW, ROW])
def norm_mul_add(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float = 1e-5) -> Tensor:
    return gg.norm(x, eps) * weight + bias


@norm_mul_add.also
def rms_norm_mul_add(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float = 1e-5) -> Tensor:
    return gg.rms_norm(x, eps) * weight + bias


@gg.pattern(examples=[ROWS, ROWS, ROW])
def key_adjust(k: Tensor, a: Tensor, k_a: Tensor) -> Tensor:
    scaled = k * k_a
    return k + (a * scaled - scaled)


@gg.pattern(examples=[HEADS, HEADS, HEADS, HEADS, HEAD])
def rwkv_rk(out: Tensor, v: Tensor, k: Tensor, r: Tensor, r_k: Tensor) -> Tensor:
    return out + v * gg.sum_rows(k * r * r_k)
