"""Launches a row program, and gives the arguments that every generated program takes."""

from ggpy import Span
from ggpy.codegen.ir.lower import MIN_WIDTH, Lowered, lower
from ggpy.codegen.ir.program import LONGEST_SUM, ROWS, RowProgram
from ggpy.graph.dims import smaller
from ggpy.graph.dtypes import QUANTISED
from ggpy.rounding import ceil_div
from ggpy_cpu.kernels import packed
from ggpy_cpu.kernels.row_program import LONGEST_KEPT, Slot
from ggpy_cpu.kernels.rows import SEGMENT, has_segments, run_rows
from ggpy_cpu.runtime.compiler import native, routine_address
from ggpy_cpu.runtime.launch import Call, Fields, Launch
from ggpy_cpu.target import Target

THRESHOLDS = {"width": [MIN_WIDTH, SEGMENT, 8 * LONGEST_SUM, 16 * LONGEST_SUM, LONGEST_KEPT]}
"""Sums are split from `LONGEST_SUM` vectors on, of 8 lanes or of 16."""


def program_fields(lowered: Lowered, target: Target) -> Fields:
    """What `Row` asks of a launch."""
    program, tensors, sizes = lowered
    fields = {f"buffer{at}": x for at, x in enumerate(tensors)}
    numbers = {f"size{at}": size for at, size in enumerate(sizes)}
    for part in program.prologues + program.parts:
        for buffer in {part.values[at].data.buffer for at in part.find("load")}:
            if (table := tensors[buffer]).dtype in QUANTISED:
                numbers[f"k_size{buffer}"] = table.shape[-1]
                numbers[f"expand{buffer}"] = routine_address(target, packed.expand, table.dtype)
    return {**fields, **numbers}


def work_of(program: RowProgram, rows: int) -> int:
    return rows * program.width * (1 + sum(value.wide for value in program.values))


def launch(span: Span, target: Target) -> Launch:
    lowered = lower(span)
    (part,), rows = lowered.program.parts, lowered.sizes[ROWS]
    kernel = native(target, run_rows, Slot.of(lowered.program, part))
    width = part.width if part.columns is None else lowered.sizes[part.columns]
    segments = ceil_div(width, SEGMENT) if has_segments(part) else smaller(width, 1)
    fields = {**program_fields(lowered, target), "segments": segments}
    work = work_of(part, rows) // part.width * width
    return Launch([[Call(kernel, fields, rows * segments, work)]])
