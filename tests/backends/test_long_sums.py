"""A running sum of equal f32 values drifts, by a percent after a million of them."""

import numpy as np
import pytest

import ggpy as gg
from tests.graphs import Inputs, compile_on
from tests.measures import nmse
from tests.weights import random_weight

K = 70_000


@pytest.mark.parametrize(("rows", "k"), [(1, 3_000_001), (9, 300_000)])
def test_a_deep_matmul_does_not_drift(backend, rows, k):
    w, x = np.full((2, k), 0.1, np.float32), np.ones((rows, k), np.float32)
    actual = compile_on(backend, gg.mul_mat(gg.state(w), gg.state(x)))()
    np.testing.assert_allclose(actual, x @ w.T.astype(np.float64), rtol=1e-4)


@pytest.mark.parametrize(
    ("w", "x"),
    [((3, K), (K,)), ((3, K), (2, 2, K)), ((2, 3, K), (2, 1, K)), ((3, 2**17), (2, 2**17))],
)
def test_a_deep_matmul_takes_any_batch(w, x):
    inputs = Inputs()
    (w, ws), (x, xs) = inputs(*w), inputs(*x)
    assert nmse(inputs.run(compile_on("cpu", gg.mul_mat(w, x))), xs @ ws.swapaxes(-1, -2)) < 1e-11


def test_deep_quantised_experts_are_chosen_and_checked():
    inputs = Inputs()
    (w, ws), (x, xs) = random_weight(inputs.rng, "q8_0", (3, 2, 69_632 + 64)), inputs(2, 1, 69_696)
    ids = np.array([[2, 0], [1, 2]])
    plan = compile_on("cpu", gg.mul_mat_id(w, x, inputs.of(ids)))
    assert nmse(inputs.run(plan), np.einsum("tcok,tk->tco", ws[ids], xs[:, 0])) < 1e-11
    ids[0, 0] = 3
    with pytest.raises(gg.ShapeError, match="from 0 to 2"):
        inputs.run(plan)


def test_a_long_running_sum_does_not_drift(backend):
    x = np.full(2_000_000, 0.1, np.float32)
    actual = compile_on(backend, gg.cumsum(gg.state(x)))()
    np.testing.assert_allclose(actual, x.cumsum(dtype=np.float64), rtol=1e-5)
