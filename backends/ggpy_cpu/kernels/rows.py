"""The row kernel template. A work item is a row, or a segment of one that has no reductions."""

from ggpy.codegen.ir.program import REDUCTIONS, RowProgram
from ggpy_cpu.kernels.row_program import Row, Slot, columns_between
from ggpy_cpu.kernels.vector.code import Code

SEGMENT = 4096


def count_segments(program: RowProgram) -> int:
    whole = program.find(*REDUCTIONS) or any(store.per_row for store in program.stores)
    return 1 if whole else -(-program.width // SEGMENT)


def run_rows(code: Code, slot: Slot) -> None:
    segments = count_segments(slot.program)
    for item in code.loop(*code.items()):
        row, segment = divmod(item, segments)
        start = segment * SEGMENT
        part = columns_between(code, slot.program.width, start, start + SEGMENT)
        Row(code, slot, row).write({}, stores=True, columns=part if segments > 1 else None)
