"""Spreading the blocks of kernels that overlap.

A processor has two places: one for a block of the running kernel, and one for a block of the next.
The card gives a block whichever place falls free. If a kernel leaves some processor's place empty,
a later one gets two blocks there, and all wait for those. So kernels get spare blocks, which only
keep a place.
"""

import itertools
from collections.abc import Sequence

from ggpy.runtime.backend import Copy
from ggpy_cuda.launch import Card, Launch

MOST_BETWEEN = 4
"""Up to this many small kernels between two that take half a processor get spare blocks too."""


def with_spare_blocks(work: Sequence[Launch | Copy], card: Card) -> list[Launch | Copy]:
    def fits(task: Launch | Copy) -> bool:
        if isinstance(task, Copy) or not (card.overlaps and task.code.starts_early):
            return False
        small = task.code.takes_half or 2 * task.code.shared_bytes <= card.shared_bytes
        return small and task.blocks[0] * task.blocks[1] <= card.processors

    halves = [
        at for at, x in enumerate(work) if isinstance(x, Launch) and x.code.takes_half and fits(x)
    ]
    chosen = set(halves)
    for first, last in itertools.pairwise(halves):
        if last - first - 1 <= MOST_BETWEEN and all(map(fits, work[first:last])):
            chosen.update(range(first, last))
    return [
        _on_every_processor(task, card) if isinstance(task, Launch) and at in chosen else task
        for at, task in enumerate(work)
    ]


def _on_every_processor(launch: Launch, card: Card) -> Launch:
    wide, tall = launch.blocks
    grid = (card.processors, 1) if tall == 1 else (wide, card.processors // wide)
    over_a_third = card.shared_bytes * 3 // 8
    code = launch.code._replace(shared_bytes=max(launch.code.shared_bytes, over_a_third))
    return launch._replace(code=code, grid=grid)
