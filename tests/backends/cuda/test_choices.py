"""What the backend chooses, which needs no GPU. ggml's CUDA backend has these fusions by hand."""

import dataclasses
import re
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
from ggpy_cuda.runtime.occupancy import on_every_sm, shared_bytes_of_slots, with_filler_blocks
from ggpy_cuda.runtime.weights import access_policy_range, pack_together
from ggpy_tools.conformance.standins import Planner
from tests.backends.cuda.dry_run import ADA, HOPPER, DryRun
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
    assert on_every_sm(5, 16, HOPPER) == (5, 26)
    assert on_every_sm(128, 1, HOPPER) == (132, 1)


def test_neighbours_fit_an_sm_together_and_every_other_kernel_does_not_fit_twice():
    sm_bytes, reserved = 228 << 10, 1 << 10  # of an H100
    half, small = Code("half", "", shared_bytes=100 << 10, half_sm=True), Code("small", "")
    codes = [half, half, small, half, None, half, small]
    slots = {
        at: x + reserved for at, x in shared_bytes_of_slots(codes, {1, 2, 3, 5}, HOPPER).items()
    }
    assert [2 * slots[at] > sm_bytes for at in sorted(slots)] == [False, True, False, True, True]
    assert [slots[at] + slots[at + 1] for at in range(3)] == [sm_bytes] * 3
    assert min(slots.values()) > HOPPER.shared_bytes // 2 + reserved
    assert not shared_bytes_of_slots(codes, set(), ADA)


@pytest.mark.parametrize("rows", [1, 4, 40])
@pytest.mark.parametrize(("width", "may"), [(512, True), (511, False)])
def test_only_a_result_in_whole_sectors_may_lie_on_the_host(rows, width, may):
    x = gg.rms_norm(gg.input("x", (rows, 256)), 1e-5)
    y = gg.mul_mat(gg.const(np.ones((width, 256), np.float16)), x)
    (step,) = gg.compile([x, y], DryRun(HOPPER)).steps
    *prologue, last = matmul_launches(step.span, HOPPER)
    assert [each.shape for each in last.results] == [y.shape] * may
    assert not any(launch.results for launch in prologue)


def test_a_table_that_a_matmul_writes_in_part_stays_on_the_device():
    product = gg.mul_mat(gg.const(np.ones((512, 256), np.float16)), gg.input("x", (1, 256)))
    written = gg.set_rows(gg.input("table", (64, 512)), product, gg.input("ids", 1, "i32"))
    (step,) = gg.compile(written, DryRun(HOPPER)).steps
    assert [launch.results for launch in matmul_launches(step.span, HOPPER)] == [()]


@pytest.mark.parametrize("dtype", ["q4_k", "q6_k", "q8_0"])
def test_both_matrices_of_an_expert_are_staged(dtype):
    shape, backend = (16, 768, 2048), DryRun(HOPPER)
    zeros = np.zeros(nbytes(shape, dtype), np.uint8)
    x, ids = gg.input("x", (1, 1, 2048)), gg.input("ids", (1, 8), "i32")
    gate, up = (gg.mul_mat_id(gg.const(zeros, dtype, shape=shape), x, ids) for _ in range(2))
    gg.compile(gg.silu(gate) * up, backend)
    (code,) = backend.codes
    stages = re.findall(r"Matvec<Quants.*, (\d+), \d+, \d+> m", code.source)
    assert len(stages) == 2 and min(map(int, stages)) >= 2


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
