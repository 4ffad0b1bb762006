"""The shaders of a GPU are valid SPIR-V, with or without a device."""

import ctypes
import math
from dataclasses import replace

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy.codegen.gpu.ranges import every
from ggpy.codegen.ir.lower import lower
from ggpy.runtime.backend import Buffer, Run
from ggpy_tools.conformance.operands import COMMON_TYPES
from ggpy_vulkan import VulkanBackend
from ggpy_vulkan.ops.matmul.mma_gemm import mma_launches
from ggpy_vulkan.ops.matmul.mma_tiles import best_tile
from ggpy_vulkan.runtime.compiler import find_compiler, spirv
from tests.backends.vulkan.emulation import HOPPER
from tests.weights import FLOATS, random_weight

RADEON = replace(HOPPER, subgroup=64, mma=False, shared_bytes=32 << 10, push_bytes=128, sm_count=48)


class DryRun(gg.Backend):
    """Compiles and validates a plan's shaders, and runs nothing."""

    registry, rates = VulkanBackend.registry, VulkanBackend.rates
    read = write = None

    def __init__(self, gpu, compiler):
        super().__init__("vulkan")
        self.gpu, self.compiler, self.binaries = gpu, compiler, {}

    def allocate(self, nbytes):
        return Buffer(None, 0, nbytes)

    def store(self, const):
        return self.allocate(const.nbytes)

    def record(self, tasks, buffers, options):
        codes = [
            x.code for run in tasks if isinstance(run, Run) for x in every(run.launch(self.gpu))
        ]
        validate = ctypes.CDLL(str(self.compiler)).glslang_validateSPIRV
        validate.restype = ctypes.c_bool
        for code in set(codes) - self.binaries.keys():
            binary = self.binaries[code] = spirv(code, self.compiler)
            assert code.shared_bytes <= self.gpu.shared_bytes
            assert validate(binary, len(binary) // 4)

    record_dims = record


class NoShaders(DryRun):
    def record(self, tasks, buffers, options):
        pass


@pytest.fixture
def compiler(lacking):
    try:
        found = find_compiler()
    except gg.BackendError as error:
        lacking("vulkan", str(error))
    if found.stem == "glslc":
        lacking("vulkan", "glslc has no validator of SPIR-V")
    return found


@pytest.mark.parametrize("gpu", [HOPPER, RADEON], ids=["hopper", "radeon"])
def test_every_format_compiles_to_matrices_and_byte_dots(gpu, compiler):
    for dtype in sorted({*COMMON_TYPES, "iq2_xs"} - {"i32"}):
        backend = DryRun(gpu, compiler)
        w, _ = random_weight(np.random.default_rng(0), dtype, (4096, 256))
        for rows in (1, 50):
            gg.compile(gg.mul_mat(w, gg.input("x", (rows, 256))), backend, fallback=False)
        binaries = {code.name: binary for code, binary in backend.binaries.items()}
        assert b"SPV_KHR_cooperative_matrix" in binaries["mma_gemm" if gpu.mma else "gemm"]
        assert (b"SPV_KHR_integer_dot_product" in binaries["matvec"]) == (dtype not in FLOATS)


@pytest.mark.parametrize("dtype", ["f16", "f32", "q6_k"])
def test_every_program_has_a_tile_that_fits(dtype):
    small, x = replace(HOPPER, shared_bytes=32 << 10), gg.input("x", (200, 1024))
    weights = [random_weight(np.random.default_rng(0), dtype, (64, 1024))[0] for _ in range(4)]
    for count in (1, 4):
        product = math.prod(
            (gg.mul_mat(w, x) for w in weights[1:count]), start=gg.mul_mat(weights[0], x)
        )
        (step,) = gg.compile(product, NoShaders(small, None), fallback=False).steps
        for rows in (5, 24, 48, 96, 128, 2048):
            lowered = lower(step.span)
            launches = mma_launches(
                lowered, None, small, best_tile(lowered.program, small, rows, 1, None)
            )
            assert launches[-1].code.shared_bytes <= small.shared_bytes


@pytest.mark.parametrize(("count", "rows"), [(1, 3), (4, 1), (4, 8)])
def test_a_matvec_without_shuffles_has_room_for_its_partial_sums(count, rows):
    gpu = replace(RADEON, subgroup=1, matrices=False, shared_bytes=16 << 10, sm_count=24)
    x = gg.input("x", (rows, 8192))
    first, *others = (gg.mul_mat(gg.input(f"w{n}", (2048, 8192), "f16"), x) for n in range(count))
    (step,) = gg.compile(math.prod(others, start=first), NoShaders(gpu, None)).steps
    code = step.kernel.build(step.span)(gpu)[-1].code
    assert code.name == "matvec" and code.shared_bytes <= gpu.shared_bytes


@pytest.mark.parametrize(("name", "kernel"), [("rwkv7", "chunk_pass"), ("llama", "attention")])
def test_a_models_shaders_serve_every_prompt_length(shared, compiler, name, kernel):
    backend = DryRun(HOPPER, compiler)
    model = llm.load(shared / "models" / "gguf" / f"{name}.gguf", backend=backend, fallback=False)
    model.plan(tokens=1), model.plan(tokens=16)
    before = set(backend.binaries)
    assert kernel in {code.name for code in before}
    assert not model.plan(tokens=128).has_fixed_shapes
    assert set(backend.binaries) == before


@pytest.mark.parametrize("gpu", [HOPPER, RADEON], ids=["hopper", "radeon"])
@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_attention_rounds_only_when_fast(gpu, precision, compiler):
    backend, cache = DryRun(gpu, compiler), gg.input("cache", (1, 2, 512, 256), "f16")
    out = gg.flash_attn_ext(gg.input("q", (1, 8, 64, 256)), cache, cache)
    gg.compile(out, backend, fallback=False, precision=precision)
    (binary,) = backend.binaries.values()
    assert (b"SPV_KHR_cooperative_matrix" in binary) == (precision == "fast")


def test_offsets_past_two_billion_are_64_bits_wide(compiler):
    backend, rows = DryRun(HOPPER, compiler), 2**20 + 8
    w, x = gg.input("w", (rows, 2048), "f16"), gg.input("x", (rows, 2048))
    keys = w.reshape(1, 1, rows * 32, 64)
    heads = x.reshape(1, rows, 32, 64)
    outputs = [gg.mul_mat(w, gg.norm(x[:1], 1e-5)), gg.mul_mat(w[:64], x), gg.soft_max(x)]
    outputs += [gg.flash_attn_ext(heads[:, :1], keys, keys), gg.cumsum(x), gg.argsort(x)]
    outputs += gg.rwkv_wkv7(*[heads] * 6, gg.input("state", (1, 32, 64, 64)))
    for form in ("recurrent", "chunked"):
        gg.compile(outputs, backend, fuse=False, fallback=False, form=form)
    wide = {code.name for code in backend.binaries if "#define index int64_t" in code.source}
    assert wide == {
        "matvec",
        "prologues",
        "gemm",
        "row_program",
        "attention",
        "cumsum",
        "sort",
        "recur",
        "chunk_before",
        "chunk_pass",
        "chunk_after",
    }
