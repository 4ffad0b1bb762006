"""The row kernel template. A work item is a row, or a segment of one that has no reductions."""

from functools import partial

from ggpy.codegen.ir.program import REDUCTIONS, RowProgram
from ggpy_cpu.kernels.row_program import Row, Slot, columns_between, columns_to
from ggpy_cpu.kernels.vector.code import Code

SEGMENT = 4096


def has_segments(program: RowProgram) -> bool:
    whole = program.find(*REDUCTIONS) or any(store.per_row for store in program.stores)
    return not whole and program.width > SEGMENT


def run_rows(code: Code, slot: Slot) -> None:
    program = slot.program
    for item in code.loop(*code.items()):
        row, part = item, None
        if has_segments(program):
            row, segment = divmod(item, code.field("segments"))
            start = segment * SEGMENT
            part = columns_between(code, program.width, start, start + SEGMENT)
            if program.columns is not None:
                stop = (start + SEGMENT).at_most(code.field(f"size{program.columns}"))
                part = partial(columns_to, code, start, stop)
        Row(code, slot, row).write({}, stores=True, columns=part)
