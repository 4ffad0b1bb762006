"""The cases of ramps, margins, triangles, patches and sliding windows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import ggpy as gg
from ggpy.graph.op import OPS
from ggpy_tools.conformance import values
from ggpy_tools.conformance.case import Case, call, graph
from ggpy_tools.conformance.cases.recurrence import RAGGED, RAGGED_AXES, ragged
from ggpy_tools.conformance.operands import Data, indices, weights
from ggpy_tools.conformance.sizes.axis import HIDDEN, VOCABULARIES, Axis
from ggpy_tools.conformance.sizes.family import Family, family
from ggpy_tools.conformance.sizes.inferred import SPARSE, inferred, resizing

VIEWS = ["misaligned", "transposed"]


def cases() -> Iterator[Case]:
    yield from _ramps()
    yield from _margins()
    yield from _triangles()
    yield from _patches()
    yield from _windows()
    yield from _convolutions()


def _ramps() -> Iterator[Case]:
    for start, stop, step in [(0, 37, 1), (5, -69, -2), (3, 3, 1)]:
        for dtype in ("f32", "i32"):
            yield call(gg.arange, start=start, stop=stop, step=step, dtype=dtype)
    for end in (2.2, 2000):  # a step that is added up drifts
        yield call(gg.arange, start=-1.5, stop=end, step=0.1)
    for shape, value in product([(37,), (2, 3, 37), (0, 37)], [0.0, -2.3, -np.inf]):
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
    for at, lengths in enumerate([*RAGGED, (0, 1, 2, 3, 4, 5)]):
        for taps in (1, 4) if at % 2 else (2, 4):
            sx = Data((1, 37, sum(lengths)), view="dense" if at == 4 else "transposed")
            given = {"sx": sx, "c": weights((37, taps))}
            given |= ragged(lengths, 37, taps - 1, pooled=at % 3 != 1)
            yield call(gg.ssm_conv, **given)
            if taps > 1:
                yield graph(OPS["SSM_CONV_STATE"], _new_state, **given)


def _sparse(**usual: int) -> dict[str, Axis]:
    return {name: Axis(size, SPARSE) for name, size in usual.items()}


def families() -> Iterator[Family]:
    for turn, dtype in enumerate(("f32", "i32")):
        yield family(partial(_ramp, dtype), turn, width=Axis(37, 6, models=VOCABULARIES))
    yield resizing(
        call(gg.fill, x=(4, 2, 3, 37), value=-2.3), **_sparse(outer=4, batch=2, rows=3, width=37)
    )
    for circular in (False, True):
        make = partial(_padded, circular)
        yield family(make, circular, **_sparse(outer=1, batch=2, rows=3, width=37))
        yield family(partial(make, 1, 2, 3, 37), circular, **_sparse(before=2, after=1))
    yield inferred(call(gg.diag, x=Data((2, 1, 37))), 6)
    for turn, part in enumerate(("upper_diag", "upper", "lower_diag", "lower")):
        square = inferred(call(gg.tri, x=Data((5, 37)), part=part), SPARSE, turn, not turn)
        yield replace(square, also=[{"rows": 300 + turn, "width": 513}])
    yield family(_patched, **_sparse(outer=1, batch=2, rows=3, width=37))
    x, ids = Data((3, 4, 37)), indices((3, 4), values.below(8))
    seed = call(gg.add_id, x=x, table=weights((8, 37)), ids=ids)
    axes = _sparse(tokens=3, chosen=4, width=37)
    yield resizing(seed, experts=Axis(8, SPARSE, always=(512,)), **axes)
    image = _sparse(batch=2, channels=3, rows=9, width=11)
    window = {"taps": Axis(3, 6, most=129), "stride": Axis(2, SPARSE, most=9)}
    photo = {"batch": 1, "rows": 112, "width": 112}
    yield family(
        partial(_columns, True),
        0,
        [{"batch": 1, "rows": 16, "width": 16, "taps": 14, "stride": 14}],
        **image,
        **window,
    )
    yield family(partial(_columns, False), 1, **{**image, "rows": Axis(1, 0)}, **window)
    for turn, mode in enumerate(("max", "avg")):
        yield family(partial(_pooled, mode), turn, [photo], **image, **window)
    for turn, kept in enumerate(("none", "own", "pooled", "new_state")):
        yield family(
            partial(_convolved, kept),
            turn,
            [{"sequences": 300, "width": 300}, {"tokens": 300, "width": 300}],
            **_sparse(sequences=2, tokens=5),
            width=Axis(37, SPARSE, models=HIDDEN),
            taps=Axis(4, 4, most=33),
            pool=Axis(3, SPARSE * (turn > 1)),
        )
    for new_state in (False, True):
        yield family(partial(_ragged_convolved, new_state), new_state, **RAGGED_AXES)


def _ramp(dtype: str, width: int) -> Case:
    return call(gg.arange, start=-3, stop=2 * width - 3, step=2, dtype=dtype)


def _padded(circular: bool, outer: int, batch: int, rows: int, width: int, **margins: int) -> Case:
    """Without `margins`, the sizes are the result's. A circular margin needs an axis as long."""
    widths = [(0, int(batch > 1)), (int(rows > 1), 0), (width // 4, width // 8)]
    if margins:
        widths[-1] = margins["before"], margins["after"]
        width = max(width, max(widths[-1]) * circular) + sum(widths[-1])
    shape = (size - sum(pair) for size, pair in zip((batch, rows, width), widths))
    return call(gg.pad, x=Data((outer, *shape)), widths=widths, value=-7.0, circular=circular)


def _patched(outer: int, batch: int, rows: int, width: int) -> Case:
    """The patch is most of each axis, or only its end, which in the longest lies past 16 bits."""
    top, left = (size // 3 if batch % 2 else size * 199 // 200 for size in (rows, width))
    b = Data((outer, batch, rows - top, width - left))
    return call(gg.set, a=Data((outer, batch, rows, width)), b=b, index=np.s_[..., top:, left:])


def _columns(
    is_2d: bool, batch: int, channels: int, rows: int, width: int, taps: int, stride: int
) -> Case:
    """`rows` and `width` are those of the result."""
    kernel = weights((1, channels, *[min(taps, 14)] * is_2d, taps), "f16")
    down = stride if taps == stride else 1
    height = [(rows - 1) * down + kernel.shape[2]] * is_2d
    x = Data((batch, channels, *height, max((width - 1) * stride + taps - 2, 1)))
    return call(gg.im2col, kernel=kernel, x=x, s0=stride, s1=down, p0=1, is_2d=is_2d)


def _pooled(
    mode: str, batch: int, channels: int, rows: int, width: int, taps: int, stride: int
) -> Case:
    x = Data((batch, channels, rows + 1, (width - 1) * stride + taps - taps // 2 * 2 or 1))
    return call(gg.pool_2d, x=x, mode=mode, k0=taps, k1=2, s0=stride, s1=1, p0=taps // 2)


def _ragged_convolved(new_state: bool, sequences: int, tokens: int) -> Case:
    given = {"sx": Data((1, 37, tokens), view="transposed"), "c": weights((37, 4))}
    given["state"] = Data((sequences, 37, 3), role="state")
    given["offsets"] = indices((sequences + 1,), values.uneven_offsets(tokens))
    if new_state:
        return graph(OPS["SSM_CONV_STATE"], _new_state, **given)
    return call(gg.ssm_conv, **given)


def _convolved(kept: str, sequences: int, tokens: int, width: int, taps: int, pool: int) -> Case:
    taps += kept == "new_state"  # whose result has a column for each tap but the last
    c = weights((width, taps))
    if kept == "none":
        return call(gg.ssm_conv, sx=Data((sequences, width, taps - 1 + tokens)), c=c)
    given = {"sx": Data((sequences, width, tokens), view="transposed"), "c": c}
    slots = sequences if kept == "own" else sequences + pool
    given["state"] = Data((slots, width, max(taps - 1, 0)), role="state")
    if kept != "own":
        given["slots"] = indices((sequences,), values.distinct(slots))
        given["lengths"] = indices((sequences,), values.below(tokens + 1))
    if kept == "new_state":
        return graph(OPS["SSM_CONV_STATE"], _new_state, **given)
    return call(gg.ssm_conv, **given)
