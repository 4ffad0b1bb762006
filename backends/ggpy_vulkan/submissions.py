"""Dividing a long plan among submissions. amdgpu and Windows reset a GPU when one takes 2 s."""

import math
from collections.abc import Iterable, Iterator

from ggpy.rounding import ceil_div
from ggpy_vulkan.dispatches import Dispatch


def submissions(
    dispatches: Iterable[Dispatch], most_work: float, least_blocks: int
) -> list[list[Dispatch]]:
    """A dispatch with more than `most_work` is cut too, but not into less than `least_blocks`."""
    groups: list[list[Dispatch]] = [[]]
    work = 0.0
    for dispatch in dispatches:
        for piece in _pieces(dispatch, most_work, least_blocks):
            if work and piece.work and work + piece.work > most_work:
                groups.append([])
                work = 0.0
            groups[-1].append(piece)
            work += piece.work
    return groups


def _pieces(whole: Dispatch, most_work: float, least_blocks: int) -> Iterator[Dispatch]:
    count = min(math.ceil(whole.work / most_work), whole.blocks // least_blocks)
    if count < 2:
        yield whole
        return
    size = ceil_div(whole.blocks, count)
    for first in range(0, whole.blocks, size):
        blocks = min(size, whole.blocks - first)
        work, waits = whole.work * blocks / whole.blocks, whole.waits and not first
        yield whole._replace(first_block=first, blocks=blocks, work=work, waits=waits)
