"""An axis of an op, and the sizes at which kernels change their path along it."""

from collections.abc import Iterable
from dataclasses import dataclass

from ggpy.rounding import round_up

PAST_16_BITS = 66_001
"""Odd, and well past the 65,535 of a grid's limit and of a 16-bit index."""
POWERS = ((16, 32, 64, 128), (256, 512, 1024, 2048, 4096), (8192, 16384, 32768, 65536))
"""Vectors and tiles; blocks and shared memory; grids and indices."""
SLOWER = 4
"""The last class is costly, so an axis that is thinned at all takes that many times fewer of it."""

HIDDEN = (576, 896, 1536, 2880, 3584, 5120, 7168, 11008, 14336)
"""The widths of real models' layers."""
VOCABULARIES = (32_000, 50_257, 128_256, 151_936, 262_144)


@dataclass(frozen=True)
class Axis:
    """`usual` is its size while other axes grow; of several, the cases take each in turn.

    It takes one size in `every` of each class, and sibling families take the others. With an
    `every` of 0 it is not crossed at all.
    """

    usual: int | tuple[int, ...]
    every: int = 1
    step: int = 1  # all its sizes are multiples of this
    most: int | None = None
    models: tuple[int, ...] = ()  # a class of its own: the sizes of real models
    always: tuple[int, ...] = ()  # sizes that are never left to a sibling
    lean: int = 3  # its size when it makes way for another; at 1 or 2, many ops are trivial

    def usual_in(self, turn: int) -> int:
        return self.usual if isinstance(self.usual, int) else self.usual[turn % len(self.usual)]

    def making_way(self) -> list[int]:
        """Its sizes beside a long axis, from the most telling to the cheapest."""
        if isinstance(self.usual, int):
            lean = min(self.usual, round_up(self.lean, self.step))
        else:
            lean = min(self.usual)
        return [lean, min(lean, round_up(2, self.step)), self.step]

    def around(self, sizes: Iterable[int]) -> list[int]:
        """Each of the sizes and its neighbours, as far as the axis can take them."""
        centres = (round_up(size, self.step) for size in sizes)
        return self.allowed(at + side * self.step for at in centres for side in (-1, 0, 1))

    def allowed(self, sizes: Iterable[int]) -> list[int]:
        fitting = {size for size in sizes if size > 0 and size % self.step == 0}
        return sorted(size for size in fitting if size <= (self.most or size))

    def tops(self) -> list[int]:
        """Sizes just past a limit, from the largest down. A family takes the first that fits."""
        past = (power + self.step for powers in POWERS for power in powers[::-1])
        return self.allowed([round_up(PAST_16_BITS, self.step), *past])[::-1]

    def sizes(self, turn: int) -> list[int]:
        """Its share of each class, and one of each at least."""
        if not self.every:
            return []
        counted = self.allowed(self.step * count for count in range(1, 10))
        classes = [counted, self.allowed(self.models), *map(self.around, POWERS)]
        periods = [self.every] * (len(classes) - 1) + [self.every * SLOWER]
        chosen = set(self.allowed(self.always))
        for sizes, period in zip(classes, periods):
            chosen.update(share(sizes, period, turn))
        return sorted(chosen)


def share(sizes: list[int], every: int, turn: int) -> list[int]:
    """One size in `every`, and one at least. Consecutive turns leave none out."""
    every = min(every, len(sizes))
    return sizes[turn % every :: every] if sizes else []
