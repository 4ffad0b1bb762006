"""Checking indices and other integers against what their ops allow."""

import itertools
import math

import numpy as np

from ggpy.errors import ShapeError
from ggpy.graph.op import Limit

FEW = 32
"""Up to this many values, Python checks faster than NumPy."""


class NeedsExact(Exception):
    """A call has values that a fast form cannot take. It has changed no state."""


def check(limit: Limit, base: np.ndarray) -> None:
    """`base` holds the values of the tensor under `limit.values`."""
    tensor = limit.values
    values = base if tensor.whole else tensor.layout.of(np.ascontiguousarray(base))
    if limit.rising:
        return _check_rising(limit, values.ravel().tolist())
    if tensor.dtype != "i32":
        values = values.astype(np.float64)
        if (broken := values[np.floor(values) != values]).size:
            raise _refusal(limit, broken[0])
    if values.size <= FEW:
        few = values.ravel().tolist()
        low, high = min(few), max(few)
        doubtful = limit.distinct and len(set(few)) < len(few)
    else:
        low, high, doubtful = values.min(), values.max(), limit.distinct
    if low < limit.start or high >= limit.stop:
        raise _refusal(limit, low if low < limit.start else high)
    if doubtful:
        lists = np.sort(values.reshape(-1, math.prod(tensor.shape[-limit.axes :])))
        repeated = lists[:, 1:][lists[:, 1:] == lists[:, :-1]]
        if repeated.size:
            raise ShapeError(f"{limit.what} must be distinct; got {repeated[0]} twice")


def _check_rising(limit: Limit, values: list[int]) -> None:
    wanted = f"{limit.what} must rise from {limit.start} to {limit.stop - 1}"
    if (values[0], values[-1]) != (limit.start, limit.stop - 1):
        raise ShapeError(f"{wanted}; they go from {values[0]} to {values[-1]}")
    if values != sorted(values):
        before, after = next(pair for pair in itertools.pairwise(values) if pair[0] > pair[1])
        raise ShapeError(f"{wanted}; got {after} after {before}")


def _refusal(limit: Limit, value: float) -> Exception:
    if limit.assumed:
        return NeedsExact(limit.what)
    if limit.fault:
        return ShapeError(f"{limit.what}: {limit.fault.format(value)}")
    return ShapeError(f"{limit.what} must be from {limit.start} to {limit.stop - 1}; got {value}")
