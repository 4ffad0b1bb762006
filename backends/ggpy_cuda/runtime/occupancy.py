"""Keeps one block of each kernel on each SM, where kernels overlap under PDL.

An SM has two slots: one for a block of the running kernel, and one for a block of the next. The GPU
gives a block the first slot that becomes free. If a kernel leaves a slot empty, a later kernel gets
two blocks on that SM, and the whole GPU waits for them. So grids are padded with filler blocks,
which only occupy a slot.
"""

import itertools
from collections.abc import Sequence

from ggpy.runtime.backend import Copy
from ggpy_cuda.runtime.launch import Gpu, Launch

MAX_BETWEEN = 4
"""Up to this many small kernels between two half-SM kernels get filler blocks too."""


def with_filler_blocks(work: Sequence[Launch | Copy], gpu: Gpu) -> list[Launch | Copy]:
    def fits(task: Launch | Copy) -> bool:
        if isinstance(task, Copy) or not (gpu.has_pdl and task.code.pdl):
            return False
        small = task.code.half_sm or 2 * task.code.shared_bytes <= gpu.shared_bytes
        return small and task.blocks[0] * task.blocks[1] <= gpu.sm_count

    halves = [
        at for at, x in enumerate(work) if isinstance(x, Launch) and x.code.half_sm and fits(x)
    ]
    chosen = set(halves)
    for first, last in itertools.pairwise(halves):
        if last - first - 1 <= MAX_BETWEEN and all(map(fits, work[first:last])):
            chosen.update(range(first, last))
    return [
        _on_every_sm(task, gpu) if isinstance(task, Launch) and at in chosen else task
        for at, task in enumerate(work)
    ]


def _on_every_sm(launch: Launch, gpu: Gpu) -> Launch:
    wide, tall = launch.blocks
    grid = (gpu.sm_count, 1) if tall == 1 else (wide, gpu.sm_count // wide)
    over_a_third = gpu.shared_bytes * 3 // 8
    code = launch.code._replace(shared_bytes=max(launch.code.shared_bytes, over_a_third))
    return launch._replace(code=code, grid=grid)
