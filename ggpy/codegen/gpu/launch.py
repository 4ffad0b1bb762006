"""What the launches of both GPU backends have in common."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ggpy.codegen.gpu.ranges import by_range
from ggpy.codegen.gpu.writer import ThreadGroup
from ggpy.codegen.ir.lower import Lowered
from ggpy.codegen.ir.program import REDUCTIONS, ROWS, Program, RowProgram
from ggpy.fusion.registry import Kernel
from ggpy.fusion.span import Span
from ggpy.graph.dims import smaller
from ggpy.rounding import ceil_div, round_up

WIDTHS = (32, 256, 2048)


def gpu_kernel(launches: Callable[[Span, Any], Any], when: Any = (), **traits: Any) -> Kernel:
    """The scheduler passes the span, and the backend's `record` passes the GPU later."""
    return Kernel(lambda span: functools.partial(launches, span), when, **traits)


class RowBody(NamedTuple):
    """The code of a row program, and the threads that it needs."""

    source: str
    row_threads: int
    block_threads: int

    def blocks(self, rows: int) -> int:
        return ceil_div(rows * self.row_threads, self.block_threads)


def tile_count(part: RowProgram, group: ThreadGroup, width: int) -> str:
    """The expression of how many thread groups share a row."""
    tiles = group.tiles(width)
    if part.columns is None or tiles == 1:
        return str(tiles)
    return f"int((s{part.columns} + {group.lanes - 1}) / {group.lanes})"


def row_program_launches(
    lowered: Lowered,
    generate: Callable[[Program], tuple[Any, RowBody]],
    launch: Callable[[Any, Lowered, int], Any],
) -> list[Any]:
    """A width that depends on a dim has a kernel for each range, with as many lanes as suit it."""
    (part,), rows = lowered.program.parts, lowered.sizes[ROWS]
    if part.columns is None:
        code, body = generate(lowered.program)
        return [launch(code, lowered, body.blocks(rows))]
    width = lowered.sizes[part.columns]

    def up_to(most: int) -> list[Any]:
        code, body = generate(replace(lowered.program, parts=(replace(part, width=most),)))
        if body.row_threads > body.block_threads:
            body = body._replace(row_threads=round_up(width, body.block_threads))
        return [launch(code, lowered, body.blocks(rows * smaller(width, 1)))]

    return by_range(width, WIDTHS if part.find(*REDUCTIONS) else WIDTHS[:1], up_to)
