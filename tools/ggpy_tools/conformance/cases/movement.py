"""The cases of the ops that move values."""

from collections.abc import Iterator
from itertools import product

import ggpy as gg
from ggpy.graph import dtypes
from ggpy_tools.conformance import values
from ggpy_tools.conformance.case import Case, call
from ggpy_tools.conformance.operands import Data, indices, views_of, weights


def cases() -> Iterator[Case]:
    yield from _get_rows()
    yield from _set_rows()
    yield from _concat()
    yield from _repeat()


def _get_rows() -> Iterator[Case]:
    for dtype, block in dtypes.BLOCKS.items():
        drawn = values.INTEGERS if dtype == "i32" else values.NORMAL
        widths = {1: [37, 256], 32: [32, 576], 256: [256, 768]}[block.values]
        for width, shape in product(widths, [(1,), (7,), (3, 5)]):
            table = weights((11, width), dtype, drawn)
            yield call(gg.get_rows, table=table, ids=indices(shape, values.below(11)))
    for dtype in ("f32", "f16", "q8_0"):
        ids = indices((2, 3, 4), values.below(5))
        yield call(gg.get_rows, table=weights((2, 3, 5, 64), dtype), ids=ids)
        table = weights((5, 64), dtype, view="packed")
        yield call(gg.get_rows, table=table, ids=indices((9,), values.below(5), "stepped"))
    for view in views_of((11, 37)):
        yield call(
            gg.get_rows, table=Data((11, 37), view=view), ids=indices((7,), values.below(11))
        )
    for count, stop in [(0, 11), (70_000, 11), (7, 70_000)]:
        yield call(gg.get_rows, table=Data((stop, 37)), ids=indices((count,), values.below(stop)))


def _set_rows() -> Iterator[Case]:
    for dtype, role, width in product(["f32", "f16", "bf16"], ["input", "state"], [37, 256]):
        table = Data((40, width), dtype, role=role)
        for count, drawn in product([0, 1, 7, 40], [values.NORMAL, values.EXTREME]):
            rows, ids = Data((count, width), values=drawn), indices((count,), values.distinct(40))
            yield call(gg.set_rows, table=table, rows=rows, ids=ids)
    ids = indices((3, 4), values.distinct(9))
    for dtype, view in product(["f32", "f16"], ["dense", "misaligned", "permuted"]):
        table, rows = Data((3, 9, 37), dtype, role="state"), Data((3, 4, 37), view=view)
        yield call(gg.set_rows, table=table, rows=rows, ids=ids)
    table, rows = (Data((3, count, 37), "i32", values.INTEGERS) for count in (9, 4))
    yield call(gg.set_rows, table=table, rows=rows, ids=ids)


def _concat() -> Iterator[Case]:
    shape = (2, 3, 4, 37)
    for axis, dtype, size in product(range(4), ["f32", "f16", "i32"], [0, 1, 5]):
        other = (*shape[:axis], size, *shape[axis + 1 :])
        a, b = (Data(each, dtype, values.INTEGERS) for each in (shape, other))
        yield call(gg.concat, a=a, b=b, axis=axis)
    for axis, view in product([1, 3], ["misaligned", "transposed", "permuted"]):
        yield call(gg.concat, a=Data(shape, view=view), b=Data(shape, "f16"), axis=axis)
    for count in (1, 3, 64):
        special = Data((count, 256), values=values.SPECIAL)
        yield call(gg.concat, a=Data((1, 256)), b=special, axis=0)


def _repeat() -> Iterator[Case]:
    shape = (2, 3, 4, 37)
    tilings = [(1, 1, 1, 1), (2, 1, 1, 1), (1, 3, 1, 1), (1, 1, 2, 1), (1, 1, 1, 2), (2, 2, 3, 2)]
    for times, dtype in product(tilings, ["f32", "f16", "i32"]):
        tiled = tuple(size * count for size, count in zip(shape, times))
        yield call(gg.repeat, x=Data(shape, dtype, values.INTEGERS), shape=tiled)
    for tile, count in product([(), (37,), (1, 37), (3, 1)], [0, 3, 66]):
        yield call(gg.repeat, x=Data(tile), shape=(count, 37))
    for view in views_of((3, 37)):
        yield call(gg.repeat, x=Data((3, 37), view=view), shape=(2, 6, 74))
