"""The cases of the matrix products."""

from collections.abc import Iterator
from itertools import product

import ggpy as gg
from ggpy.graph import dtypes
from ggpy_tools.conformance import values
from ggpy_tools.conformance.case import Case, call
from ggpy_tools.conformance.operands import Data, indices, views_of, weights

WEIGHT_TYPES = [dtype for dtype in dtypes.BLOCKS if dtype != "i32"]
ROWS = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33, 64, 131]
"""Backends have one kernel for a few rows and another for many, each with its remainders."""


def cases() -> Iterator[Case]:
    for case in (*_mul_mat(), *_mul_mat_id(), *_out_prod()):
        yield from (case, case.exact())
    yield from _sizes()


def _mul_mat() -> Iterator[Case]:
    for dtype in WEIGHT_TYPES:
        w = weights((67, 512), dtype)
        for count in ROWS:
            yield call(gg.mul_mat, w=w, x=Data((count, 512)))
        for count, drawn in product([2, 17], [values.ROWS_APART, values.ZEROS, values.POSITIVE]):
            yield call(gg.mul_mat, w=w, x=Data((count, 512), values=drawn))
    for count in (1, 5, 33):
        for dtype, k in product(["q4_0", "q8_0"], [32, 96, 576]):
            yield call(gg.mul_mat, w=weights((64, k), dtype), x=Data((count, k)))
        for dtype, k in product(["f32", "f16"], [1, 37, 100]):
            yield call(gg.mul_mat, w=weights((40, k), dtype), x=Data((count, k)))
        # Activations past the largest f16, whose products are finite all the same.
        w = weights((67, 512), "f16", values.normal(1e-3))
        yield call(gg.mul_mat, w=w, x=Data((count, 512), values=values.normal(7e4)))
    for count, dtype in product([1, 19], ["f32", "f16", "q8_0"]):
        for own, batch in [((3,), (3,)), ((2, 1), (2, 3)), ((2, 2), (2, 6)), ((), (2, 3))]:
            yield call(gg.mul_mat, w=weights((*own, 24, 64), dtype), x=Data((*batch, count, 64)))


def _mul_mat_id() -> Iterator[Case]:
    for dtype, tokens in product(["f32", "f16", "q4_0", "q8_0", "q4_k", "mxfp4"], [1, 3, 33]):
        experts, ids = weights((8, 67, 256), dtype), indices((tokens, 2), values.distinct(8))
        for rows in (1, 2):
            yield call(gg.mul_mat_id, experts=experts, x=Data((tokens, rows, 256)), ids=ids)
    experts = weights((8, 67, 256), "f16")
    for tokens in (0, 1, 33):
        # The first of a sorted row, as a router takes them; and every token to one expert.
        for ids in [indices((tokens, 4), values.below(stop), "padded") for stop in (8, 1)]:
            yield call(gg.mul_mat_id, experts=experts, x=Data((tokens, 2, 256)), ids=ids)


def _out_prod() -> Iterator[Case]:
    for k, count, dtype in product([1, 37], [1, 5, 33], ["f32", "f16"]):
        yield call(gg.out_prod, a=Data((k, 40), dtype), b=Data((k, count)))
    for own, view in product([(2, 1), (2, 2), (2, 4)], ["dense", "transposed"]):
        yield call(gg.out_prod, a=Data((*own, 37, 40)), b=Data((2, 4, 37, 5), view=view))
    yield call(gg.out_prod, a=weights((37, 64), "q8_0"), b=Data((37, 5)))


def _sizes() -> Iterator[Case]:
    """Views, computed weights, and extreme sizes."""
    for count, view in product([1, 19], views_of((2, 3, 64))):
        yield call(gg.mul_mat, w=weights((24, 64), "f16"), x=Data((2, count, 64), view=view))
        yield call(gg.mul_mat, w=Data((2, 24, 64), view=view), x=Data((2, count, 64)))
    for count in (1, 19):
        yield call(gg.mul_mat, w=weights((24, 64), "q4_0", view="packed"), x=Data((count, 64)))
        yield call(gg.mul_mat, w=Data((24, 64), "f16"), x=Data((count, 64), "f16"))
        # Few results must not cancel, or their rounding could not be judged.
        w, x = weights((1, 64), "f16", values.POSITIVE), Data((count, 64), values=values.POSITIVE)
        yield call(gg.mul_mat, w=w, x=x)
    for count, dtype in product([1, 40], ["f16", "q4_0", "q6_k"]):
        for shape in [(32, 11008), (4099, 256)]:
            yield call(gg.mul_mat, w=weights(shape, dtype), x=Data((count, shape[1])))
    for w_shape, x_shape in [((24, 64), (64,)), ((24, 64), (0, 64)), ((0, 64), (3, 64))]:
        yield call(gg.mul_mat, w=weights(w_shape), x=Data(x_shape))
    yield call(gg.mul_mat, w=weights((24, 0)), x=Data((3, 0)))
    yield call(gg.mul_mat, w=weights((8, 32), "f16"), x=Data((70_000, 32)))
    yield call(gg.mul_mat, w=weights((70_000, 32), "q8_0"), x=Data((1, 32)))
    for dtype in ("f16", "q8_0"):
        yield call(gg.mul_mat, w=weights((256, 1024), dtype), x=Data((512, 1024)))
