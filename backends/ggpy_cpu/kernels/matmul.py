"""The matmul program's skeleton.

First the prologues write each input row to the workspace, in the forms that its weights want. Then
each part takes a block of rows and columns as an item: a routine multiplies it into scratch memory,
and the epilogue takes it from there while it is still in the cache.

Rows that choose their matrix are taken in the order of their choices, so that all those with one
expert meet its weights together.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ggpy import Span, Tensor, mul_mat_id
from ggpy.codegen.ir.lower import lower
from ggpy.codegen.ir.program import PERIOD, ROWS, Dot, RowProgram
from ggpy.graph.dtypes import QUANTISED
from ggpy.graph.op import Kind
from ggpy.quant.decoders import GROUP
from ggpy.rounding import round_up
from ggpy_cpu.kernels import floats, integers, product, sorting
from ggpy_cpu.kernels.evaluate import Row, Slot, columns_between, program_fields
from ggpy_cpu.kernels.rows import work_of
from ggpy_cpu.launch import Call, Fields, Launch, Workspace
from ggpy_cpu.native import native, routine_address
from ggpy_cpu.target import Target
from ggpy_cpu.vector.code import CACHE_LINE, Code, Index, Pointer, Variable
from ggpy_cpu.vector.values import Value

BLOCK_ROWS = 256
BLOCK_COLUMNS = 64
MATVEC_COLUMNS = 32
"""A matvec's items are narrow, so that many threads can share a small matrix."""
MATVEC_RUN = 64
"""A thread takes up to so many of them at once, as long streams are read fastest."""
_SHAPES = ((BLOCK_ROWS, BLOCK_COLUMNS), (floats.FEW_ROWS, MATVEC_COLUMNS * MATVEC_RUN))
SORTED_BANDS = 16
"""Sorted rows are cut into at least so many bands, for threads to share."""


class Operand(NamedTuple):
    """A prologue's result in the workspace: as f32, or rounded to records."""

    prologue: int
    result: int
    depth: int
    rounding: integers.Rounding | None

    @property
    def pitch(self) -> int:
        """In words. An odd number of cache lines spreads the rows over the cache's sets."""
        words = self.depth // GROUP * self.rounding.record if self.rounding else self.depth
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
    return _Calls(span, target).launch()


def _choices(span: Span) -> Tensor | None:
    """The ids by which all the span's matmuls choose their matrices, if they lie in memory."""
    matmuls = span.nodes_of(Kind.MATMUL)
    if any(node.op is not mul_mat_id or not node.inputs[2].whole for node in matmuls):
        return None
    ids, *others = {node.inputs[2].base for node in matmuls}
    return ids if not others and ids in span.inputs else None


class _Calls:
    """The calls of one span, and the places in the workspace through which they meet."""

    def __init__(self, span: Span, target: Target) -> None:
        lowered = lower(span)
        self._program = lowered.program
        self._rows, self._period = lowered.sizes[ROWS], lowered.sizes[PERIOD]
        self._target = target
        self._rounds = span.options.precision == "fast"
        self._ids = _choices(span)
        self._fields = dict(program_fields(lowered, target))
        self._places: dict[Operand, Workspace] = {}
        self._workspace_bytes = 0

    def launch(self) -> Launch:
        first = [] if self._ids is None else [self._sort(self._ids)]
        parts = [self._part(part) for part in self._program.parts]  # these find the operands
        first += [self._prologue(at) for at in range(len(self._program.prologues))]
        return Launch([first, parts], self._workspace_bytes)

    def _reserve(self, nbytes: int) -> Workspace:
        place = Workspace(self._workspace_bytes)
        self._workspace_bytes += round_up(nbytes, CACHE_LINE)
        return place

    def _sort(self, ids: Tensor) -> Call:
        order, heap = self._reserve(4 * ids.size), self._reserve(8 * ids.size)
        self._fields.update(ids=ids, order=order)
        fields: Fields = {"x": ids, "out": order, "heaps": heap}
        return sorting.sort_call(self._target, ids, ids.size, ids.size, False, fields)

    def _dot_fields(self, at: int, dot: Dot) -> Fields:
        dtype, rounding = self._program.parameters[dot.weights.buffer].dtype, None
        routine = floats.decoding_product if dtype in QUANTISED else floats.plain_product
        if dtype in QUANTISED and self._rounds:
            routine, rounding = integers.integer_product, integers.Rounding.of(dtype, self._target)
        assert dot.operand
        operand = Operand(*dot.operand, dot.k, rounding)
        if operand not in self._places:
            self._places[operand] = self._reserve(4 * self._rows * operand.pitch)
        return {
            f"routine{at}": routine_address(self._target, routine, dtype),
            f"x{at}": self._places[operand],
            f"pitch{at}": operand.pitch,
        }

    def _part(self, part: RowProgram) -> Call:
        slot, fields = Slot.of(self._program, part), dict(self._fields)
        for at, dot in slot.dots.items():
            fields.update(self._dot_fields(at, dot))
        period, height = self._period, min(self._period, BLOCK_ROWS)
        if self._ids is not None:
            period, height = self._rows, min(-(-self._rows // SORTED_BANDS), BLOCK_ROWS)
        columns, run = BLOCK_COLUMNS, 1
        if height <= floats.FEW_ROWS:
            columns, run = MATVEC_COLUMNS, MATVEC_RUN
        across, down = -(-part.width // columns), -(-period // height)
        fields.update(period=period, height=height, down=down)
        fields.update(columns=columns, run=run, across=across)
        fields.update(pitch=product.pitch_for(columns * run, self._target))
        work = self._rows * part.width * sum(dot.k for dot in slot.dots.values())
        kernel = native(self._target, _part, slot, self._ids is not None)
        return Call(kernel, fields, self._rows // period * down * across, work)

    def _prologue(self, number: int) -> Call:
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
        unrounded = {results[x.result]: place for x, place in places.items() if not x.rounding}
        for result in results:
            if result not in unrounded:
                unrounded[result] = code.scratch(slot.program.width)
        Row(code, slot, row).write(unrounded, stores=True)
        for x, place in places.items():
            if x.rounding:
                source = unrounded[results[x.result]]
                integers.round_inputs(code, source, place, x.depth, x.rounding)


def _part(code: Code, slot: Slot, in_order: bool) -> None:
    first_item, last_item = code.items()
    item = Variable(first_item)
    period, height, across = map(code.field, ("period", "height", "across"))
    with code.repeat(lambda: item.value < last_item):
        band, place = divmod(item.value, across)
        run = code.field("run").at_most(across - place).at_most(last_item - item.value)
        matrix, down = divmod(band, code.field("down"))
        first, rows = matrix * period + down * height, (period - down * height).at_most(height)
        column = place * code.field("columns")
        columns = (slot.program.width - column).at_most(run * code.field("columns"))
        for group in _sorted(code, slot, first, rows) if in_order else [_dense(code, first, rows)]:
            _block(code, slot, group, column, columns)
        item.value += run


class _Group(NamedTuple):
    """Rows that meet the same weights."""

    rows: Value
    row: Callable[[Index], Value]  # the number of each
    inputs: Callable[[int], Pointer]  # where a dot finds their operands, one after another


def _operands(code: Code, dot: int, row: Value) -> Pointer:
    return code.buffer(f"x{dot}", "f32").at(row * code.field(f"pitch{dot}"))


def _dense(code: Code, first: Value, rows: Value) -> _Group:
    return _Group(rows, lambda offset: first + offset, lambda dot: _operands(code, dot, first))


def _sorted(code: Code, slot: Slot, first: Value, rows: Value) -> Iterator[_Group]:
    """Each run of equal choices in a band of the sorted rows."""
    start, stop, last = Variable(first), Variable(first), first + rows - 1
    longest = max(Operand(0, 0, dot.k, None).pitch for dot in slot.dots.values())
    gathered = code.scratch(BLOCK_ROWS * longest)

    def row(place: Value) -> Value:
        return code.buffer("order", "i32").at(place.at_most(last)).load().to("i64")

    def continues() -> Value:
        choices = [code.buffer("ids", "i32").at(row(x.value)).load() for x in (start, stop)]
        return (stop.value <= last) & Value.equals(*choices)

    def inputs(dot: int) -> Pointer:
        pitch = code.field(f"pitch{dot}")
        for place in code.loop(start.value, stop.value):
            gathered.at((place - start.value) * pitch).copy(_operands(code, dot, row(place)), pitch)
        return gathered

    with code.repeat(lambda: start.value <= last):
        with code.repeat(continues):
            stop.value += 1
        yield _Group(stop.value - start.value, lambda offset: row(start.value + offset), inputs)
        start.value = stop.value


def _block(code: Code, slot: Slot, group: _Group, column: Value, columns: Value) -> None:
    pitch, panel = code.field("pitch"), code.scratch(product.PANEL_FLOATS)
    blocks = {at: product.results(code, *_SHAPES) for at in slot.dots}
    leading = Row(code, slot, group.row(0))
    for at, dot in slot.dots.items():
        start = leading.index(slot.program.values[at].args[0]) + column * dot.weights.stride
        code.call_address(
            code.field(f"routine{at}", "ptr"),
            *(slot.buffer(code, dot.weights.buffer), start, dot.weights.stride, dot.k, columns),
            *(group.inputs(at), code.field(f"pitch{at}"), group.rows),
            *(blocks[at], pitch, panel),
        )
    stretch = columns_between(code, slot.program.width, column, column + columns)
    for offset in code.loop(0, group.rows):
        row = Row(code, slot, group.row(offset))
        row.given = {at: block.at(offset * pitch - column) for at, block in blocks.items()}
        row.write({}, stores=True, columns=stretch)
