"""The cases of ramps, margins, triangles, patches and sliding windows."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

import ggpy as gg
from ggpy.graph.op import OPS
from ggpy_tools.conformance import values
from ggpy_tools.conformance.case import Case, call, graph
from ggpy_tools.conformance.operands import Data, indices, weights

VIEWS = ["misaligned", "transposed"]


def cases() -> Iterator[Case]:
    yield from _ramps()
    yield from _margins()
    yield from _triangles()
    yield from _patches()
    yield from _windows()
    yield from _convolutions()


def _ramps() -> Iterator[Case]:
    for start, stop, step in [(0, 37, 1), (5, -69, -2), (3, 3, 1), (0, 70_001, 1)]:
        for dtype in ("f32", "i32"):
            yield call(gg.arange, start=start, stop=stop, step=step, dtype=dtype)
    yield call(gg.arange, start=-1.5, stop=2.2, step=0.1)
    for shape, value in product([(37,), (2, 3, 37), (0, 37)], [0.0, -2.5, -np.inf]):
        yield call(gg.fill, x=shape, value=value)
        yield call(gg.fill, x=Data(shape, values=values.SPECIAL), value=value)


def _margins() -> Iterator[Case]:
    margins = [[3], [(1, 2)], [(2, 0), 0], [(1, 1), (0, 3), (4, 5)]]
    for widths, circular, count in product(margins, [False, True], [(), (3,)]):
        yield call(gg.pad, x=Data((*count, 2, 3, 37)), widths=widths, circular=circular)
    for dtype, view in product(["f32", "f16", "i32"], VIEWS):
        yield call(gg.pad, x=Data((3, 37), dtype, values.INTEGERS, view), widths=[1, 2], value=-7)
    yield call(gg.pad, x=Data((3, 37), values=values.SPECIAL), widths=[1, 2], value=-np.inf)
    yield call(gg.pad, x=Data((0, 37)), widths=[1, 2])


def _triangles() -> Iterator[Case]:
    # What is left out must be overwritten, since a NaN times 0 would stay.
    for size, batch, drawn in product([1, 37, 64], [(), (2, 3)], [values.NORMAL, values.SPECIAL]):
        yield call(gg.diag, x=Data((*batch, 1, size), values=drawn))
    yield call(gg.diag, x=Data((37,), "f16", view="stepped"))
    for part in ("upper_diag", "upper", "lower_diag", "lower"):
        for shape in [(37, 37), (2, 3, 37, 37), (5, 37), (64, 37), (0, 37)]:
            for drawn in (values.NORMAL, values.SPECIAL):
                yield call(gg.tri, x=Data(shape, values=drawn), part=part)
        yield call(gg.tri, x=Data((37, 37), "f16", view="transposed"), part=part)


def _patches() -> Iterator[Case]:
    at = np.s_
    places: list[Any] = [
        at[1],
        at[:, 1:3],
        at[..., 5:20],
        at[::2, :, 30:2:-3],
        at[2, 3, 36],
        at[...],
        at[:0],
    ]
    for index, dtype in product(places, ["f32", "f16", "i32"]):
        a, shape = Data((3, 4, 37), dtype, values.INTEGERS), np.empty((3, 4, 37))[index].shape
        yield call(gg.set, a=a, b=Data(shape, dtype, values.INTEGERS), index=index)
    for view in VIEWS:
        yield call(gg.set, a=Data((4, 37), view=view), b=Data((37,)), index=at[1:3])
    yield call(gg.set, a=Data((4, 37), role="state"), b=Data((37,)), index=2)
    for tokens, chosen, width in product([0, 1, 33], [1, 4], [37, 256]):
        ids = indices((tokens, chosen), values.below(8))
        for dtype in ("f32", "f16"):
            x, table = Data((tokens, chosen, width)), weights((8, width), dtype)
            yield call(gg.add_id, x=x, table=table, ids=ids)
    x, ids = Data((3, 4, 37), view="permuted"), indices((3, 4), values.below(8), "padded")
    yield call(gg.add_id, x=x, table=weights((8, 37)), ids=ids)


def _windows() -> Iterator[Case]:
    for (stride, padding, dilation), batch in product([(1, 0, 1), (2, 1, 1), (1, 3, 2)], [1, 3]):
        along = {"s0": stride, "p0": padding, "d0": dilation}
        kernel, x = weights((4, 3, 3, 2), "f16"), Data((batch, 3, 9, 11))
        yield call(gg.im2col, kernel=kernel, x=x, **along, s1=2, p1=1)
        yield call(gg.im2col, kernel=kernel, x=x, **along, d1=2, dtype="f16")
        kernel, x = weights((4, 5, 3), "f16"), Data((batch, 5, 37))
        yield call(gg.im2col, kernel=kernel, x=x, **along, is_2d=False)
    yield call(gg.im2col, kernel=weights((4, 3, 3, 2)), x=Data((2, 3, 9, 11), view="transposed"))
    windows = [(2, 2, 2, 2, 0, 0), (3, 2, 1, 2, 1, 0), (3, 3, 2, 1, 1, 1), (11, 9, 1, 1, 0, 0)]
    for mode, window in product(["max", "avg"], windows):
        sizes = dict(zip(["k0", "k1", "s0", "s1", "p0", "p1"], window))
        # Where all is negative, padding with zeros would win the maximum.
        for outer, drawn in product([(4,), (2, 3)], [values.POSITIVE, values.normal(mean=-9)]):
            yield call(gg.pool_2d, x=Data((*outer, 9, 11), values=drawn), mode=mode, **sizes)


def _new_state(**arguments: gg.Tensor) -> gg.Tensor:
    return gg.ssm_conv(**arguments)[1]


def _convolutions() -> Iterator[Case]:
    for sequences, tokens, taps in product([1, 3], [0, 1, 2, 9, 64], [1, 2, 4]):
        c = weights((37, taps))
        yield call(gg.ssm_conv, sx=Data((sequences, 37, taps - 1 + tokens)), c=c)
        if taps == 1:
            continue
        given = {"sx": Data((sequences, 37, tokens), view="transposed"), "c": c}
        own = {"state": Data((sequences, 37, taps - 1), role="state")}
        pooled = {
            "state": Data((5, 37, taps - 1), role="state"),
            "slots": indices((sequences,), values.distinct(5)),
            "lengths": indices((sequences,), values.below(tokens + 1)),
        }
        for kept in (own, pooled):
            yield call(gg.ssm_conv, **given, **kept)
            if tokens and taps == 4:
                yield graph(OPS["SSM_CONV_STATE"], _new_state, **given, **kept)
