import numpy as np
import pytest

import ggpy as gg
from tests import graphs
from tests.graphs import Inputs, compile_on, patterns_of
from tests.measures import nmse


@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (5, 100), (3, 4096), (2, 20_001), (70_000, 8)])
def test_a_row_program_takes_any_size(tuned_backend, shape):
    inputs = Inputs()
    (x, xs), (y, ys), (w, ws) = inputs(*shape), inputs(*shape), inputs(shape[1])
    total = x + y
    outputs = [total, gg.soft_max(gg.norm(total, 1e-5) * w), gg.sum_rows(gg.sqr(total))]
    plan = compile_on(tuned_backend, outputs)
    weights = np.exp(graphs.norm(xs + ys, 1e-5) * ws)
    expected = [xs + ys, weights / weights.sum(-1)[:, None], np.square(xs + ys).sum(-1)[:, None]]
    assert patterns_of(plan) == ["row_program"]
    for _ in range(2):
        for actual, wanted in zip(inputs.run(plan), expected):
            assert nmse(actual, wanted) < 1e-11


def test_a_fused_output_does_not_overwrite_a_live_input(backend):
    inputs = Inputs()
    (x, xs), (w, ws) = inputs(3, 4096), inputs(4096)
    doubled = x * 2
    plan = compile_on(backend, gg.rms_norm(doubled, 1e-6) * w + doubled, fuse=["norm_mul"])
    assert patterns_of(plan) == [None, "norm_mul", None]
    assert nmse(inputs.run(plan), graphs.rms_norm(xs * 2, 1e-6) * ws + xs * 2) < 1e-12


def test_two_outputs_of_one_span_are_right_run_after_run(backend):
    inputs = Inputs()
    (a, first), (b, second), (w, ws) = inputs(3, 4096), inputs(3, 4096), inputs(4096)
    total = a + b
    plan = compile_on(backend, [total, gg.rms_norm(total, 1e-6) * w])
    assert patterns_of(plan) == ([None, "norm_mul"] if backend == "numpy" else ["row_program"])
    for _ in range(3):
        added, normed = inputs.run(plan)
        assert nmse(added, first + second) < 1e-14
        assert nmse(normed, graphs.rms_norm(first + second, 1e-6) * ws) < 1e-12


def test_rows_of_two_widths_run_as_two_steps(tuned_backend):
    inputs = Inputs()
    x, xs = inputs(4, 128)
    plan = compile_on(tuned_backend, gg.l2_norm(gg.norm(x, 1e-5).reshape(4, 2, 64), 1e-12))
    heads = graphs.norm(xs, 1e-5).reshape(4, 2, 64)
    assert len(plan.steps) == 2
    assert nmse(inputs.run(plan), heads / np.linalg.norm(heads, axis=-1)[..., None]) < 1e-12


def test_a_shape_that_the_fused_kernel_does_not_take_runs_unfused(tuned_backend):
    inputs = Inputs()
    (x, xs), (w, ws) = inputs(6, 40), inputs(6)
    plan = compile_on(tuned_backend, gg.norm(x, 1e-5).T * w)
    assert patterns_of(plan) == [None, None]
    assert "refused norm_mul (NORM MUL): " in plan.explain()
    assert nmse(inputs.run(plan), graphs.norm(xs, 1e-5).T * ws) < 1e-12


@pytest.mark.parametrize("mode", ["normal", "neox"])
def test_rope_reads_a_slice_of_a_packed_tensor(backend, mode):
    inputs = Inputs()
    qkv, values = inputs(5, 3, 2, 48)
    positions = np.array([0, 1, 7, 100, 31])
    plan = compile_on(backend, gg.rope(qkv[:, 1], inputs.of(positions), 32, mode))
    first, second = (
        (np.s_[0:32:2], np.s_[1:32:2]) if mode == "normal" else (np.s_[:16], np.s_[16:32])
    )
    expected = values[:, 1].copy()
    turns = np.exp(1j * positions[:, None, None] * 1e4 ** (-np.arange(16) / 16))
    turned = (expected[..., first] + 1j * expected[..., second]) * turns
    expected[..., first], expected[..., second] = turned.real, turned.imag
    assert nmse(inputs.run(plan), expected) < 1e-11


def test_a_cast_inside_a_span_still_rounds(backend):
    values = np.array([1 + 2**-12, 70_000, -2.75, 1e-8], np.float32)
    x = gg.input("x", 4)
    outputs = [gg.cast(x, dtype) * 1.0 for dtype in ("f16", "bf16", "i32")]
    half, brain, whole = compile_on(backend, outputs)(x=values)
    assert half.tolist() == [1, np.inf, -2.75, 0]
    assert brain[:3].tolist() == [1, 70_144, -2.75]
    assert whole.tolist() == [1, 70_000, -2, 0]


def test_integers_stay_exact(backend):
    ids = gg.input("ids", 3, "i32")
    result = compile_on(backend, ids * 3 + 1)(ids=[2**24 + 1, -5, 0])
    assert result.dtype == np.int32
    assert result.tolist() == [3 * 2**24 + 4, -14, 1]


def test_zero_and_minus_zero_are_different_kernels(backend):
    x = gg.input("x", 2)
    signs = [np.signbit(compile_on(backend, x * zero)(x=[1, 2])).all() for zero in (0.0, -0.0)]
    assert signs == [False, True]


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_rows_of_a_half_precision_table_are_rounded_and_never_clipped(backend, dtype):
    rows = np.array([[1e6, -1e6, 65519, 65520, np.inf, -np.inf, np.nan, 0.1]], np.float32)
    with np.errstate(over="ignore"):
        rounded = rows.astype(np.float16)
    cache = gg.state(np.zeros((2, 8), np.float16))
    written = gg.set_rows(cache, gg.input("rows", (1, 8), dtype), gg.const([1]))
    compile_on(backend, [], updates={cache: written})(rows=rows if dtype == "f32" else rounded)
    np.testing.assert_array_equal(cache.read(), [np.zeros(8), rounded[0]])


def test_a_long_sum_of_like_terms_does_not_drift(tuned_backend):
    x = gg.input("x", (2**20 + 5,))
    plan = compile_on(tuned_backend, [gg.sum(x), gg.mean(gg.sqr(x))], precision="exact")
    total, mean = plan(x=np.full(x.shape, 0.1, np.float32))
    assert (total, *mean) == pytest.approx([0.1 * x.size, 0.01], 2e-5)
