"""The kernel of a row program."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ggpy import Span
from ggpy.codegen.gpu.writer import Team
from ggpy.codegen.ir.lower import lower
from ggpy.codegen.ir.program import ROWS, Program, RowProgram
from ggpy.rounding import ceil_div
from ggpy_cuda.launch import THREADS, Code, Launches
from ggpy_cuda.source import CudaWriter, filled, program_kernel, program_launch

RUN = 4
MOST_HELD = 16
"""A thread keeps up to this many columns in registers; longer rows are walked in several trips."""


class RowBody(NamedTuple):
    source: str
    lanes: int
    tiles: int  # teams for each row
    threads: int

    def blocks(self, rows: int) -> int:
        return ceil_div(rows * self.tiles * self.lanes, self.threads)


def row_body(
    program: Program,
    part: RowProgram,
    reach: int,
    results: Sequence[int] = (),
    use: Callable[[CudaWriter], str] = lambda writer: "",
    threads: int = THREADS,
) -> RowBody:
    """Code that walks `reach` columns of each row, does the stores, and uses the results."""
    team = Team.of_row(part, reach, RUN, threads, MOST_HELD)
    lanes, run, tiles = team.lanes, team.run, team.tiles(reach)
    writer, targets = CudaWriter(part, program.parameters, team), [*part.stored, *results]
    source = filled(
        "rows.cu",
        lanes=lanes,
        tiles=tiles,
        tile_width=lanes * run,
        run=run,
        early=writer.early(targets),
        body=writer.compute(targets, lambda: writer.stores() + use(writer)),
    )
    return RowBody(source, lanes, tiles, threads)


@functools.lru_cache(1024)
def _generated(program: Program) -> tuple[Code, RowBody]:
    (part,) = program.parts
    body = row_body(program, part, part.width)
    return program_kernel("row_program", program, body.source), body


def row_launches(span: Span) -> Launches:
    lowered = lower(span)
    code, body = _generated(lowered.program)
    return lambda card: [program_launch(code, lowered, body.blocks(lowered.sizes[ROWS]))]
