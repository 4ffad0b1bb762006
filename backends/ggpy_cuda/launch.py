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
    warpgroups: bool = False  # whether it has Hopper's matrix instructions and copy engine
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
    takes_half: bool = False
    """Whether it is made to share each processor with the kernel before or after it."""


class Scratch(NamedTuple):
    """Memory that lasts for one span. All of a span's launches get the same."""

    nbytes: int


class Launch(NamedTuple):
    """A tensor arrives as a pointer to its first element, and every number as 64 bits."""

    code: Code
    blocks: tuple[int, int]
    arguments: tuple[Tensor | Scratch | int, ...]
    reads_once: bool = False  # whether its weights are of no more use in the cache once read
    grid: tuple[int, int] | None = None  # if it has spare blocks after these


Launches = Callable[[Card], list[Launch]]
