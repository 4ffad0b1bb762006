"""What a kernel of this backend hands to `record`. None of it needs a device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ggpy import Tensor
from ggpy.runtime.backend import Buffer

MOST_TRIPS = 65_535
"""Where a device `limits_loops`, a thread's loops get this many iterations in all."""


@dataclass(frozen=True)
class Card:
    """What generated code depends on."""

    subgroup: int  # 1 where shuffles are missing, or subgroups may have idle threads
    most_threads: int  # in a block
    shared_bytes: int
    push_bytes: int
    processors: int
    short_stores: bool  # of 16 bits
    byte_dots: bool
    matrices: bool  # cooperative ones, 16 x 16 x 16, from f16 to f32
    device_fences: bool  # whether a block can see what another block of its launch has stored
    software: bool  # it compiles slowly, so short code beats quick code
    limits_loops: bool  # it silently ends a shader's loops after MOST_TRIPS

    @property
    def threads(self) -> int:
        """The usual size of a block."""
        return min(64 if self.software else 256, self.most_threads)

    @property
    def run(self) -> int:
        """The neighbouring columns that a thread of a row program takes."""
        return 1 if self.software else 4

    @property
    def most_held(self) -> int:
        """The columns that a thread keeps in registers; longer rows are walked in several trips."""
        return 2 if self.software else 16


class Field(NamedTuple):
    """An argument of a kernel, which lies in its push constants or, past those, in a table."""

    name: str
    type: str


class Code(NamedTuple):
    name: str
    source: str
    pushed: tuple[Field, ...]
    tabled: tuple[Field, ...]
    shared_bytes: int


class Scratch(NamedTuple):
    """Memory that lasts for one span. All of a span's launches get the same."""

    nbytes: int
    start: int = 0

    @property
    def stop(self) -> int:
        return self.start + self.nbytes


class Counters(NamedTuple):
    """Words that are zero when a launch starts, and that it leaves so."""

    words: int


class Scale(NamedTuple):
    """The power of two that brings a const's values into the range of f16."""

    weights: Tensor


Argument = Tensor | Buffer | Scratch | Counters | Scale | int


class Launch(NamedTuple):
    """A tensor arrives as the address of its first element."""

    code: Code
    blocks: int
    arguments: Mapping[str, Argument]
    light: bool = False  # whether another launch does nearly all of its span's work


Launches = Callable[[Card], list[Launch]]
