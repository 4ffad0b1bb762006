"""What a kernel of this backend hands to `record`. None of it needs a device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ggpy import Tensor

THREADS = 256


@dataclass(frozen=True)
class Card:
    """What generated code depends on."""

    architecture: int  # 90 for compute capability 9.0
    processors: int
    shared_bytes: int  # the most that a block may have
    warpgroups: bool = False  # whether it has Hopper's matrix instructions
    tile_flops: tuple[tuple[str, float], ...] = ()  # what `ggpy tune` measured, by shape

    @property
    def overlaps(self) -> bool:
        """Whether a kernel can start while the one before it runs."""
        return self.architecture >= 90


class Code(NamedTuple):
    """A kernel's source, and the block that it runs in."""

    name: str
    source: str
    threads: int = THREADS
    shared_bytes: int = 0
    starts_early: bool = True
    """Whether it may start while the kernel before it runs. Blocks that do are packed onto the
    first processors to fall free, which is slow for a few small blocks that run long."""


class Scratch(NamedTuple):
    """Memory that lasts for one span. All of a span's launches get the same."""

    nbytes: int


class Launch(NamedTuple):
    """A tensor arrives as a pointer to its first element, and every number as 64 bits."""

    code: Code
    blocks: tuple[int, int]
    arguments: tuple[Tensor | Scratch | int, ...]


Launches = Callable[[Card], list[Launch]]


def on_every_processor(launch: Launch, card: Card) -> Launch:
    """For a kernel that shares each processor with its neighbour, and whose spare blocks call
    `keep_place`. If each such kernel takes just one of every processor's two places, the next finds
    one free on each. Otherwise some processors get two of its blocks, and all wait for those."""
    if not card.overlaps or launch.blocks[0] > card.processors:
        return launch
    over_a_third = card.shared_bytes * 3 // 8
    code = launch.code._replace(shared_bytes=max(launch.code.shared_bytes, over_a_third))
    return launch._replace(code=code, blocks=(card.processors, 1))
