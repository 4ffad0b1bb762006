"""Checking indices against what their ops allow."""

import math

import numpy as np

from ggpy.errors import ShapeError
from ggpy.graph.op import Limit

FEW = 32
"""Up to this many values, Python checks faster than NumPy."""


def check(limit: Limit, base: np.ndarray) -> None:
    """`base` holds the values of the tensor under `limit.values`."""
    tensor = limit.values
    values = base if tensor.whole else tensor.layout.of(np.ascontiguousarray(base))
    if values.size <= FEW:
        few = values.ravel().tolist()
        low, high = min(few), max(few)
        doubtful = limit.distinct and len(set(few)) < len(few)
    else:
        low, high, doubtful = values.min(), values.max(), limit.distinct
    if low < 0 or high >= limit.stop:
        bad = low if low < 0 else high
        raise ShapeError(f"{limit.what} must be from 0 to {limit.stop - 1}; got {bad}")
    if doubtful:
        lists = np.sort(values.reshape(-1, math.prod(tensor.shape[-limit.axes :])))
        repeated = lists[:, 1:][lists[:, 1:] == lists[:, :-1]]
        if repeated.size:
            raise ShapeError(f"{limit.what} must be distinct; got {repeated[0]} twice")
