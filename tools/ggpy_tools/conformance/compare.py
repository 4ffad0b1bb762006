"""How far a result may lie from the reference, and how far it does."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import ggpy as gg
from ggpy.graph.op import Kind
from ggpy.graph.walk import topological

LIMIT = 1e-7
SOFT_MAX_LIMIT = 1e-6
ROUNDED_LIMIT = 5e-4
EXACT_PRODUCT_LIMIT = 1e-9
"""Tighter than the rest, since activations rounded to f16 would cost only 4e-8."""

_PRODUCTS = ("MUL_MAT_ID", "OUT_PROD", "FLASH_ATTN_EXT")


def limit_for(results: Sequence[gg.Tensor], fast: bool) -> float:
    """The largest NMSE that passes, which depends on the ops in the graph."""
    nodes = topological(results)
    if any(x.kind is Kind.MATMUL or x.op.name in _PRODUCTS for x in nodes):
        return ROUNDED_LIMIT if fast else EXACT_PRODUCT_LIMIT
    return SOFT_MAX_LIMIT if any(x.op is gg.soft_max for x in nodes) else LIMIT


class Difference(NamedTuple):
    nmse: float
    worst: str


def difference(actual: np.ndarray, expected: np.ndarray, each: bool = False) -> Difference:
    """The squared error over the squared reference. Integers, NaN and infinity must be equal.

    With `each`, it is that of the worst element alone, over its own square or 1.
    """
    if actual.shape != expected.shape:
        return Difference(np.inf, f"the shape is {actual.shape}, not {expected.shape}")
    integers = actual.dtype.kind == "i"
    with np.errstate(all="ignore"):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        narrowed = expected.astype(np.float32)
        expected = np.where(np.isinf(narrowed), narrowed, expected)
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        if same.all():
            return Difference(0.0, "")
        errors = np.where(same, 0, np.square(actual - expected))
        errors[np.isnan(errors)] = np.inf
        sizes = np.where(np.isfinite(expected), np.square(expected), 0)
        if each:
            errors = errors / np.maximum(sizes, 1)
        nmse = np.inf if integers else errors.max() if each else errors.sum() / sizes.sum()
    at = np.unravel_index(errors.argmax(), errors.shape)
    place = ", ".join(str(int(index)) for index in at)
    return Difference(float(nmse), f"[{place}] is {actual[at]:.9g}, not {expected[at]:.9g}")
