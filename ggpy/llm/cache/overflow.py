"""Detects a key or a value that overflows an F16 or Q8_0 cache, at no cost to a step.

The kernel that stores a row writes NaN for what overflows. Every later token attends to that row,
so all its logits are NaN, and the host checks only one. Infinity would not work, since a key
could get a score of -inf and drop out unnoticed.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

import ggpy as gg
from ggpy import Tensor

_ROUNDS_TO_INFINITY = 65520.0
_LIMITS = {"f16": _ROUNDS_TO_INFINITY, "q8_0": 127 * _ROUNDS_TO_INFINITY}
BEYOND = "beyond the F16 cache's limit of 65504, or 127 times that in Q8_0"
ADVICE = 'kv_dtype="f32" (-ctk f32) keeps caches in F32, as precision="exact" does by default'


class CacheOverflowError(gg.Error):
    """`sequences` are those of the call that overflowed."""

    def __init__(self, sequences: Iterable[Any] = ()) -> None:
        super().__init__(
            f"the logits are nan: a key or a value is {BEYOND}, or else the weights may be "
            f"damaged; {ADVICE}"
        )
        self.sequences = list(sequences)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # sequences do not leave their process


def marked(rows: Tensor) -> Tensor:
    return gg.where(gg.less(gg.abs(rows), _ROUNDS_TO_INFINITY), rows, math.nan)


def probe(rows: Tensor) -> Tensor:
    """Replaces the output head when no logits are wanted, so that a NaN still shows."""
    return gg.sum_rows(rows)


def fits(rows: np.ndarray, dtype: str) -> bool:
    is_narrowed = dtype in _LIMITS and rows.dtype != np.float16
    return not (is_narrowed and (abs(rows) >= _LIMITS[dtype]).any())
