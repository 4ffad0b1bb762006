"""Dividing a long plan among submissions. amdgpu and Windows reset a GPU when one takes 2 s."""

import math
from collections.abc import Iterable, Iterator

from ggpy.rounding import ceil_div
from ggpy_vulkan.runtime.dispatches import Dispatch


def submissions(
    dispatches: Iterable[Dispatch], max_work: float, min_blocks: int
) -> list[list[Dispatch]]:
    """A dispatch with more than `max_work` is cut too, but not into less than `min_blocks`."""
    groups: list[list[Dispatch]] = [[]]
    work = 0.0
    for dispatch in dispatches:
        for part in _parts(dispatch, max_work, min_blocks):
            if work and part.work and work + part.work > max_work:
                groups.append([])
                work = 0.0
            groups[-1].append(part)
            work += part.work
    return groups


def _parts(whole: Dispatch, max_work: float, min_blocks: int) -> Iterator[Dispatch]:
    count = min(math.ceil(whole.work / max_work), whole.blocks // min_blocks)
    if count < 2:
        yield whole
        return
    size = ceil_div(whole.blocks, count)
    for first in range(0, whole.blocks, size):
        blocks = min(size, whole.blocks - first)
        work, waits = whole.work * blocks / whole.blocks, whole.waits and not first
        yield whole._replace(first_block=first, blocks=blocks, work=work, waits=waits)
