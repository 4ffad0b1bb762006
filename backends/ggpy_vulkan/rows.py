"""The kernel of a row program."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ggpy import Span
from ggpy.codegen.gpu.writer import Team
from ggpy.codegen.ir.lower import lower
from ggpy.codegen.ir.program import ROWS, Program, RowProgram
from ggpy.rounding import ceil_div
from ggpy_vulkan.launch import Card, Code, Launch, Launches
from ggpy_vulkan.source import GlslWriter, Shader, Use, filled, program_launch


class RowBody(NamedTuple):
    source: str
    row_threads: int
    block_threads: int

    def blocks(self, rows: int) -> int:
        return ceil_div(rows * self.row_threads, self.block_threads)


def row_body(
    shader: Shader,
    program: Program,
    part: RowProgram,
    reach: int,
    results: Sequence[int] = (),
    use: Use | None = None,
) -> RowBody:
    """Code that walks `reach` columns of each row, does the stores, and uses the results."""
    team = Team.of_row(part, reach, shader.card.run, shader.threads, shader.card.most_held)
    writer, tiles = GlslWriter(shader, program, part, team), team.tiles(reach)
    body = writer.compute(
        [*part.stored, *results], lambda: writer.stores() + (use(writer) if use else "")
    )
    source = filled("rows.comp", lanes=team.lanes, tiles=tiles, run=team.run, body=body)
    return RowBody(source, tiles * team.lanes, shader.threads)


@functools.lru_cache(1024)
def _generated(program: Program, card: Card) -> tuple[Code, RowBody]:
    (part,), shader = program.parts, Shader(card)
    body = row_body(shader, program, part, part.width)
    return shader.finish_program("row_program", program, body.source), body


def row_launches(span: Span) -> Launches:
    lowered = lower(span)

    def launches(card: Card) -> list[Launch]:
        code, body = _generated(lowered.program, card)
        return [program_launch(code, lowered, body.blocks(lowered.sizes[ROWS]))]

    return launches
