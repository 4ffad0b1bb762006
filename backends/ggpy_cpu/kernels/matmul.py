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
from ggpy_cpu.vector.code import CACHE_LINE, Code, Variable, round_up
from ggpy_cpu.vector.values import Value

BLOCK_ROWS = 256
BLOCK_COLUMNS = 64
MATVEC_ROWS = 3
MATVEC_COLUMNS = 32
"""A matvec's items are narrow, so that many threads can share a small matrix."""
MATVEC_RUN = 64
"""A thread takes up to so many of them at once, as long streams are read fastest."""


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
        few = self._period <= MATVEC_ROWS
        columns, run = (MATVEC_COLUMNS, MATVEC_RUN) if few else (BLOCK_COLUMNS, 1)
        across, down = -(-part.width // columns), -(-self._period // BLOCK_ROWS)
        pitch = product.pitch_for(columns * run, self._target)
        fields.update(columns=columns, run=run, pitch=pitch, across=across, down=down)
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
    first, last = code.items()
    item = Variable(first)
    with code.repeat(lambda: item.value < last):
        band, across = divmod(item.value, code.field("across"))
        run = code.field("run").at_most(code.field("across") - across).at_most(last - item.value)
        matrix, down = divmod(band, code.field("down"))
        period, column = code.field(f"size{PERIOD}"), across * code.field("columns")
        rows = (period - down * BLOCK_ROWS).at_most(BLOCK_ROWS)
        columns = (slot.program.width - column).at_most(run * code.field("columns"))
        _block(code, slot, matrix * period + down * BLOCK_ROWS, rows, column, columns)
        item.value += run


def _block(
    code: Code, slot: Slot, first: Value, rows: Value, column: Value, columns: Value
) -> None:
    pitch, panel = code.field("pitch"), code.scratch(product.PANEL_FLOATS)
    # A run of a matvec's items is wider than this, but holds fewer values.
    blocks = {at: product.results(code, BLOCK_ROWS, BLOCK_COLUMNS) for at in slot.dots}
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
    stretch = columns_between(code, slot.program.width, column, column + columns)
    for offset in code.loop(0, rows):
        row = Row(code, slot, first + offset)
        row.given = {at: block.at(offset * pitch - column) for at, block in blocks.items()}
        row.write({}, stores=True, columns=stretch)
