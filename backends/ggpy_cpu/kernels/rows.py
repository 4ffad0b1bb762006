"""The row program's skeleton. An item is a row, or a stretch of one that has no reductions."""

from ggpy import Span
from ggpy.codegen.ir.lower import lower
from ggpy.codegen.ir.program import REDUCTIONS, ROWS, RowProgram
from ggpy_cpu.kernels.evaluate import Row, Slot, columns_between, program_fields
from ggpy_cpu.launch import Call, Launch
from ggpy_cpu.native import native
from ggpy_cpu.target import Target
from ggpy_cpu.vector.code import Code

STRETCH = 4096


def _stretches(program: RowProgram) -> int:
    whole = program.find(*REDUCTIONS) or any(store.per_row for store in program.stores)
    return 1 if whole else -(-program.width // STRETCH)


def work_of(program: RowProgram, rows: int) -> int:
    return rows * program.width * (1 + sum(value.wide for value in program.values))


def launch(span: Span, target: Target) -> Launch:
    lowered = lower(span)
    (part,), rows = lowered.program.parts, lowered.sizes[ROWS]
    kernel = native(target, _rows, Slot.of(lowered.program, part))
    call = Call(
        kernel, program_fields(lowered, target), rows * _stretches(part), work_of(part, rows)
    )
    return Launch([[call]])


def _rows(code: Code, slot: Slot) -> None:
    stretches = _stretches(slot.program)
    for item in code.loop(*code.items()):
        row, stretch = divmod(item, stretches)
        start = stretch * STRETCH
        part = columns_between(code, slot.program.width, start, start + STRETCH)
        Row(code, slot, row).write({}, stores=True, columns=part if stretches > 1 else None)
