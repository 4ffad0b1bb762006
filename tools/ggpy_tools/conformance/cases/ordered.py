"""The cases of sorting, and of the ops in which each result needs the one before."""

from collections.abc import Iterator
from itertools import product

import numpy as np

import ggpy as gg
from ggpy.graph.layout import Shape
from ggpy_tools.conformance import values
from ggpy_tools.conformance.case import Case, call
from ggpy_tools.conformance.operands import Data

KEYS = [values.NORMAL, values.TIES, values.SPECIAL]


def _well_conditioned(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    size = shape[-1]
    return np.where(np.eye(size), rng.uniform(1, 2, shape), rng.standard_normal(shape) / size)


def _rows() -> Iterator[Data]:
    for width, count, drawn in product([1, 5, 64, 257], [(), (2, 9)], KEYS):
        yield Data((*count, width), values=drawn)
    yield Data((3, 64), "f16", view="transposed")
    yield Data((0, 64))
    yield Data((2, 2049))


def cases() -> Iterator[Case]:
    vocabulary = Data((1, 50_001))
    for x in [*_rows(), vocabulary]:
        yield call(gg.argmax, x=x)
        for order in ("asc", "desc"):
            yield call(gg.argsort, x=x, order=order)
        for k in sorted({1, min(8, x.shape[-1])}):
            yield call(gg.top_k, x=x, k=k)
    yield call(gg.top_k, x=Data((3, 64)), k=64)
    yield call(gg.argmax, x=Data((70_000, 5)))
    yield from _scans()


def _scans() -> Iterator[Case]:
    for width, outer in product([1, 5, 64, 1025], [(), (0,), (3,), (2, 17)]):
        for drawn in (values.NORMAL, values.POSITIVE):
            yield call(gg.cumsum, x=Data((*outer, width), values=drawn))
    yield call(gg.cumsum, x=Data((3, 64), "f16", view="transposed"))
    yield call(gg.cumsum, x=Data((9, 5), values=values.SPECIAL))
    diagonal = values.Values("well_conditioned", _well_conditioned)
    for (size, count), batch in product([(1, 3), (5, 1), (5, 37), (16, 16)], [(), (2, 3)]):
        a = Data((*batch, size, size), values=diagonal)
        yield call(gg.solve_tri, a=a, b=Data((*batch, size, count)))
    a = Data((5, 5), values=diagonal)
    for left, lower, uni in product([True, False], repeat=3):
        b = Data((2, 5, 37) if left else (2, 37, 5))
        yield call(gg.solve_tri, a=a, b=b, left=left, lower=lower, uni=uni)
    yield call(gg.solve_tri, a=Data((2, 64, 64), values=diagonal), b=Data((2, 64, 64)))
