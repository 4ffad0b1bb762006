"""Sizes at which a device's own limits show."""

import numpy as np
import pytest

import ggpy as gg
from ggpy_cpu import CpuBackend
from ggpy_cpu.runtime import cores
from tests import graphs
from tests.graphs import Inputs, compile_on
from tests.measures import nmse
from tests.weights import random_weight


def test_more_rows_than_a_grid_has_blocks(backend):
    inputs = Inputs()
    (x, xs), (y, ys) = inputs(70_000, 64), inputs(64)
    plan = compile_on(backend, gg.rms_norm(x, 1e-5) + y, fuse=False)
    assert np.abs(inputs.run(plan) - (graphs.rms_norm(xs, 1e-5) + ys)).max() < 1e-5


def test_a_tensor_past_two_gibibytes_is_addressed_rightly_or_refused(tuned_backend):
    """Only the rows that are written take memory on the host."""
    rows, width = 2**19 + 8, 1024
    pool, ids = gg.state(np.broadcast_to(np.float32(0), (rows, width))), gg.input("ids", 1, "i32")
    written = gg.set_rows(pool, gg.input("x", (1, width)), ids)
    try:
        plan = compile_on(tuned_backend, gg.get_rows(written, ids), updates={pool: written})
    except gg.BackendError as error:
        assert tuned_backend == "vulkan"
        assert "out of memory: 2,147,5" in str(error)
        return
    assert (plan(ids=[rows - 1], x=np.full((1, width), 3)) == 3).all()
    assert [pool.read((row, 0)) for row in (7, -2, -1)] == [0, 0, 3]


def test_weights_larger_than_a_storage_buffers_range(tuned_backend):
    inputs, rows = Inputs(), 2**15 + 64  # 128 MiB and a little
    values = np.zeros((rows, 1024), np.float32)
    values[-100:] = inputs.rng.standard_normal((100, 1024))
    values.flags.writeable = False
    w, (x, xs) = gg.const(values), inputs(1, 1024)
    plan = compile_on(tuned_backend, [gg.mul_mat(w, x), gg.get_rows(w, inputs.of([rows - 1]))])
    product, row = inputs.run(plan)
    assert not product[:, :-100].any()
    assert nmse(product[:, -100:], xs @ values[-100:].T) < 1e-12
    assert (row == values[-1]).all()


@pytest.mark.parametrize("dtype", ["q4_0", "q8_0"])
def test_short_quantised_rows(backend, dtype):
    inputs, products, expected = Inputs(), [], []
    for k in (32, 96, 576):
        (w, ws), (x, xs) = random_weight(inputs.rng, dtype, (9, k)), inputs(1, k)
        products.append(gg.mul_mat(w, x))
        expected.append(xs @ ws.T)
    actual = inputs.run(compile_on(backend, products, precision="fast"))
    assert max(map(nmse, actual, expected)) < 5e-4


def test_more_threads_than_heads(need, monkeypatch):
    monkeypatch.setattr(cores, "logical_cores", lambda: 8)
    inputs = Inputs()
    tensors, values = zip(*(inputs(1, 200, 2, 64, scale=0.1) for _ in range(6)))
    (state, start), (w, ws) = inputs(1, 2, 64, 64), inputs(512, 128)
    out, _ = gg.rwkv_wkv7(*tensors, state)
    # The matmul has work for all eight, so they all meet the recurrence.
    plan = compile_on(CpuBackend(need("cpu")), gg.mul_mat(w, out.reshape(200, 128)), threads=8)
    assert graphs.threads_of(lambda: inputs.run(plan)) == 8
    expected, _ = graphs.wkv7(*(x[0] for x in values), start[0])
    assert nmse(inputs.run(plan), expected.reshape(200, 128) @ ws.T) < 1e-11
