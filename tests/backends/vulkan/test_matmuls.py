"""Each matmul kernel, on a device that chooses it."""

import math
from dataclasses import replace

import numpy as np
import pytest

import ggpy as gg
from ggpy.graph.dtypes import BLOCKS
from ggpy_tools.conformance.operands import RARE_TYPES
from tests import graphs
from tests.backends.vulkan import emulation
from tests.graphs import Inputs
from tests.measures import nmse
from tests.weights import random_weight

Q8_NMSE, F16_NMSE = 1e-4, 1e-6


def on(*devices):
    return pytest.mark.parametrize("device", devices, indirect=True)


def join_on(device):
    """Without fences, a launch of its own adds up the parts of a sum."""
    return [] if device.gpu.device_fences else ["join"]


def gemm_on(device):
    return "mma_gemm" if device.gpu.mma else "gemm"


@pytest.mark.parametrize("rows", [2, 70])
@pytest.mark.parametrize(("dtype", "k"), [("f16", 200), ("q4_k", 256)])
def test_a_matmul_fuses_with_its_neighbours(device, dtype, k, rows):
    inputs = Inputs()
    w, ws = random_weight(inputs.rng, dtype, (75, k))
    (x, xs), (y, ys) = inputs(rows, k), inputs(rows, 75)
    plan = gg.compile(gg.mul_mat(w, gg.rms_norm(x, 1e-5)) + y, device, fallback=False)
    rounds = device.gpu.matrices or device.gpu.integer_dot
    limit = {"f16": F16_NMSE, "q4_k": Q8_NMSE}[dtype] if rounds else 1e-12
    assert nmse(inputs.run(plan), graphs.rms_norm(xs, 1e-5) @ ws.T + ys) < limit
    assert device.ran == (["matvec"] if rows == 2 else ["prologues", gemm_on(device)])


@on("least", "opaque")
def test_a_gemm_with_few_tiles_uses_split_k(device):
    inputs = Inputs()
    (gate, gates), (up, ups) = (random_weight(inputs.rng, x, (70, 1632)) for x in ("q8_0", "f16"))
    x, xs = inputs(33, 1632)
    plan = gg.compile(gg.mul_mat(gate, x) * gg.mul_mat(up, x), device, fallback=False)
    first = inputs.run(plan)
    assert nmse(first, (xs @ gates.T) * (xs @ ups.T)) < (1e-6 if device.gpu.matrices else 1e-12)
    assert (device.ran, device.splits > 2) == (["prologues", "gemm", *join_on(device)], True)
    assert (plan(**{x.name: 2 * xs}) == 4 * first).all()  # the same bits, and counters at zero


def test_rows_are_grouped_by_their_experts(device):
    inputs = Inputs()
    (w, ws), (x, xs) = random_weight(inputs.rng, "q4_0", (5, 24, 64)), inputs(40, 1, 64)
    ids = gg.input("ids", (40, 3), "i32")
    plan = gg.compile(gg.relu(gg.mul_mat_id(w, x, ids[:, 1:])), device, fallback=False)
    for odds in ([0.1, 0, 0.6, 0.05, 0.25], [0, 0, 0, 0, 1]):
        chosen = inputs.rng.choice(5, (40, 3), p=odds)
        expected = np.maximum(np.einsum("tcok,tk->tco", ws[chosen[:, 1:]], xs[:, 0]), 0)
        assert nmse(plan(**inputs.values, ids=chosen), expected) < 1e-6
    assert device.ran == ["groups", "prologues", gemm_on(device)]


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_weights_and_activations_beyond_the_range_of_f16_multiply_rightly(device, size):
    inputs = Inputs()
    x, xs = inputs(20, 64, scale=1 / size)
    ws = (inputs.rng.standard_normal((24, 64)) * size).astype(np.float32)
    ws[0, 0] = np.inf
    result = inputs.run(gg.compile(gg.mul_mat(gg.const(ws), x), device, fallback=False))
    assert nmse(result[:, 1:], xs @ ws[1:].T) < 1e-6
    assert np.isinf(result[:, 0]).all()


@on("least")
def test_a_prologue_too_long_for_shared_memory_runs_apart(device):
    inputs = Inputs()
    (w, ws), (x, xs) = random_weight(inputs.rng, "f32", (3, 5000)), inputs(1, 5000)
    plan = gg.compile(gg.mul_mat(w, gg.sqr(x)), device, fallback=False)
    assert len(plan.steps) == 1
    assert device.ran == ["prologues", "matvec"]
    assert nmse(inputs.run(plan), np.square(xs) @ ws.T) < 1e-11


@on("small")
@pytest.mark.parametrize(
    ("dtype", "rows", "kernel"),
    [
        ("q2_k", 3, "matvec"),
        ("q3_k", 1, "matvec"),
        pytest.param("q6_k", 11, "matvec", marks=pytest.mark.slow),
        ("mxfp4", 1, "matvec"),
        ("q6_k", 33, "gemm"),
        ("q5_1", 70, "gemm"),
    ],
)
def test_without_matrices_quantised_weights_use_integer_dot_products(device, dtype, rows, kernel):
    if not device.gpu.rounds_to_q8:
        pytest.skip("this device has no integer dot products, or narrow subgroups")
    inputs, k = Inputs(), 1280 if dtype.endswith("_k") else 1632
    (w, ws), (x, xs) = random_weight(inputs.rng, dtype, (2, 150, k)), inputs(2, rows, k)
    actual = inputs.run(gg.compile(gg.mul_mat(w, x), device, fallback=False))
    assert nmse(actual, xs @ ws.transpose(0, 2, 1)) < Q8_NMSE
    assert device.ran == ["prologues"] * (rows > 1) + [kernel]
    assert "add_dot(sums" in device.sources[kernel]


@on("small")
def test_one_plan_serves_every_number_of_rows(device):
    inputs = Inputs()
    (w, ws), xs = random_weight(inputs.rng, "f16", (70, 520)), inputs.rng.standard_normal((13, 520))
    plan = gg.compile(gg.mul_mat(w, gg.input("x", (gg.dim("rows", 13, least=5), 520))), device)
    for rows in range(5, 14):
        assert nmse(plan(x=xs[:rows]), xs[:rows] @ ws.T) < 1e-11
    assert set(device.ran) == {"prologues", "matvec"}


@on("large")
@pytest.mark.parametrize(
    ("dtypes", "rows"),
    [
        (("q6_k", "f32"), 9),
        pytest.param(("q8_0", "q8_0"), 43, marks=pytest.mark.slow),
        pytest.param(("q6_k", "q4_k"), 5, marks=pytest.mark.slow),
    ],
)
def test_weights_that_are_decoded_in_registers_may_differ_and_come_in_batches(device, dtypes, rows):
    inputs, k = Inputs(), 768 if "q6_k" in dtypes else 352
    (gate, gates), (up, ups) = (random_weight(inputs.rng, x, (2, 37, k)) for x in dtypes)
    x, xs = inputs(2, rows, k)
    plan = gg.compile(gg.mul_mat(gate, x) * gg.mul_mat(up, x), device, fallback=False)
    expected = (xs @ gates.transpose(0, 2, 1)) * (xs @ ups.transpose(0, 2, 1))
    assert nmse(inputs.run(plan), expected) < (F16_NMSE if device.gpu.matrices else Q8_NMSE)
    assert gemm_on(device) in device.ran or not device.gpu.mma


@pytest.fixture(scope="session")
def one_sm(large, claiming):
    return claiming(gpu=replace(large.adapter.gpu, sm_count=1))


@pytest.mark.slow
@on("one_sm")
@pytest.mark.parametrize("dtypes", [["f16"], ["f16", "f16"], ["f32", "f16"]])
def test_a_prompt_that_fills_the_gpu_multiplies_f16_weights_in_wide_tiles(device, dtypes):
    inputs = Inputs()
    weights = [random_weight(inputs.rng, x, (250 // len(dtypes), 1032)) for x in dtypes]
    x, xs = inputs(131, 1032)
    first, *others = (gg.mul_mat(w, x) for w, _ in weights)
    plan = gg.compile(math.prod(others, start=first), device, fallback=False)
    assert nmse(inputs.run(plan), math.prod(xs @ ws.T for _, ws in weights)) < F16_NMSE
    assert ("OCTETS = 16" in device.sources[gemm_on(device)]) == device.gpu.mma


@on("large")
def test_matrices_of_another_layout_are_not_made_in_registers(
    vulkan, device, claiming, monkeypatch
):
    if vulkan.adapter.kind != "software":
        pytest.skip("only an emulated layout can be changed")
    swapped = emulation.MMA.replace("a.xy", "a.xz").replace("a.zw", "a.yw")
    monkeypatch.setattr(emulation, "MMA", swapped)
    assert claiming(gpu=device.gpu).gpu == replace(device.gpu, mma=False) != device.gpu


def test_the_last_of_many_experts_has_a_tile_when_the_rows_are_barely_more(vulkan):
    inputs, ids = Inputs(), np.minimum(np.arange(41), 39)[:, None]
    (w, ws), (x, xs) = random_weight(inputs.rng, "f32", (40, 3, 8)), inputs(41, 1, 8)
    plan = gg.compile(gg.mul_mat_id(w, x, gg.const(ids)), vulkan, precision="exact")
    assert nmse(inputs.run(plan), np.einsum("tcok,tk->tco", ws[ids], xs[:, 0])) < 1e-12


@pytest.mark.slow
@pytest.mark.parametrize("dtype", RARE_TYPES)
@on("large", "opaque", "small")
def test_each_rare_type_suits_the_kernels_that_round(device, dtype):
    inputs = Inputs()
    w, ws = random_weight(inputs.rng, dtype, (24, 5 * BLOCKS[dtype].values))
    for rows in (1, 20):
        x, xs = inputs(rows, w.shape[1])
        plan = gg.compile(gg.mul_mat(w, x), device, fallback=False)
        assert nmse(inputs.run(plan), xs @ ws.T) < Q8_NMSE
    assert device.ran[0] == "matvec" and len(device.ran) > 2
