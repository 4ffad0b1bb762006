"""The matvec and GEMM kernels, at sizes where each path is chosen. They need a GPU."""

import math

import gguf
import numpy as np
import pytest

import ggpy as gg
from ggpy.graph.dtypes import BLOCKS
from ggpy_cuda import CudaBackend
from tests.backends.cuda.launches import names
from tests.backends.test_matmul import WEIGHTS, limit
from tests.graphs import Inputs, compile_on
from tests.measures import nmse
from tests.weights import FLOATS, random_weight

QUANTISED = [dtype for dtype in WEIGHTS if dtype not in FLOATS]


@pytest.mark.parametrize("shape", CudaBackend.tile_shapes)
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "q4_0", "q6_k"])
def test_every_shape_of_tile_gives_the_product_and_the_same_bits_again(gpu, launched, dtype, shape):
    inputs = Inputs()
    w, ws = random_weight(inputs.rng, dtype, (300, 4096))
    (x, xs), (bias, biases) = inputs(150, 4096), inputs(300)
    plan = compile_on(gpu, gg.mul_mat(w, x) + bias, precision="fast", form=shape)
    result = inputs.run(plan)
    assert nmse(result, xs @ ws.T + biases) < limit("fast", dtype)
    assert all((inputs.run(plan) == result).all() for _ in range(5))
    assert names(launched) == ["gemm_prologue", "gemm"]
    splits, (rows, columns) = launched[-1].arguments[-1], map(int, shape.split("x"))
    if gpu.gpu.sm_count > 60:
        assert splits > 1, "so few tiles must use split-K"
    if dtype == "f16" and gpu.gpu.wgmma:
        assert launched[-1].blocks == (math.ceil(150 / rows) * math.ceil(300 / columns) * splits, 1)


@pytest.mark.parametrize(("dtype", "most"), [("q4_k", 8), ("f16", 128)])
def test_only_the_tiles_past_the_last_full_wave_are_split(gpu, launched, dtype, most):
    inputs, width = Inputs(), 128 * (gpu.gpu.sm_count + 2) - 5
    (gate, gates), (up, ups) = (random_weight(inputs.rng, dtype, (width, 4096)) for _ in range(2))
    x = gg.input("x", (gg.dim("rows", most, least=most - 3), 4096))
    plan = compile_on(gpu, gg.mul_mat(gate, x) * gg.mul_mat(up, x), precision="fast")
    for rows in (most - 3, most):
        xs = inputs.rng.standard_normal((rows, 4096)).astype(np.float32)
        result, expected = plan(x=xs), (xs @ gates.T) * (xs @ ups.T)
        assert nmse(result, expected) < limit("fast", dtype)
        assert nmse(result[:, -200:], expected[:, -200:]) < limit("fast", dtype)
    *_, split_tiles, splits = launched[-1].arguments
    assert split_tiles <= 4 and splits > 1


@pytest.mark.parametrize("rows", [5, 41, 200])
@pytest.mark.parametrize("dtype", QUANTISED)
def test_a_gemm_decodes_every_format_more_finely_than_8_bit_activations(gpu, launched, dtype, rows):
    inputs = Inputs()
    block = BLOCKS[dtype].values
    k = 2304 if block == 256 else 2304 - block
    (gate, gates), (up, ups) = (random_weight(inputs.rng, dtype, (203, k)) for _ in range(2))
    x, xs = inputs(rows, k)
    plan = compile_on(gpu, gg.mul_mat(gate, x) - gg.mul_mat(up, x), precision="fast")
    # Rounding a side to f16 costs 4e-8, and to bf16 3e-6. Q8 activations cost 3e-5.
    # IQ1_M and FP8 round their scales to bf16 too.
    most = {"mxfp4": 1e-5, "nvfp4": 1e-5, "iq1_m": 2e-5, "fp8": 2e-5}.get(dtype, 1e-6)
    assert nmse(inputs.run(plan), xs @ (gates - ups).T) < most
    assert names(launched) == ["gemm_prologue", "gemm"]


def test_quantised_weights_past_the_range_of_f16_stay_finite(gpu, launched):
    inputs, kind = Inputs(), gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(inputs.rng.standard_normal((64, 256), np.float32) * 1e5, kind)
    ws, (x, xs) = gguf.dequantize(blocks, kind), inputs(40, 256)
    assert abs(ws).max() > np.finfo(np.float16).max
    out = gg.mul_mat(gg.const(blocks, dtype="q8_0", shape=ws.shape), x)
    assert nmse(inputs.run(compile_on(gpu, out, precision="fast")), xs @ ws.T) < 1e-11
    assert names(launched) == ["gemm_prologue", "gemm"]


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize(
    "dtype", ["f32", "f16", "q8_0", "q3_k", "q5_k", "q6_k", "iq4_xs", "iq2_xs", "fp8"]
)
@pytest.mark.parametrize(("width", "k"), [(40_001, 512), (700, 11_008), (70, 57_344)])
def test_a_matvec_streams_more_weights_than_shared_memory_holds(
    gpu, launched, dtype, width, k, precision
):
    inputs = Inputs()
    (w, ws), (x, xs) = random_weight(inputs.rng, dtype, (width, k)), inputs(1, k)
    result = inputs.run(compile_on(gpu, gg.mul_mat(w, x), precision=precision))
    assert nmse(result, xs @ ws.T) < max(limit(precision, dtype), k * 1e-15)
    assert names(launched) == ["matvec"]


@pytest.mark.parametrize(
    ("dtype", "precision"), [("f16", "fast"), ("q4_0", "fast"), ("f32", "exact")]
)
def test_many_rows_are_grouped_by_their_expert(gpu, launched, dtype, precision):
    inputs = Inputs()
    (gate, gates), (up, ups) = (random_weight(inputs.rng, dtype, (7, 100, 192)) for _ in range(2))
    x, xs = inputs(200, 1, 192)
    choices = inputs.rng.choice(7, (200, 5), p=[0.7, 0, 0.1, 0.1, 0.098, 0.002, 0])
    ids = inputs.of(choices.astype(np.int32))[:, 1:4]
    out = gg.mul_mat_id(gate, x, ids) * gg.mul_mat_id(up, x, ids)
    halves = [(w[choices[:, 1:4]] @ xs[..., None])[..., 0] for w in (gates, ups)]
    result = inputs.run(compile_on(gpu, out, precision=precision))
    assert nmse(result, halves[0] * halves[1]) < limit(precision, dtype)
    assert names(launched) == ["group", "gemm_prologue", "gemm"]


@pytest.mark.parametrize("dtype", ["f32", "f16", "q4_0", "q4_k", "q6_k"])
@pytest.mark.parametrize(("width", "k"), [(1003, 256), (300, 2304), (40_001, 256)])
def test_a_block_of_a_matvec_takes_up_to_four_rows(gpu, launched, dtype, width, k):
    inputs, rows = Inputs(), gg.dim("rows", 4)
    (w, ws), (_, gains) = random_weight(inputs.rng, dtype, (width, k)), inputs(k)
    normed = gg.rms_norm(gg.input("x", (rows, k)), 1e-5) * gg.const(gains)
    out = gg.mul_mat(w, normed) + gg.input("bias", (rows, width))
    plan = compile_on(gpu, [out, normed], precision="exact" if width > 2000 else "fast")
    for count in (2, 3, 4):
        xs, biases = (inputs.rng.standard_normal((count, n), np.float32) for n in (k, width))
        expected = xs / np.sqrt(np.square(xs, dtype=float).mean(-1, keepdims=True) + 1e-5) * gains
        result, stored = plan(x=xs, bias=biases)
        assert nmse(stored, expected) < 1e-12
        assert nmse(result, expected @ ws.T + biases) < limit("fast", dtype)
    is_cramped = gpu.gpu.shared_bytes < 100 << 10 and dtype in FLOATS and k > 1024
    assert set(names(launched)) == ({"gemm_prologue", "gemm"} if is_cramped else {"matvec"})


def after_a_relu(gpu, values, dtype, **options):
    x = gg.input("x", (gg.dim("rows", 300), values.shape[1]))
    w = gg.const(values, dtype)
    plan = compile_on(gpu, gg.mul_mat(w, gg.sqr(gg.relu(x))), **options)
    assert "SPARSE_MUL_MAT" in plan.steps[-1].ops
    return plan, w.data.astype(float)


@pytest.mark.parametrize(
    ("dtype", "width", "k", "precision"),
    [("f16", 4128, 1030, "fast"), ("bf16", 160, 40_000, "fast"), ("f16", 1024, 4096, "exact")],
)
def test_a_matmul_that_skips_zeros_is_right_for_any_share_of_them(gpu, dtype, width, k, precision):
    rng = np.random.default_rng(0)
    plan, ws = after_a_relu(gpu, rng.standard_normal((width, k)), dtype, precision=precision)
    for rows, mean in [(1, -1.2), (1, 9), (2, 0), (3, 0), (70, 0), (300, -1.2)]:
        xs = rng.standard_normal((rows, k), np.float32) + mean
        expected = np.square(np.maximum(xs, 0), dtype=float) @ ws.T
        assert nmse(plan(x=xs), expected) < limit(precision, dtype)
    assert not plan(x=np.full((1, k), -1.0)).any()


def test_a_zero_activation_times_an_infinite_weight_is_still_nan(gpu):
    values, xs = np.ones((1024, 4096)), np.ones((1, 4096))
    values[5, 7], xs[0, 7] = -np.inf, 0
    result = after_a_relu(gpu, values, "f16")[0](x=xs)[0]
    assert np.isnan(result[5]) and (np.delete(result, 5) == 4095).all()
