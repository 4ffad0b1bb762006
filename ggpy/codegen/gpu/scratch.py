"""The layout of activations in scratch memory, between a GEMM's prologue and its main kernel."""

from collections.abc import Iterable
from dataclasses import replace

from ggpy.codegen.ir.program import Dot, RowProgram, Value
from ggpy.rounding import round_up

K_TILE = 64
"""Rows are padded with zeros to a multiple of this."""
SCALES = "scales"
"""The encoding that holds one f32 for each row: the inverse of the scale of its f16 values."""


class ScratchLayout:
    """An array for each operand and encoding. Its byte offset is `rows` times its `start`."""

    def __init__(self) -> None:
        self.starts: dict[tuple[int, int, str], int] = {}  # by prologue, result and encoding
        self.row_bytes = 0

    def start(self, dot: Dot, encoding: str, value_bytes: int, k_tile: int = K_TILE) -> int:
        assert dot.operand
        key = (*dot.operand, encoding)
        if key not in self.starts:
            self.starts[key] = self.row_bytes
            self.row_bytes += 16 if encoding == SCALES else value_bytes * round_up(dot.k, k_tile)
        return self.starts[key]

    def of_prologue(self, which: int) -> dict[tuple[int, str], int]:
        return {key[1:]: start for key, start in self.starts.items() if key[0] == which}


def with_magnitudes(
    prologue: RowProgram, layout: Iterable[tuple[int, str]]
) -> tuple[RowProgram, dict[int, int]]:
    """The prologue, with a value for the largest magnitude of each result that is scaled."""
    values, largest = list(prologue.values), {}
    for result, encoding in layout:
        if encoding == SCALES:
            at = prologue.results[result]
            values.append(Value("abs", "f32", (at,), wide=values[at].wide))
            values.append(Value("largest", "f32", (len(values) - 1,)))
            largest[result] = len(values) - 1
    return replace(prologue, values=tuple(values)), largest
