"""The matmul program's skeleton.

First the prologues write each input row to the workspace, in the forms that its weights want. Then
each part takes a block of rows and columns as an item: a routine multiplies it into scratch memory,
and the epilogue takes it from there while it is still in the cache.
"""

from typing import NamedTuple

from ggpy import Span
from ggpy.codegen.lower import Lowered, lower
from ggpy.codegen.program import PERIOD, ROWS, Dot, RowProgram
from ggpy.codegen.quants import GROUP
from ggpy.graph.dtypes import QUANTISED
from ggpy.graph.op import Kind
from ggpy_cpu.kernels import floats, integers, product
from ggpy_cpu.kernels.evaluate import Row, Slot, columns_between, program_fields
from ggpy_cpu.kernels.rows import work_of
from ggpy_cpu.launch import Call, Fields, Launch, Workspace
from ggpy_cpu.native import native
from ggpy_cpu.target import Target
from ggpy_cpu.vector.code import CACHE_LINE, Code, round_up

BLOCK_ROWS = 256
BLOCK_COLUMNS = 64
MATVEC_COLUMNS = 16
"""A matvec's items are narrow, so that many threads can share a small matrix."""


class Operand(NamedTuple):
    """A prologue's result in the workspace: as f32, or rounded for weights with this zero."""

    prologue: int
    result: int
    depth: int
    zero: int | None

    @property
    def pitch(self) -> int:
        """In words. An odd number of cache lines spreads the rows over the cache's sets."""
        words = self.depth if self.zero is None else self.depth // GROUP * integers.RECORD
        line = CACHE_LINE // 4
        return words if words < line else round_up(words, line) | line


def whole_quantised_rows(span: Span) -> str | None:
    for node in span.nodes_of(Kind.MATMUL):
        w = node.inputs[0]
        if w.dtype in QUANTISED and w.size:
            depth, (*batch, stride, _) = w.base.shape[-1], w.layout.strides
            steps = [step for step, size in zip(batch, w.shape) if size > 1]
            whole = w.shape[-1] == depth and not any(x % depth for x in (w.layout.offset, *steps))
            if not whole or (w.shape[-2] > 1 and stride != depth):
                return "its quantised weights are not whole, consecutive rows of their const"
    return None


def launch(span: Span, target: Target) -> Launch:
    lowered = lower(span)
    layout = _Layout(lowered, target, rounds=span.options.precision == "fast")
    parts = [layout.part(part) for part in lowered.program.parts]
    prologues = [layout.prologue(at) for at in range(len(lowered.program.prologues))]
    return Launch([prologues, parts], layout.workspace_bytes)


class _Layout:
    """The calls of one span, and the operands that pass between them."""

    def __init__(self, lowered: Lowered, target: Target, rounds: bool) -> None:
        self._program = lowered.program
        self._rows, self._period = lowered.sizes[ROWS], lowered.sizes[PERIOD]
        self._target = target
        self._rounds = rounds
        self._fields = program_fields(lowered, target)
        self._places: dict[Operand, Workspace] = {}
        self.workspace_bytes = 0

    def _dot_fields(self, at: int, dot: Dot) -> Fields:
        dtype, zero = self._program.parameters[dot.weights.buffer].dtype, None
        routine = floats.decoding_product if dtype in QUANTISED else floats.plain_product
        if dtype in QUANTISED and self._rounds:
            routine, zero = integers.integer_product, integers.zero_of(dtype, self._target)
        assert dot.operand
        operand = Operand(*dot.operand, dot.depth, zero)
        if operand not in self._places:
            self._places[operand] = Workspace(self.workspace_bytes)
            self.workspace_bytes += round_up(4 * self._rows * operand.pitch, CACHE_LINE)
        address = native(self._target, routine, dtype).address
        return {
            f"routine{at}": address,
            f"x{at}": self._places[operand],
            f"pitch{at}": operand.pitch,
        }

    def part(self, part: RowProgram) -> Call:
        slot, fields = Slot.of(self._program, part), dict(self._fields)
        for at, dot in slot.dots.items():
            fields.update(self._dot_fields(at, dot))
        columns = MATVEC_COLUMNS if self._period <= integers.FEW_ROWS else BLOCK_COLUMNS
        across, down = -(-part.width // columns), -(-self._period // BLOCK_ROWS)
        fields.update(columns=columns, across=across, down=down)
        items = self._rows // self._period * down * across
        work = self._rows * part.width * sum(dot.depth for dot in slot.dots.values())
        return Call(native(self._target, _part, slot), fields, items, work)

    def prologue(self, number: int) -> Call:
        """To be called after `part`, which finds the operands."""
        prologue = self._program.prologues[number]
        operands = [operand for operand in self._places if operand.prologue == number]
        places = {f"x{at}": self._places[operand] for at, operand in enumerate(operands)}
        kernel = native(self._target, _prologue, Slot.of(self._program, prologue), operands)
        return Call(kernel, {**self._fields, **places}, self._rows, work_of(prologue, self._rows))


def _prologue(code: Code, slot: Slot, operands: list[Operand]) -> None:
    results = slot.program.results
    for row in code.loop(*code.items()):
        places = {
            x: code.buffer(f"x{at}", "f32").at(row * x.pitch) for at, x in enumerate(operands)
        }
        unrounded = {results[x.result]: place for x, place in places.items() if x.zero is None}
        for result in results:
            if result not in unrounded:
                unrounded[result] = code.scratch(slot.program.width)
        Row(code, slot, row).write(unrounded, stores=True)
        for x, place in places.items():
            if x.zero is not None:
                integers.round_inputs(code, unrounded[results[x.result]], place, x.depth, x.zero)


def _part(code: Code, slot: Slot) -> None:
    items, width = code.items(), slot.program.width
    period, pitch = code.field(f"size{PERIOD}"), product.pitch_for(BLOCK_COLUMNS, code.target)
    panel = code.scratch(product.PANEL_FLOATS)
    blocks = {at: product.results(code, BLOCK_ROWS, BLOCK_COLUMNS) for at in slot.dots}
    for item in code.loop(*items):
        band, across = divmod(item, code.field("across"))
        matrix, down = divmod(band, code.field("down"))
        first = matrix * period + down * BLOCK_ROWS
        rows = (period - down * BLOCK_ROWS).at_most(BLOCK_ROWS)
        column = across * code.field("columns")
        columns = (width - column).at_most(code.field("columns"))
        leading = Row(code, slot, first)
        for at, dot in slot.dots.items():
            start = leading.index(slot.program.values[at].args[0]) + column * dot.weights.stride
            x_pitch = code.field(f"pitch{at}")
            code.call_address(
                code.field(f"routine{at}", "ptr"),
                *(slot.buffer(code, dot.weights.buffer), start, dot.weights.stride, dot.depth),
                *(columns, code.buffer(f"x{at}", "f32").at(first * x_pitch), x_pitch, rows),
                *(blocks[at], pitch, panel),
            )
        for offset in code.loop(0, rows):
            row = Row(code, slot, first + offset)
            row.given = {at: block.at(offset * pitch - column) for at, block in blocks.items()}
            row.write(
                {}, stores=True, columns=columns_between(code, width, column, column + columns)
            )
