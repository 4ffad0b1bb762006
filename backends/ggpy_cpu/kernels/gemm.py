"""What the GEMM routines share: their arguments, and the loop over register tiles.

A routine multiplies a block of inputs by a block of weights, into a thread's scratch memory. It
takes all sizes at run time, so there is one for each weight format, and generated kernels call it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ggpy.rounding import round_up
from ggpy_cpu.kernels.vector.code import Code, Index, Pointer, Variable
from ggpy_cpu.kernels.vector.values import Value
from ggpy_cpu.target import Target, Tile

PREFETCH_BYTES = 512
"""A matvec reads several distant streams at once, which is faster than one, each so far ahead."""
PANEL_FLOATS = 8192
"""The size of the staging buffer into which a routine packs a panel of weights."""


def pitch_for(columns: int, target: Target) -> int:
    """Routines write whole tiles, so a row of results needs this much room."""
    return round_up(columns, target.widest_tile) + target.widest_tile


def results(code: Code, *shapes: tuple[int, int]) -> Pointer:
    """Scratch for a block of any of these shapes. A panel may begin before its first column."""
    count = max(rows * pitch_for(columns, code.target) for rows, columns in shapes)
    return code.scratch(code.lanes + count).at(code.lanes)


class Gemm(NamedTuple):
    """`out[row * out_pitch + column] = sum(x[row * x_pitch + k] * weights[start + column * stride
    + k])`, over each k below `k_size`."""

    weights: Pointer
    start: Value
    stride: Value
    k_size: Value
    columns: Value
    x: Pointer
    x_pitch: Value
    rows: Value
    out: Pointer
    out_pitch: Value
    panel: Pointer

    @staticmethod
    def declare(code: Code, dtype: str) -> "Gemm":
        def pointer(dtype: str) -> Pointer:
            return Pointer(code.parameter("ptr"), dtype)

        def numbers(count: int) -> list[Value]:
            return [code.parameter() for _ in range(count)]

        weights, inputs = [pointer(dtype), *numbers(4)], [pointer("f32"), *numbers(2)]
        return Gemm._make([*weights, *inputs, pointer("f32"), *numbers(1), pointer("f32")])

    def tiles(
        self, tile: Tile, column: Index, fresh: Value
    ) -> Iterator[tuple[list[Pointer], list[list[Variable]]]]:
        """For each tile of rows: their inputs, and the sums to add to, which are then stored.

        Unless `fresh`, they are added to what is in `out`. That comes last, as a sum that ran on
        through all of K would drift.
        """
        code, done = self.rows.code, self.rows.like(0)
        for height in sorted({tile.rows, 4, 2, 1}, reverse=True):
            stop = self.rows - (self.rows - done) % height
            for first in code.loop(done, stop, height):
                rows = [first + row for row in range(height)]
                starts = [self.out.at(row * self.out_pitch + column) for row in rows]
                places = [[x.at(v * code.lanes) for v in range(tile.vectors)] for x in starts]
                totals = [[Variable(code.zeros()) for _ in row] for row in places]
                yield [self.x.at(row * self.x_pitch) for row in rows], totals
                for row_places, row_totals in zip(places, totals):
                    for place, total in zip(row_places, row_totals):
                        place.store(fresh.select(0, place.load(code.lanes)) + total.value)
            done = stop
