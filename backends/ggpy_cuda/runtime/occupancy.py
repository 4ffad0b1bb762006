"""Keeps one block of each kernel on each SM, where kernels overlap under PDL.

An SM has two slots: one for a block of the running kernel, and one for a block of the next. The GPU
gives a block the first slot that becomes free. If a kernel leaves a slot empty, a later kernel gets
two blocks on that SM, and the whole GPU waits for them. So grids are padded with filler blocks,
which only occupy a slot. One slot is also a little larger than the other, and kernels take turns.
An SM cannot hold two blocks of the larger size. So if it ever gets two blocks of one kernel, it has
one of each again two kernels later.
"""

import itertools
from collections.abc import Collection, Sequence

from ggpy_cuda.runtime.launch import RESERVED_BYTES, STATIC_SHARED_BYTES, Code, Gpu

MAX_BETWEEN = 4
"""Up to this many small kernels between two half-SM kernels get filler blocks too."""
SLOT_MARGIN = 1 << 10
FILLER_CYCLES, MATVEC_FILLER_CYCLES = 800, 1400
"""How long a filler block stays after the previous kernel ends, so that the slots which that kernel
freed are taken first. The shortest kernels, and the shortest matvecs, take about as long."""


def with_filler_blocks(codes: Sequence[Code | None], blocks: Sequence[int], gpu: Gpu) -> set[int]:
    """The places of the launches that get filler blocks. A copy has no code."""
    if not gpu.has_pdl:
        return set()
    fits = [
        code is not None
        and count <= gpu.sm_count
        and code.pdl
        and (code.half_sm or 2 * code.shared_bytes <= gpu.shared_bytes)
        for code, count in zip(codes, blocks)
    ]
    halves = [at for at, code in enumerate(codes) if code and fits[at] and code.half_sm]
    chosen = set(halves)
    for first, last in itertools.pairwise(halves):
        if last - first - 1 <= MAX_BETWEEN and all(fits[first:last]):
            chosen.update(range(first, last))
    return chosen


def on_every_sm(wide: int, tall: int, gpu: Gpu) -> tuple[int, int]:
    """The grid with its filler blocks."""
    return (gpu.sm_count, 1) if tall == 1 else (wide, gpu.sm_count // wide)


def shared_bytes_of_slots(
    codes: Sequence[Code | None], filled: Collection[int], gpu: Gpu
) -> dict[int, int]:
    """The shared memory, static and dynamic, that a block takes, by the place of its launch."""
    half = (gpu.shared_bytes + STATIC_SHARED_BYTES + RESERVED_BYTES) // 2 - RESERVED_BYTES
    smaller, larger = half - SLOT_MARGIN, half + SLOT_MARGIN
    sizes = {  # when one of these leaves, the hole is a whole slot
        at: smaller
        for at, code in enumerate(codes)
        if gpu.has_pdl and code and code.half_sm and code.shared_bytes > gpu.shared_bytes // 4
    }
    for at in sorted(filled):
        sizes[at] = smaller if sizes.get(at - 1) == larger else larger
    return sizes
