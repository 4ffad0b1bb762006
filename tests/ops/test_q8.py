"""`quantize_q8` and `dequantize_q8`, against gguf's Q8_0."""

import gguf
import numpy as np
import pytest

import ggpy as gg
from tests.graphs import compile_on

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def test_rows_round_as_in_ggufs_q8_0_and_come_back(backend):
    values = np.random.default_rng(0).standard_normal((6, 96), np.float32)
    values *= np.float32([[1], [1e-3], [1e5], [0], [1e-42], [1]])
    values[5] = np.arange(96) - 47.5  # ties, which go away from zero
    values[5, ::32] = -127
    with np.errstate(all="ignore"):
        blocks = gguf.quantize(values, Q8_0)
    parts = gg.quantize_q8(gg.input("x", values.shape))
    quants, scales, back = compile_on(backend, [*parts, gg.dequantize_q8(*parts)])(x=values)
    fields, normal = blocks.reshape(6, 3, 34), np.r_[:4, 5]
    assert scales.tobytes() == fields[..., :2].tobytes()
    assert quants[normal].tobytes() == fields[normal, :, 2:].tobytes()
    np.testing.assert_array_equal(back, gguf.dequantize(blocks, Q8_0))


def test_a_block_that_q8_cannot_hold_gets_a_nan_scale(backend):
    values = np.ones((5, 8), np.float32)
    values[:, 5] = np.nan, np.inf, -np.inf, 127 * 65530, 127 * 65500
    _, scales = gg.quantize_q8(gg.input("x", values.shape), block=4)
    found = compile_on(backend, scales)(x=values)
    np.testing.assert_array_equal(found[:, 1], [np.nan] * 4 + [65504])
    assert (found[:, 0] == np.float16(1 / 127)).all()


def test_quantising_and_storing_rows_takes_two_kernels():
    pools = gg.state(np.zeros((64, 64), np.int32)), gg.state(np.zeros((64, 8), np.float16))
    parts, ids = gg.quantize_q8(gg.input("x", (5, 2, 128))), gg.input("ids", 5, "i32")
    updates = {x: gg.set_rows(x, rows.reshape(5, -1), ids) for x, rows in zip(pools, parts)}
    assert len(gg.compile([], "cpu", updates=updates).steps) <= 2


def test_operands_that_are_not_q8_are_refused():
    x, words, scales = (gg.input(t, (2, 12), t) for t in ("f32", "i32", "f16"))
    with pytest.raises(gg.ShapeError, match="divide the rows"):
        gg.quantize_q8(x)
    with pytest.raises(gg.ShapeError, match="must be i32 and scales f16"):
        gg.dequantize_q8(words, x)
    with pytest.raises(gg.ShapeError, match="one scale for each"):
        gg.dequantize_q8(words, scales[:, :5])
