"""How a cache stores its rows: as F32, as F16, or as the quants and scales of Q8_0."""

from collections.abc import Sequence

import numpy as np

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.cache import overflow
from ggpy.llm.cache.pools import PAGE_SIZE, Pool, pages_for


def encode(pool: Pool, rows: Tensor) -> Sequence[Tensor]:
    """What a step writes into each of the pool's states. An overflow becomes NaN."""
    if pool.dtype == "q8_0":
        return gg.quantize_q8(rows, block=pool.block)
    return [overflow.marked(rows) if pool.dtype == "f16" else rows]


def to_pages(pool: Pool, rows: np.ndarray) -> list[np.ndarray]:
    """Whole pages for each of the pool's states, from floats of `[length, width]`."""
    pages = [np.zeros(x.shape, x.dtype) for x in pool.blank(pages_for(len(rows)))]
    parts: Sequence[np.ndarray] = [rows]
    if pool.dtype == "q8_0" and len(rows):
        parts = _evaluate(*encode(pool, gg.const(rows, "f32")))
    for whole, part in zip(pages, parts if len(rows) else ()):
        whole.reshape(-1, whole.shape[-1])[: len(rows)] = part
    return pages


def from_pages(pool: Pool, pages: list[np.ndarray], length: int) -> np.ndarray:
    """The first rows as floats. Those of Q8_0 are exact in F32, and quantise to the same bits."""
    parts = [x.reshape(len(x) * PAGE_SIZE, x.shape[-1])[:length] for x in pages]
    if pool.dtype != "q8_0":
        return parts[0]
    if not length:
        return np.zeros((0, pool.size), np.float32)
    return _evaluate(gg.dequantize_q8(gg.const(parts[0], "i32"), gg.const(parts[1], "f16")))[0]


def _evaluate(*outputs: Tensor) -> Sequence[np.ndarray]:
    return gg.compile(outputs, "numpy", fuse=False)()
