"""The cases of sorting, and of the ops in which each result needs the one before."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np

import ggpy as gg
from ggpy.graph.layout import Shape
from ggpy_tools.conformance import values
from ggpy_tools.conformance.case import Case, call
from ggpy_tools.conformance.cases.rows import in_each
from ggpy_tools.conformance.operands import Data
from ggpy_tools.conformance.sizes.axis import VOCABULARIES, Axis
from ggpy_tools.conformance.sizes.family import Family, family
from ggpy_tools.conformance.sizes.inferred import SPARSE, resizing

KEYS = [values.NORMAL, values.TIES, values.SPECIAL]


def _well_conditioned(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    size = shape[-1]
    return np.where(np.eye(size), rng.uniform(1, 2, shape), rng.standard_normal(shape) / size)


WELL_CONDITIONED = values.Values("well_conditioned", _well_conditioned)


def _rows() -> Iterator[Data]:
    for width, count, drawn in product([1, 5, 64, 257], [(), (2, 9)], KEYS):
        yield Data((*count, width), values=drawn)
    yield Data((3, 64), "f16", view="transposed")
    for dtype in ("f16", "bf16"):  # read as the other type, only a NaN would change its place
        yield Data((9, 64), dtype, values.SPECIAL)
    yield Data((0, 64))


def cases() -> Iterator[Case]:
    for x in _rows():
        yield call(gg.argmax, x=x)
        for order in ("asc", "desc"):
            yield call(gg.argsort, x=x, order=order)
        for k in sorted({1, min(8, x.shape[-1])}):
            yield call(gg.top_k, x=x, k=k)
    for width in (*range(2, 10), 64):  # the whole row
        yield call(gg.top_k, x=Data((3, width)), k=width)
    yield from _scans()


def _scans() -> Iterator[Case]:
    for width, outer in product([1, 5, 64, 1025], [(), (0,), (3,), (2, 17)]):
        for drawn in (values.NORMAL, values.POSITIVE):
            yield call(gg.cumsum, x=Data((*outer, width), values=drawn))
    yield call(gg.cumsum, x=Data((3, 64), "f16", view="transposed"))
    yield call(gg.cumsum, x=Data((9, 5), values=values.SPECIAL))
    for (size, count), batch in product([(1, 3), (5, 1), (5, 37), (16, 16)], [(), (2, 3)]):
        a = Data((*batch, size, size), values=WELL_CONDITIONED)
        yield call(gg.solve_tri, a=a, b=Data((*batch, size, count)))
    a = Data((5, 5), values=WELL_CONDITIONED)
    for left, lower, uni in product([True, False], repeat=3):
        b = Data((2, 5, 37) if left else (2, 37, 5))
        yield call(gg.solve_tri, a=a, b=b, left=left, lower=lower, uni=uni)
    yield call(gg.solve_tri, a=Data((2, 64, 64), values=WELL_CONDITIONED), b=Data((2, 64, 64)))


def families() -> Iterator[Family]:
    x, keys = Data((3, 64)), (values.NORMAL, values.TIES)
    yield from in_each(call(gg.argmax, x=x), 0, *keys, values.LATE_OUTLIERS)
    for turn, order in enumerate(("asc", "desc")):
        yield from in_each(call(gg.argsort, x=x, order=order), 2 * turn, *keys)
    for turn, drawn in enumerate((*keys, values.LATE_OUTLIERS)):
        yield family(
            partial(_top_k, drawn),
            turn,
            [{"k": 40, "width": 151_936}, {"k": 8, "width": 512, "rows": 1025}],
            batch=Axis(1, 0 if turn else SPARSE),
            rows=Axis(3, SPARSE),
            width=Axis(64, 3, models=VOCABULARIES),
            k=Axis(5, 6),
        )
    positive = (values.POSITIVE, values.late_outliers(values.POSITIVE))
    yield from in_each(call(gg.cumsum, x=x), 1, *positive)
    seed = call(gg.solve_tri, a=Data((2, 5, 5), values=WELL_CONDITIONED), b=Data((2, 5, 37)))
    yield resizing(
        seed, batch=Axis(2, 4), rows=Axis(5, 2, most=1025), width=Axis(37, 4), outer=Axis(1, SPARSE)
    )


def _top_k(drawn: values.Values, batch: int, rows: int, width: int, k: int) -> Case:
    """A `k` above the width is there to be crossed, and the rows grow to hold it."""
    shape = (batch, rows, width if k <= width else k + width)
    return call(gg.top_k, x=Data(shape[batch == 1 :], values=drawn), k=k)
