"""What the backend chooses, which needs no card. ggml's CUDA backend has these fusions by hand."""

import dataclasses

import pytest

import ggpy as gg
from ggpy import llm
from ggpy_cuda import CudaBackend
from ggpy_cuda.matmul import matmul_launches
from ggpy_tools.conformance.standins import Planner
from tests.backends.cuda.dry_run import HOPPER

FUSIONS = {
    "gate and up with their GLU": ("matmul_program", "RMS_NORM MUL MUL_MAT MUL_MAT SWIGLU"),
    "the same for experts": ("matmul_program", "MUL_MAT_ID MUL_MAT_ID SWIGLU"),
    "norm and RoPE with the cache write": ("row_program", "RMS_NORM MUL ROPE SET_ROWS"),
    "routing": ("top_k_routing", "TOP_K GET_ROWS SOFT_MAX"),
    "weighing the experts": ("matmul_program", "MUL_MAT_ID MUL"),
    "their sum, and the residual": ("matmul_program", "MUL_MAT MUL ADD ADD ADD ADD"),
}


@pytest.mark.parametrize("tokens", [1, 64])
def test_a_hybrid_with_experts_gets_each_fusion(shared, tokens):
    model = llm.load(shared / "models/gguf/qwen35moe.gguf", backend=Planner("cuda", CudaBackend))
    steps = model.plan(tokens=tokens).steps
    for name, (pattern, ops) in FUSIONS.items():
        assert any(x.pattern == pattern and ops in " ".join(x.ops) for x in steps), name
    recurrences = [set(step.ops) for step in steps if "GATED_DELTA_NET" in step.ops]
    assert recurrences
    assert all({"SSM_CONV", "SILU", "RMS_NORM"} <= ops for ops in recurrences)


def test_measured_rates_change_the_shape_of_the_tiles():
    out = gg.mul_mat(gg.input("w", (8192, 2048), "f16"), gg.input("x", (512, 2048)))
    launches = matmul_launches(gg.Span.unfused([out], gg.Options()))
    quick = dataclasses.replace(HOPPER, tile_flops=(("64x128", 2e15),))
    assert "Tile<128, 256," in launches(HOPPER)[-1].code.source
    assert "Tile<64, 128," in launches(quick)[-1].code.source
