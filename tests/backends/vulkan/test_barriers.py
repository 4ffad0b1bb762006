"""The validation layers cannot see what a shader touches through an address; these tests do."""

import numpy as np
from hypothesis import given, strategies as st

import ggpy as gg
from ggpy.runtime.hazards import Hazards
from tests.graphs import compile_on

RANGES = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 6)), max_size=3)


@given(st.lists(st.tuples(RANGES, RANGES), max_size=30))
def test_a_launch_waits_exactly_when_a_byte_is_shared_with_a_write(launches):
    hazards, read, written = Hazards(), set(), set()
    for launch in launches:
        reads, writes = ([(start, start + size) for start, size in side] for side in launch)
        reading, writing = ({at for x in side for at in range(*x)} for side in (reads, writes))
        conflict = bool(written & (reading | writing) or read & writing)
        assert hazards.must_wait(reads, writes) == conflict
        read, written = (reading, writing) if conflict else (read | reading, written | writing)


def barriers(backend, monkeypatch, outputs):
    noted = []
    monkeypatch.setattr(backend.device, "record", lambda dispatches, used: noted.extend(dispatches))
    compile_on("vulkan", outputs, fuse=False)
    return [(dispatch.code.name, dispatch.waits) for dispatch in noted]


def test_independent_steps_run_side_by_side(vulkan, monkeypatch):
    x = gg.input("x", 64)
    found = barriers(vulkan, monkeypatch, gg.exp(x) + gg.sin(x))
    assert [waits for _, waits in found] == [False, False, True]


def test_tiles_wait_for_their_prologues_and_scratch_is_not_overwritten_early(vulkan, monkeypatch):
    x, w = gg.input("x", (40, 64)), gg.const(np.ones((16, 64)))
    found = barriers(vulkan, monkeypatch, [gg.mul_mat(w, x), gg.mul_mat(w[:8], x)])
    assert found == [("prologues", False), ("gemm", True), ("prologues", True), ("gemm", True)]


def test_a_scatter_waits_for_the_copy_that_it_starts_from(vulkan, monkeypatch):
    written = gg.set_rows(gg.input("table", (4, 8)), gg.input("rows", (1, 8)), gg.const([2]))
    assert barriers(vulkan, monkeypatch, written) == [("copy", False), ("row_program", True)]


def test_the_passes_over_a_long_row_stay_together_when_split_k_needs_more_scratch(least):
    long = gg.input("long", (1, gg.dim("width", 2**18, least=2**16)))
    x, w = gg.input("x", (gg.dim("rows", 2048, least=33), 1024)), gg.const(np.ones((8, 1024)))
    plan = gg.compile([gg.sum_rows(long), gg.mul_mat(w, x)], least, fallback=False)
    total, product = plan(long=np.ones((1, 2**16)), x=np.ones((33, 1024)))
    assert (total, *np.unique(product)) == (2**16, 1024)
