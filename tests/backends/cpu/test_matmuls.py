import functools

import numpy as np
import pytest

import ggpy as gg
from ggpy.graph.dtypes import QUANTISED
from tests.measures import nmse
from tests.weights import FLOATS, random_weight

ROW_COUNTS = (1, 7, 11, 16, 17)
"""They reach the matvec and every height of tile."""


def product(compiled, w, x, **options):
    plan = compiled(gg.mul_mat(w, gg.input("x", x.shape)), **options)
    assert [step.ops for step in plan.steps] == [["MUL_MAT"]]
    return plan(x=x)


def rounded_to_8_bits(x):
    groups = x.astype(np.float32).reshape(-1, 32)
    scales = np.abs(groups).max(1, keepdims=True) / np.float32(127)
    return (np.rint(groups / scales) * scales.astype(np.float64)).reshape(x.shape)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (67, 557)])
def test_float_weights_of_any_shape_are_multiplied_in_f32(compiled, dtype, shape):
    rng = np.random.default_rng(0)
    w, values = random_weight(rng, dtype, shape)
    for rows in (*ROW_COUNTS, 263):
        x = rng.standard_normal((rows, shape[1]), np.float32)
        assert nmse(product(compiled, w, x), x @ values.T) < 1e-12


@pytest.mark.parametrize("dtype", QUANTISED)
def test_every_format_is_multiplied_and_gathered_from_its_one_layout(without_amx, dtype):
    check_format(functools.partial(gg.compile, backend=without_amx, fallback=False), dtype)


@pytest.mark.parametrize("dtype", ["q5_1", "q6_k", "iq4_nl"])
def test_every_target_decodes_biases_half_groups_and_tables(compiled, dtype):
    check_format(compiled, dtype)


def check_format(compiled, dtype):
    rng = np.random.default_rng(1)
    w, values = random_weight(rng, dtype, (67, 1024))
    for rows in ROW_COUNTS:
        x = rng.standard_normal((rows, 1024), np.float32)
        assert nmse(product(compiled, w, x, precision="exact"), x @ values.T) < 1e-12
        rounded = x if dtype == "fp8" else rounded_to_8_bits(x)
        assert nmse(product(compiled, w, x), rounded @ values.T) < 1e-11
    ids = np.array([66, 0, 17], np.int32)
    assert nmse(compiled(gg.get_rows(w, gg.const(ids)))(), values[ids]) < 1e-13


@pytest.mark.parametrize(("dtype", "byte"), [("q8_0", 0x80), ("q8_0", 0x7F), ("q5_1", 0xFF)])
def test_the_largest_quants_do_not_saturate_the_integer_sums(compiled, dtype, byte):
    blocks = np.full((4, QUANTISED[dtype].nbytes), byte, np.uint8)
    halves = [1, 0] if dtype == "q5_1" else [1]
    blocks[:, : 2 * len(halves)] = np.array(halves, np.float16).view(np.uint8)
    quant = {0x80: -128, 0x7F: 127, 0xFF: 31}[byte]
    for rows in (1, 4):
        x = np.full((rows, 32), -127.0)
        y = product(compiled, gg.const(blocks, dtype=dtype, shape=(4, 32)), x)
        np.testing.assert_array_equal(y, np.full((rows, 4), -127 * 32 * quant))


@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_quantised_matrices_may_start_inside_a_panel(compiled, precision):
    rng = np.random.default_rng(2)
    w, values = random_weight(rng, "q4_0", (3, 75, 96))
    for rows in (1, 9):
        x = rounded_to_8_bits(rng.standard_normal((6, rows, 96)))
        y = product(compiled, w[:, 3:73], x, precision=precision)
        assert nmse(y, x @ values[:, 3:73].repeat(2, 0).mT) < 1e-11


@pytest.mark.parametrize("view", [np.s_[::2], np.s_[::-1], np.s_[:, 5:50]], ids=str)
def test_other_views_of_quantised_weights_are_decoded_first(compiled, view):
    rng = np.random.default_rng(3)
    w, values = random_weight(rng, "q8_0", (10, 64))
    x = rng.standard_normal((2, values[view].shape[1]))
    plan = compiled(gg.mul_mat(w[view], gg.const(x)))
    assert [op for step in plan.steps for op in step.ops] == ["CPY", "MUL_MAT"]
    assert nmse(plan(), x @ values[view].T) < 1e-12


def test_weights_may_be_a_strided_input(compiled):
    rng = np.random.default_rng(4)
    w, x = rng.standard_normal((2, 40, 50)), rng.standard_normal((2, 9, 33))
    plan = compiled(gg.mul_mat(gg.input("w", w.shape)[:, ::-2, 4:37], gg.const(x)))
    assert nmse(plan(w=w), x @ w[:, ::-2, 4:37].mT) < 1e-12


@pytest.mark.parametrize("dtype", ["f16", "q8_0", "q4_0"])
@pytest.mark.parametrize("rows", [1, 9])
def test_extreme_inputs_stay_finite_and_nan_and_inf_do_not(compiled, dtype, rows):
    rng = np.random.default_rng(5)
    w = gg.const(rng.standard_normal((9, 64)) * 1e-3, dtype=dtype)
    x = rng.standard_normal((rows, 64))
    plain = product(compiled, w, x).astype(np.float64)
    for size in (2.0**124, 2.0**-100):
        assert nmse(product(compiled, w, x * size), plain * size) < 1e-10
    assert not product(compiled, w, x * 0).any()
    for bad in (np.nan, np.inf, -np.inf):
        x[0, 40] = bad
        y = product(compiled, w, x)
        assert not np.isfinite(y[0]).any()
        np.testing.assert_array_equal(y[1:], plain[1:])


@pytest.mark.parametrize("rows", [1, 19])
def test_one_prologue_feeds_weights_of_several_formats(compiled, rows):
    rng = np.random.default_rng(6)
    weights = [random_weight(rng, dtype, (70, 256)) for dtype in ("q5_1", "q6_k", "f16")]
    x = rng.standard_normal((rows, 256))
    normed = gg.rms_norm(gg.input("x", x.shape), 1e-6)
    gate, up, other = (gg.mul_mat(w, normed) for w, _ in weights)
    plan = compiled([gg.relu(gate) * up, other + 1, normed])
    assert [step.pattern for step in plan.steps] == ["matmul_program"]
    expected = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6)
    gate, up, other = (expected @ values.T for _, values in weights)
    wanted = [np.maximum(gate, 0) * up, other + 1, expected]
    for y, reference, limit in zip(plan(x=x), wanted, (5e-4, 1e-12, 1e-12)):
        assert nmse(y, reference) < limit


@pytest.mark.parametrize("dtype", ["f16", "q4_0"])
@pytest.mark.parametrize("tokens", [1, 11, 150])
def test_rows_meet_the_experts_that_they_chose(compiled, dtype, tokens):
    rng = np.random.default_rng(7)
    (gate, gates), (up, ups) = (random_weight(rng, dtype, (5, 70, 64)) for _ in range(2))
    x = rounded_to_8_bits(rng.standard_normal((tokens, 1, 64)))
    ids, shares = rng.integers(0, 5, (tokens, 3)), rng.random((tokens, 3, 1))
    chosen = gg.input("ids", ids.shape, "i32")
    gated, lifted = (gg.mul_mat_id(w, gg.const(x), chosen) for w in (gate, up))
    plan = compiled(gated * lifted * gg.const(shares))
    assert [step.pattern for step in plan.steps] == ["matmul_program"]
    expected = (gates[ids] @ x[..., None]) * (ups[ids] @ x[..., None])
    assert nmse(plan(ids=ids), expected[..., 0] * shares) < 1e-11


def test_an_expert_may_have_any_share_of_the_rows(without_amx):
    """Runs end on, beside and between the places where long ones are cut."""
    rng = np.random.default_rng(8)
    (gate, gates), (up, ups) = (random_weight(rng, "q4_0", (6, 300, 32)) for _ in range(2))
    tokens = gg.dim("tokens", 1100)
    inputs = gg.input("x", (tokens, 1, 32)), gg.input("ids", (tokens, 1), "i32")
    y = gg.mul_mat_id(gate, *inputs) - gg.mul_mat_id(up, *inputs)
    plan = gg.compile(y, without_amx, fallback=False)
    for counts in [(1100,), (65, 254, 1, 0, 255, 256), (64, 128, 1, 127, 257), (191, 17, 16, 600)]:
        ids = rng.permutation(np.repeat(np.arange(len(counts)), counts))[:, None]
        x = rounded_to_8_bits(rng.standard_normal((len(ids), 1, 32)))
        assert nmse(plan(x=x, ids=ids), ((gates - ups)[ids] @ x[..., None])[..., 0]) < 1e-11


@pytest.mark.parametrize(("channels", "outputs"), [(3, 5), (16, 30)])
def test_narrow_products_gather_their_windows_band_by_band(compiled, channels, outputs):
    rng = np.random.default_rng(0)
    x, kernel = rng.standard_normal((1, 301, channels)), rng.standard_normal((outputs, channels, 3))
    plan = compiled(gg.conv(gg.input("x", x.shape).mT, kernel, padding=1).mT)
    assert plan.steps[-1].ops == ["WINDOW_ROWS", "MUL_MAT"]
    padded = np.pad(x, [(0, 0), (1, 1), (0, 0)])
    expected = sum(padded[:, tap : tap + 301] @ kernel[..., tap].T for tap in range(3))
    assert nmse(plan(x=x), expected) < 1e-12
