import ctypes
import mmap
import sys

import numpy as np
import pytest

import ggpy as gg
from ggpy_cpu import CpuBackend
from ggpy_cpu.kernels import gemm_f32, gemm_q8
from ggpy_cpu.runtime.compiler import assembly
from ggpy_cpu.target import TARGETS, lacking
from tests.measures import nmse


@pytest.mark.parametrize(
    ("name", "dot", "look_up", "multiply"),
    [
        ("avx512", "vpdpbusd", "vpshufb", "%zmm"),
        ("avx512bw", "vpmaddwd", "vpshufb", "%zmm"),
        ("avxvnni", "vpdpbusd", "vpshufb", "vfmadd"),
        ("avx2", "vpmaddwd", "vpshufb", "vfmadd"),
        ("i8mm", "smmla", "tbl", "fmla"),
        ("neon", "sdot", "tbl", "fmla"),
    ],
)
def test_each_target_compiles_to_its_own_instructions(name, dot, look_up, multiply):
    text = assembly(TARGETS[name], gemm_q8.integer_gemm, "iq4_nl")
    assert dot in text
    assert look_up in text
    assert multiply in assembly(TARGETS[name], gemm_f32.plain_gemm, "f16")


def test_a_target_that_cannot_run_here_is_refused():
    foreign = next(name for name, target in TARGETS.items() if lacking(target))
    with pytest.raises(gg.BackendError, match=f"{foreign} needs .* which this CPU lacks"):
        CpuBackend(target=foreign)
    with pytest.raises(gg.BackendError, match="unknown target 'mmx'; known: amx"):
        CpuBackend(target="mmx")


def before_a_guard_page(values, path):
    """A read-only map of the values, which ends where readable memory does."""
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    path.write_bytes(values.tobytes().rjust(size) + bytes(mmap.PAGESIZE))
    memory = np.memmap(path, np.uint8, "r")
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[size - values.nbytes : size].view(values.dtype).reshape(values.shape)


@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
@pytest.mark.parametrize("kind", [np.float16, np.float32])
def test_consts_are_read_in_place_and_never_past_their_end(cpu, compiled, kind, tmp_path):
    rng = np.random.default_rng(0)
    values = before_a_guard_page(rng.standard_normal((11, 43)).astype(kind), tmp_path / "w")
    w, wide = gg.const(values), values.astype(np.float64)
    assert np.shares_memory(w.buffer(cpu).memory, values)
    assert nmse(compiled(gg.sum_rows(w))(), wide.sum(1, keepdims=True)) < 1e-12
    for rows in (1, 9):
        x = rng.standard_normal((rows, 43))
        assert nmse(compiled(gg.mul_mat(w, gg.const(x)))(), x @ wide.T) < 1e-12
        y = gg.flash_attn_ext(gg.const(x)[None, None], w[None, None], w[None, None], scale=0)
        assert nmse(compiled(y)()[0, :, 0], np.tile(wide.mean(0), (rows, 1))) < 1e-12
