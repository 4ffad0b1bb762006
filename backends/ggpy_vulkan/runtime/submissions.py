"""Dividing a long plan among submissions. amdgpu and Windows reset a GPU when one takes 2 s."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ggpy.rounding import ceil_div, round_up
from ggpy_vulkan.runtime.dispatches import Dispatch

SUBMISSION_SECONDS = 0.05
"""The work in one submission, at the device's measured speed. That leaves a factor of 40 for
kernels that are far from the peak, and for clocks that fall later."""


class Speed(NamedTuple):
    """What a device does in a second."""

    flops: float = math.inf  # in f32
    nbytes: float = math.inf

    def seconds(self, dispatch: Dispatch) -> float:
        return max(dispatch.flops / self.flops, dispatch.nbytes / self.nbytes)


def submissions(
    dispatches: Iterable[Dispatch], speed: Speed, min_blocks: int
) -> list[list[Dispatch]]:
    """A dispatch that is too long by itself is cut too, at multiples of `min_blocks`. One with
    fewer blocks than that has only a part of the device's speed."""
    groups: list[list[Dispatch]] = [[]]
    total = 0.0
    for dispatch in dispatches:
        for part in _parts(dispatch, speed.seconds(dispatch), min_blocks):
            seconds = speed.seconds(part) * max(min_blocks / part.blocks, 1)
            if total and seconds and total + seconds > SUBMISSION_SECONDS:
                groups.append([])
                total = 0.0
            groups[-1].append(part)
            total += seconds
    return groups


def _parts(whole: Dispatch, seconds: float, min_blocks: int) -> Iterator[Dispatch]:
    if seconds <= SUBMISSION_SECONDS:
        yield whole
        return
    size = round_up(ceil_div(whole.blocks, math.ceil(seconds / SUBMISSION_SECONDS)), min_blocks)
    for first in range(0, whole.blocks, size):
        blocks = min(size, whole.blocks - first)
        flops, nbytes = (x * blocks / whole.blocks for x in (whole.flops, whole.nbytes))
        waits = whole.waits and not first
        yield Dispatch(whole.code, blocks, whole.values, waits, flops, nbytes, first)
