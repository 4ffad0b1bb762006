"""The `amx` target, on the real unit or an emulated one."""

import ml_dtypes
import numpy as np
import pytest

import ggpy as gg
from ggpy.graph.dtypes import QUANTISED
from ggpy.quant.decoders import INTEGER_FORMATS
from ggpy_cpu import CpuBackend, target
from ggpy_cpu.kernels import gemm_amx
from ggpy_cpu.runtime.compiler import assembly
from ggpy_cpu.target import TARGETS
from tests.backends.cpu.test_matmuls import rounded_to_8_bits
from tests.measures import nmse
from tests.weights import random_weight

FEW = gemm_amx.FEW_ROWS
OTHER_FORMATS = sorted(INTEGER_FORMATS - {"q4_0", "q6_k"})


def in_bf16(x, nudge=1.0):
    return (x * nudge).astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float64)


def expected_product(x, weights):
    """Ties of weights go away from zero."""
    if len(x) <= FEW:
        return rounded_to_8_bits(x) @ weights.T
    return in_bf16(x) @ in_bf16(weights, 1 + 2**-23).T


def product_plan(amx, w, **options):
    x = gg.input("x", (gg.dim("rows", 300), w.shape[-1]))
    return gg.compile(gg.mul_mat(w, x), amx, fallback=False, **options)


@pytest.mark.parametrize(
    "dtype", ["q4_0", "q6_k", *(pytest.param(x, marks=pytest.mark.slow) for x in OTHER_FORMATS)]
)
def test_many_rows_are_multiplied_in_bf16_which_loses_less_than_q8(amx, dtype):
    rng = np.random.default_rng(9)
    w, values = random_weight(rng, dtype, (80, 768))
    plan, values = product_plan(amx, w[3:78]), values[3:78]
    for rows in (1, 9, FEW, FEW + 1, 32, 33, 49, 256, 300):
        x = rng.standard_normal((rows, 768), np.float32)
        y, exact = plan(x=x), x @ values.T
        assert nmse(y, expected_product(x, values)) < 1e-9
        assert rows <= FEW or nmse(y, exact) < nmse(rounded_to_8_bits(x) @ values.T, exact) / 2


def test_exact_precision_rounds_nothing(amx):
    rng = np.random.default_rng(0)
    (w, values), x = random_weight(rng, "q4_0", (20, 64)), rng.standard_normal((40, 64))
    assert nmse(product_plan(amx, w, precision="exact")(x=x), x @ values.T) < 1e-12


def test_nan_and_inf_spoil_their_own_row_or_column_alone(amx):
    rng = np.random.default_rng(1)
    blocks = rng.integers(0, 256, (20, 2, QUANTISED["q4_0"].nbytes), np.uint8)
    blocks[..., 1] = 0x3C
    blocks[7, 1, :2] = 0xFF  # the NaN with the largest payload
    plan = product_plan(amx, gg.const(blocks, dtype="q4_0", shape=(20, 64)))
    x = rng.standard_normal((40, 64)) * 2.0**100
    x[3, 5], x[39, 63] = np.nan, np.inf
    rows, columns = np.indices((40, 20))
    spoilt = (rows == 3) | (rows == 39) | (columns == 7)
    np.testing.assert_array_equal(~np.isfinite(plan(x=x)), spoilt)


def test_each_expert_takes_the_kernel_for_its_own_number_of_rows(amx):
    rng = np.random.default_rng(2)
    w, values = random_weight(rng, "q4_0", (5, 70, 32))
    ids = rng.permutation(np.repeat(np.arange(5), (1, FEW, FEW + 1, 33, 130)))
    x = rng.standard_normal((len(ids), 32), np.float32)
    y = gg.mul_mat_id(w, gg.const(x[:, None]), gg.input("ids", (len(ids), 1), "i32"))
    y = gg.compile(y, amx, fallback=False)(ids=ids[:, None])[:, 0]
    for expert, weights in enumerate(values):
        assert nmse(y[ids == expert], expected_product(x[ids == expert], weights)) < 1e-9


def test_it_compiles_to_tile_instructions():
    assert "tdpbf16ps" in assembly(TARGETS["amx"], gemm_amx.tiled_gemm, "q4_0")


def test_without_the_systems_permission_the_next_target_runs(monkeypatch):
    features = frozenset(TARGETS["amx"].features.split())
    monkeypatch.setattr(target, "_host", lambda: ("x86_64", features))
    monkeypatch.setattr(target, "_may_use_amx", lambda: True)
    assert target.choose_target(None).name == "amx"
    monkeypatch.setattr(target, "_may_use_amx", lambda: False)
    assert target.choose_target(None).name == "avx512"
    with pytest.raises(gg.BackendError, match="amx needs the system's permission"):
        CpuBackend(target="amx")
