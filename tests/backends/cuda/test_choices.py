"""What the backend chooses, which needs no GPU. ggml's CUDA backend has these fusions by hand."""

import dataclasses
from collections import Counter

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy.graph.dtypes import nbytes
from ggpy.runtime.backend import Buffer
from ggpy_cuda import CudaBackend
from ggpy_cuda.ops.matmul.launches import matmul_launches
from ggpy_cuda.ops.matmul.tiling import TILE_FLOPS
from ggpy_cuda.runtime.launch import Code
from ggpy_cuda.runtime.occupancy import on_every_sm, with_filler_blocks
from ggpy_cuda.runtime.weights import access_policy_range, pack_together
from ggpy_tools.conformance.standins import Planner
from tests.backends.cuda.dry_run import ADA, HOPPER
from tests.weights import FLOATS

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
        wanted = Counter(ops.split())
        assert any(x.pattern == pattern and wanted <= Counter(x.ops) for x in steps), name
    recurrences = [set(step.ops) for step in steps if "GATED_DELTA_NET" in step.ops]
    assert recurrences
    assert all({"SSM_CONV", "SILU", "RMS_NORM"} <= ops for ops in recurrences)


@pytest.mark.parametrize("weights", [gg.const, gg.state])
def test_experts_are_prefetched_early_unless_the_plan_computes_them(weights):
    ids, x = gg.top_k(gg.input("scores", (1, 4)), 2), gg.input("x", (1, 1, 64))
    w = weights(np.ones((4, 64, 64), np.float32))
    y = gg.mul_mat_id(w if weights is gg.const else gg.relu(w), x, ids)
    span = gg.compile(y, Planner("cuda", CudaBackend)).steps[-1].span
    (launch,) = matmul_launches(span, HOPPER)
    assert (launch.ids is not None) == (weights is gg.const)


def test_measured_rates_change_the_shape_of_the_tiles():
    out = gg.mul_mat(gg.input("w", (8192, 2048), "f16"), gg.input("x", (512, 2048)))
    span, rates = gg.Span.unfused([out], gg.Options()), TILE_FLOPS | {"128x128": 2e15}
    tuned = dataclasses.replace(HOPPER, tile_flops=tuple(rates.items()))
    assert matmul_launches(span, HOPPER)[-1].blocks == (512 // 256 * 8192 // 128, 1)
    assert matmul_launches(span, tuned)[-1].blocks == (512 // 128 * 8192 // 128, 1)


def test_tiles_past_the_last_full_wave_are_split_over_the_idle_sms():
    out = gg.mul_mat(gg.input("w", (14336, 4096), "f16"), gg.input("x", (1024, 4096)))
    launch = matmul_launches(gg.Span.unfused([out], gg.Options(form="256x128")), HOPPER)[-1]
    whole, rest = 3 * 132, 4 * 112 - 3 * 132
    assert launch.arguments[-2:] == (rest, 2) and launch.blocks == (whole + 2 * rest, 1)


def test_a_fast_gpu_takes_a_prompt_in_larger_steps_than_a_cpu(shared):
    for backend, tokens in [(Planner("cuda", CudaBackend), 2048), ("numpy", 512)]:
        model = llm.load(shared / "models/gguf/llama.gguf", backend=backend, context=4096)
        assert model.plan(tokens=4096).dims["tokens"] == tokens


def test_decoding_kernels_and_a_few_between_them_have_a_block_for_every_sm():
    half, small = Code("half", "", half_sm=True), Code("small", "")
    codes = [small, half, small, small, half, *[small] * 5, half, small, half, None]
    blocks = [1, 128, 1, 80, 128, *[1] * 5, 128, 1, 256, 1]
    assert with_filler_blocks(codes, blocks, HOPPER) == {1, 2, 3, 4, 10}
    assert not with_filler_blocks(codes, blocks, ADA)
    *grid, shared_bytes = on_every_sm(small, 5, 16, HOPPER)
    assert grid == [5, 26] and 228 << 10 < 3 * shared_bytes < 342 << 10
    assert on_every_sm(half, 128, 1, HOPPER)[:2] == (132, 1)


def test_weights_lie_side_by_side_and_a_launch_streams_those_beside_its_largest():
    megabyte = 1 << 20
    sizes = [50 * megabyte, 100, 60 * megabyte + 4, 3 * megabyte, 70 * megabyte]
    consts = [gg.const(np.zeros(size // 4, np.float32)) for size in sizes]
    rooms = pack_together(consts, lambda nbytes: Buffer([nbytes], 0, nbytes))
    a, b, c, d = rooms.values()
    assert (a.offset, b.offset, c.offset) == (0, 50 * megabyte, 110 * megabyte + 512)
    assert (c.memory, d) == ([113 * megabyte + 512], ([70 * megabyte], 0, 70 * megabyte))
    assert access_policy_range([c, b], 2**27) == (b.memory, 50 * megabyte, 63 * megabyte + 512)
    assert access_policy_range([b, d], megabyte) == (d.memory, 0, megabyte)
    assert access_policy_range([c, d], 2**27) == d
    assert access_policy_range([b], 0) is None


@pytest.mark.parametrize("dtype", [dtype for dtype in gg.dtypes() if dtype != "i32"])
def test_a_gpu_with_little_shared_memory_still_gets_large_tiles_for_a_prefill(dtype):
    zeros = np.zeros(nbytes((4096, 256), dtype), np.uint8)
    gate, up = (
        gg.input(name, (4096, 256), dtype)
        if dtype in FLOATS
        else gg.const(zeros, dtype=dtype, shape=(4096, 256))
        for name in "gu"
    )
    x = gg.input("x", (2048, 256))
    out = gg.mul_mat(gate, x) * gg.mul_mat(up, x)
    *_, gemm = matmul_launches(gg.Span((*out.inputs, out), (out,)), ADA)
    assert gemm.blocks[0] <= 2048 * 4096 // (64 * 64)
    assert gemm.code.shared_bytes <= ADA.shared_bytes


@pytest.mark.parametrize(
    ("rows", "k", "kernel"),
    [(2, 8192, "matvec"), (4, 4096, "matvec"), (4, 8192, "gemm"), (5, 256, "gemm")],
)
def test_a_few_rows_share_a_matvecs_blocks_if_their_registers_hold_them(rows, k, kernel):
    w = gg.const(np.zeros(nbytes((4096, k), "q6_k"), np.uint8), dtype="q6_k", shape=(4096, k))
    span = gg.Span.unfused([gg.mul_mat(w, gg.input("x", (rows, k)))], gg.Options())
    launch = matmul_launches(span, HOPPER)[-1]
    assert launch.code.name == kernel
    assert kernel == "gemm" or launch.blocks == (128, 1)


@pytest.mark.parametrize(
    ("activation", "dtype", "width", "op"),
    [
        (lambda x: gg.sqr(gg.relu(x)), "f16", 1024, "SPARSE_MUL_MAT"),
        (lambda x: gg.reglu(x, x), "bf16", 1024, "SPARSE_MUL_MAT"),
        (lambda x: gg.relu(x) + x, "f16", 1024, "MUL_MAT"),
        (gg.silu, "f16", 1024, "MUL_MAT"),
        (gg.relu, "q8_0", 4096, "MUL_MAT"),
        (gg.relu, "f16", 128, "MUL_MAT"),
        (gg.relu, "f16", 1040, "MUL_MAT"),
    ],
)
def test_a_large_matmul_after_a_relu_skips_its_zeros(activation, dtype, width, op):
    w = gg.const(lambda: pytest.fail("planning reads no weights"), dtype, (width, 4096))
    out = gg.mul_mat(w, activation(gg.input("x", (1, 4096))))
    assert gg.compile(out, Planner("cuda", CudaBackend)).steps[-1].ops[-1] == op


def test_mma_sync_takes_tiles_whose_operands_fit_in_its_registers():
    out = gg.mul_mat(gg.input("w", (14336, 4096), "f16"), gg.input("x", (2048, 4096)))
    ampere = dataclasses.replace(ADA, architecture=80, sm_count=108, shared_bytes=155 << 10)
    *_, gemm = matmul_launches(gg.Span.unfused([out], gg.Options()), ampere)
    row_tiles, split_tiles, splits = gemm.arguments[-3:]
    tiles = gemm.blocks[0] - split_tiles * (splits - 1)
    assert (row_tiles, tiles // row_tiles) == (2048 // 128, 14336 // 256)
