"""The matmul program's kernel template.

First the prologues write each input row to the workspace, as f32 or as Q8 records, unless it
can be read where it lies. Then
each part takes a block of rows and columns as an item: a routine multiplies it into scratch memory,
and the epilogue takes it from there while it is still in the cache.

For MUL_MAT_ID, rows are sorted by expert, so that all the rows of one expert are multiplied by
its weights together.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from ggpy.quant.decoders import GROUP
from ggpy.rounding import round_up
from ggpy_cpu.kernels import activations, gemm
from ggpy_cpu.kernels.row_program import Row, Slot, columns_between
from ggpy_cpu.kernels.sorting import counts_to_starts
from ggpy_cpu.kernels.vector.code import CACHE_LINE, Code, Index, Pointer, Variable
from ggpy_cpu.kernels.vector.values import Value

BLOCK_ROWS = 256
FEW_ROWS = 16
BLOCK_COLUMNS = 64
MATVEC_COLUMNS = 32
"""With few rows the items are narrow, so that many threads can share a small matrix."""
BLOCK_RUN = 256
MATVEC_RUN = 2048
"""A thread multiplies up to so many columns of its items at once. The inputs then come from its own
cache, and the weights in long streams."""
BANDED_COLUMNS, BANDED_K = 128, 1152
"""A part within these gathers windows band by band, since few threads would repeat a band."""
_SHAPES = ((BLOCK_ROWS, BLOCK_RUN), (FEW_ROWS, MATVEC_RUN))


class Operand(NamedTuple):
    """A prologue's result in the workspace: as f32, or rounded to records."""

    prologue: int
    result: int
    k_size: int
    q8: activations.Q8Layout | None

    @property
    def pitch(self) -> int:
        """In words. An odd number of cache lines spreads the rows over the cache's sets."""
        words = self.q8.row_words(self.k_size // GROUP) if self.q8 else self.k_size
        line = CACHE_LINE // 4
        return words if words < line else round_up(words, line) | line


def run_prologue(code: Code, slot: Slot, operands: list[Operand]) -> None:
    results = slot.program.results
    for row in code.loop(*code.items()):
        places = {
            x: code.buffer(f"x{at}", "f32").at(row * x.pitch) for at, x in enumerate(operands)
        }
        unrounded = {results[x.result]: place for x, place in places.items() if not x.q8}
        for result in results:
            if result not in unrounded:
                unrounded[result] = code.scratch(slot.program.width)
        Row(code, slot, row).write(unrounded, stores=True)
        for at, (x, place) in enumerate(places.items()):
            if x.q8:
                source = unrounded[results[x.result]]
                code.call_address(
                    code.field(f"quantise{at}", "ptr"), source, place, x.k_size // GROUP
                )


def sort_by_expert(code: Code) -> None:
    """A counting sort, as one item. It lists each expert's rows in their order."""
    code.items()
    rows, experts = code.field("period"), code.field("experts")
    places = code.buffer("places", "i64")

    def place_of(row: Value) -> Pointer:
        choice = code.buffer("ids", "i32").at(row).load().to("i64")
        return places.at(choice.at_least(0).at_most(experts - 1))

    for expert in code.loop(0, experts):
        places.at(expert).store(code.index(0))
    for row in code.loop(0, rows):
        place = place_of(row)
        place.store(place.load() + 1)
    counts_to_starts(code, places, experts)
    for row in code.loop(0, rows):
        place = place_of(row)
        at = place.load()
        code.buffer("order", "i32").at(at).store(row.to("i32"))
        place.store(at + 1)


def run_part(code: Code, slot: Slot, in_order: bool, prologue: Slot | None = None) -> None:
    """With a `prologue`, each band computes its own inputs, which then stay in the L2 cache."""
    first_item, last_item = code.items()
    item = Variable(first_item)
    period, height, across = map(code.field, ("period", "height", "across"))
    with code.repeat(lambda: item.value < last_item):
        band, place = divmod(item.value, across)
        run = (across - place).at_most(last_item - item.value)
        matrix, down = divmod(band, code.field("down"))
        first, rows = matrix * period + down * height, (period - down * height).at_most(height)
        start = place * code.field("columns")
        stop = (start + run * code.field("columns")).at_most(slot.program.width)
        dense = _Group(rows, first.__add__, partial(_operands, code, row=first))
        if prologue:
            dense = _with_own_inputs(code, prologue, dense)
        for group in _sorted(code, slot, first, first + rows) if in_order else [dense]:
            width = (group.rows > FEW_ROWS).select(code.index(BLOCK_RUN), MATVEC_RUN)
            for done, columns in code.blocks(stop - start, width):
                _block(code, slot, group, start + done, columns)
        item.value += run


class _Group(NamedTuple):
    """Rows that are multiplied by the same weights."""

    rows: Value
    row: Callable[[Index], Value]  # the number of each
    inputs: Callable[[int], Pointer]  # where a dot finds their operands, one after another


def _with_own_inputs(code: Code, prologue: Slot, group: _Group) -> _Group:
    (result,), pitch = prologue.program.results, Operand(0, 0, prologue.program.width, None).pitch
    inputs = code.scratch(BLOCK_ROWS * pitch)
    for offset in code.loop(0, group.rows):
        Row(code, prologue, group.row(offset)).write({result: inputs.at(offset * pitch)}, False)
    return group._replace(inputs=lambda dot: inputs)


def _operands(code: Code, dot: int, row: Value) -> Pointer:
    return code.buffer(f"x{dot}", "f32").at(row * code.field(f"pitch{dot}"))


def _sorted(code: Code, slot: Slot, first: Value, limit: Value) -> Iterator[_Group]:
    """Each group that starts in a band of the sorted rows, wherever it ends.

    A group is all the rows of one expert, so its weights are read once. Only a run that could be
    too long for a block is cut, and never near its ends.
    """
    count, cut = code.field("period"), BLOCK_ROWS // 2
    start, stop = Variable(first), Variable(first)
    longest = max(Operand(0, 0, dot.k, None).pitch for dot in slot.dots.values())
    gathered = code.scratch(BLOCK_ROWS * longest)

    def row(place: Value) -> Value:
        return code.buffer("order", "i32").at(place.at_least(0).at_most(count - 1)).load().to("i64")

    def within_a_run(place: Value, reach: int) -> Value:
        ends = (place - reach, place + (reach - 1))
        choices = [code.buffer("ids", "i32").at(row(end)).load() for end in ends]
        return (ends[0] >= 0) & (ends[1] < count) & Value.equals(*choices)

    def continues(place: Value) -> Value:
        return within_a_run(place, 1) & ~((place % cut).equals(0) & within_a_run(place, cut // 2))

    def inputs(dot: int) -> Pointer:
        pitch = code.field(f"pitch{dot}")
        for place in code.loop(start.value, stop.value):
            gathered.at((place - start.value) * pitch).copy(_operands(code, dot, row(place)), pitch)
        return gathered

    with code.repeat(lambda: (start.value < limit) & continues(start.value)):
        start.value += 1
    with code.repeat(lambda: start.value < limit):
        stop.value = start.value + 1
        with code.repeat(lambda: continues(stop.value)):
            stop.value += 1
        yield _Group(stop.value - start.value, lambda offset: row(start.value + offset), inputs)
        start.value = stop.value


def _block(code: Code, slot: Slot, group: _Group, column: Value, columns: Value) -> None:
    shapes = [(rows, min(width, slot.program.width)) for rows, width in _SHAPES]
    pitches = [code.index(gemm.pitch_for(width, code.target)) for _, width in shapes]
    pitch, panel = (group.rows > FEW_ROWS).select(*pitches), code.scratch(gemm.PANEL_FLOATS)
    blocks = {at: gemm.results(code, *shapes) for at in slot.dots}
    leading = Row(code, slot, group.row(0))
    for at, dot in slot.dots.items():
        start = leading.index(slot.program.values[at].args[0]) + column * dot.weights.stride
        code.call_address(
            code.field(f"routine{at}", "ptr"),
            *(slot.buffer(code, dot.weights.buffer), start, dot.weights.stride, dot.k, columns),
            *(group.inputs(at), code.field(f"pitch{at}"), group.rows),
            *(blocks[at], pitch, panel),
        )
    segment = columns_between(code, slot.program.width, column, column + columns)
    for offset in code.loop(0, group.rows):
        given = {at: block.at(offset * pitch - column) for at, block in blocks.items()}
        Row(code, slot, group.row(offset), given).write({}, stores=True, columns=segment)
