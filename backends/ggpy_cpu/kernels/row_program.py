"""Emits the code of a row program, for the row, matmul and recurrence kernel templates."""

import math
import operator
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from ggpy.codegen.ir.program import Access, Dot, Program, RowProgram, Stage, Store, sum_period
from ggpy.graph.dtypes import QUANTISED
from ggpy_cpu.kernels.ramps import Ramps, ramps_of, short_ramps_of
from ggpy_cpu.kernels.vector import functions, halves, shuffles
from ggpy_cpu.kernels.vector.code import CACHE_LINE, Code, Pointer, Variable
from ggpy_cpu.kernels.vector.values import Value

_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "mod": operator.mod,
    "neg": operator.neg,
    "abs": operator.abs,
    "min": Value.at_most,
    "max": Value.at_least,
    "less": operator.lt,
    "equal": Value.equals,
    "where": Value.select,
    "floor": lambda x: x.intrinsic("floor"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "fmod": functions.fmod,
    "exp": functions.exp,
    "log": functions.log,
    "tanh": functions.tanh,
    "sin": functions.sin,
    "cos": functions.cos,
    "round_f16": lambda x: halves.widened(halves.narrowed(x, "f16"), "f16"),
    "round_bf16": lambda x: halves.widened(halves.narrowed(x, "bf16"), "bf16"),
}
COMBINED: dict[str, tuple[float, shuffles.Combine]] = {
    "sum": (0.0, operator.add),
    "largest": (-math.inf, Value.at_least),
}
_SLOW = {"exp", "log", "tanh", "sin", "cos", "div", "sqrt", "fmod"}

LONGEST_KEPT = 65536
WIDE_GATHER = 512
"""In rows this wide, looking for contiguous vectors among scattered loads pays for its code."""
UNROLLED_SEGMENTS = 32
FETCHED_LINES = 16
"""Past so many cache lines, the CPU sees a stream and fetches the rest itself."""

Places = dict[int, Pointer]
Columns = Callable[[], Iterator[tuple[Value, int]]]
"""Emits a loop, and yields the first column and the lane count of the vectors in it."""


class Slot(NamedTuple):
    """A row program, with as much of its span's program as its code depends on."""

    program: RowProgram
    dtypes: dict[int, str]  # of the buffers that it touches
    large: bool

    def __repr__(self) -> str:
        """Every launch polls its kernel up by this, so it is kept short."""
        return repr((self.program.key, self.dtypes, self.large))

    @staticmethod
    def of(whole: Program, part: RowProgram) -> "Slot":
        accesses = [store.access for store in part.stores]
        for value in part.values:
            found = [value.data.weights, value.data.vector] if value.op == "dot" else [value.data]
            accesses += [access for access in found if isinstance(access, Access)]
        dtypes = {access.buffer: whole.parameters[access.buffer].dtype for access in accesses}
        return Slot(part, dtypes, whole.large)

    @property
    def dots(self) -> dict[int, Dot]:
        return {at: self.program.values[at].data for at in self.program.find("dot")}

    def buffer(self, code: Code, number: int) -> Pointer:
        dtype = self.dtypes[number]
        return code.buffer(f"buffer{number}", "i8" if dtype in QUANTISED else dtype)


class Row:
    """One row of a program. What it has computed is remembered, so use it within one loop body."""

    def __init__(self, code: Code, slot: Slot, row: Value, given: Places | None = None) -> None:
        self._code = code
        self._slot = slot
        self._program = slot.program
        index = "i64" if slot.large else "i32"
        self._elements = {"f32": "float", "i32": "i32", "bool": "i1", "index": index}
        self._row = row.to(index)
        self._uniform: dict[int, Value] = {}
        self._given = given or {}
        """Where the kernel template has put the rows of some wide values."""
        self._ramps = ramps_of(slot.program, code.lanes)
        self._segment: Value | None = None  # its first column, within a loop over segments

    def index(self, at: int) -> Value:
        """A value that is the same along the row, as an offset."""
        self._prepare([at])
        return self._uniform[at].to("i64")

    def write(self, places: Places, stores: bool, columns: Columns | None = None) -> None:
        """Put values' rows in these places, and perhaps carry out the program's own stores."""
        wanted = self._program.stores if stores else ()
        stage = self._prepare([*places, *(self._program.stored if stores else ())])
        for store in wanted:
            if store.per_row:
                offset, value = self._uniform[store.offset], self._uniform[store.value]
                self._slot.buffer(self._code, store.access.buffer).at(offset).store(value)
        for column, lanes in (columns or self._all_columns)():
            values = self._wide(stage, column, lanes)
            for at, place in places.items():
                place.at(column).store(values[at].spread(lanes))
            for store in wanted:
                if not store.per_row:
                    value = values[store.value].spread(lanes)
                    self._store(store, values[store.offset], column, value)

    def prefetch(self) -> None:
        """Start to fetch what the row reads and writes, at those places that are quickly found."""
        program, values = self._program, self._program.values
        loads = [(values[at].data, values[at].args[0]) for at in program.find("load")]
        for access, offset in loads + [(x.access, x.offset) for x in program.stores]:
            sources = [values[at] for at in program.needed([offset])]
            if any(x.wide for x in sources) or not any(x.op == "row" for x in sources):
                continue
            if access.stride == 1 and self._slot.dtypes[access.buffer] not in QUANTISED:
                start = self._slot.buffer(self._code, access.buffer).at(self.index(offset))
                for column in range(0, program.width, CACHE_LINE // start.itemsize)[:FETCHED_LINES]:
                    start.at(column).prefetch(near=False)

    def _all_columns(self) -> Iterator[tuple[Value, int]]:
        code, program = self._code, self._program
        if program.columns is not None:
            return columns_to(code, code.index(0), code.field(f"size{program.columns}"))
        ramps = short_ramps_of(program) or self._ramps
        if ramps.segment and program.width % ramps.segment == 0:
            return self._by_segments(ramps)
        return code.static_blocks(program.width, code.lanes)

    def _by_segments(self, ramps: Ramps) -> Iterator[tuple[Value, int]]:
        """LLVM then moves a segment's index arithmetic out of the inner loop, or folds it."""
        code, width, usual = self._code, self._program.width, self._ramps
        is_unrolled = ramps.segment < code.lanes and width <= UNROLLED_SEGMENTS * ramps.segment
        unrolled = map(code.index, range(0, width, ramps.segment))
        for start in unrolled if is_unrolled else code.loop(0, width, ramps.segment):
            self._ramps, self._segment = ramps, start
            for offset, lanes in code.static_blocks(ramps.segment, code.lanes):
                yield start + offset, lanes
        self._ramps, self._segment = usual, None

    def _prepare(self, targets: Collection[int]) -> Stage:
        """Compute all that the targets need, short of the last walk along the row."""
        while True:
            stage = self._program.stages(targets, {*self._uniform, *self._given})[0]
            for at in stage.uniform:
                self._uniform[at] = self._compute(at, self._uniform)
            if not stage.reductions:
                return stage
            self._reduce(stage, self._worth_keeping(stage, targets))

    def _worth_keeping(self, stage: Stage, targets: Collection[int]) -> list[int]:
        """The stage's values that a later one reads, and that are slow to compute again."""
        program, known = self._program, {*self._uniform, *self._given}
        later = program.needed(targets, {*known, *stage.wide, *stage.reductions})
        read = {*targets, *(arg for at in later for arg in program.values[at].args)}

        def slow(at: int) -> bool:
            ops = [program.values[source].op for source in program.needed([at], known)]
            return len(ops) > 8 or not _SLOW.isdisjoint(ops)

        fitting = stage.wide if program.width <= LONGEST_KEPT else ()
        return [
            at for at in fitting if at in read and program.values[at].type == "f32" and slow(at)
        ]

    def _reduce(self, stage: Stage, keep: list[int]) -> None:
        code = self._code
        kept = {at: code.scratch(self._program.width) for at in keep}
        rules = {at: COMBINED[self._program.values[at].op] for at in stage.reductions}
        totals = {at: Variable(code.zeros().like(start)) for at, (start, _) in rules.items()}
        period = sum_period(self._program.width // code.lanes)
        long = [at for at in rules if period and self._program.values[at].op == "sum"]
        aside = {at: Variable(code.zeros()) for at in long}
        for column, lanes in self._all_columns():
            values = self._wide(stage, column, lanes)
            for at, place in kept.items():
                place.at(column).store(values[at].spread(lanes))
            for at, (start, combine) in rules.items():
                term = values[self._program.values[at].args[0]].spread(lanes)
                totals[at].value = combine(totals[at].value, term.padded(code.lanes, start))
            if aside:
                with code.when((column % (period * code.lanes)).equals(0)):
                    for at, total in aside.items():
                        total.value += totals[at].value
                        totals[at].value = code.zeros()
        for at, total in aside.items():
            totals[at].value += total.value
        self._given |= kept
        for at, (_, combine) in rules.items():
            self._uniform[at] = shuffles.reduced(totals[at].value, combine)

    def _wide(self, stage: Stage, column: Value, lanes: int) -> dict[int, Value]:
        values = {at: place.at(column).load(lanes) for at, place in self._given.items()}
        values |= self._uniform
        index, start = self._elements["index"], column if self._segment is None else self._segment
        firsts: dict[int, Value] = {}  # of the rising indices, at the segment's start
        for at in stage.wide:
            value = self._program.values[at]
            if value.op == "col":
                firsts[at] = start.to(index)
                values[at] = self._code.counting(lanes, index) + column.to(index)
            elif at in self._ramps.level:
                values[at] = self._compute(at, values | firsts)
            elif at in self._ramps.rising:
                firsts[at] = self._compute(at, values | firsts)
                ahead = self._code.counting(lanes, index) + (column - start).to(index)
                values[at] = ahead + firsts[at]
            elif value.op == "load" and value.args[0] in self._ramps.rising:
                along = value.data._replace(stride=1)
                values[at] = self._load(along, firsts[value.args[0]], column - start, lanes)
            elif value.op == "load":
                values[at] = self._load(value.data, values[value.args[0]], column, lanes)
            else:
                values[at] = self._compute(at, values)
        return values

    def _compute(self, at: int, known: dict[int, Value]) -> Value:
        value = self._program.values[at]
        code, element = self._code, self._elements[value.type]
        arguments = [known[arg] for arg in value.args]
        if value.op == "row":
            return self._row
        if value.op == "size":
            return code.field(f"size{value.data}").to(element)
        if value.op == "scalar":
            return code.field(f"size{value.data}").to("i32").view(element)
        if value.op == "const":
            return code.constant(value.data, element)
        if value.op == "load":
            return self._load(value.data, arguments[0], code.index(0), 1)[0]
        if value.op.startswith("to_"):
            return _converted(arguments[0], element)
        return _OPERATIONS[value.op](*arguments)

    def _offsets(self, access: Access, offset: Value, column: Value, lanes: int) -> list[Value]:
        if offset.lanes:
            return [offset[lane].to("i64") for lane in range(lanes)]
        first = offset.to("i64") + column * access.stride
        return [first + lane * access.stride for lane in range(lanes)]

    def _load(self, access: Access, offset: Value, column: Value, lanes: int) -> Value:
        code, number = self._code, access.buffer
        buffer = self._slot.buffer(code, number)
        if self._slot.dtypes[number] in QUANTISED:
            out = Pointer(code.on_stack(f"[{lanes} x float]"), "f32")
            expand, k_size = code.field(f"expand{number}", "ptr"), code.field(f"k_size{number}")
            run = lanes if access.stride == 1 else 1
            for lane, start in list(enumerate(self._offsets(access, offset, column, lanes)))[::run]:
                code.call_address(expand, buffer, k_size, start, run, out.at(lane))
            return out.load(lanes)
        if access.stride == 1:
            return buffer.at(offset).at(column).load(lanes)
        if offset.lanes >= 4 and self._program.width >= WIDE_GATHER and not access.across:
            return _gathered(buffer, offset)
        return buffer.gather(self._offsets(access, offset, column, lanes))

    def _store(self, store: Store, offset: Value, column: Value, value: Value) -> None:
        buffer = self._slot.buffer(self._code, store.access.buffer)
        if store.access.stride == 1:
            buffer.at(offset).at(column).store(value)
        else:
            buffer.scatter(self._offsets(store.access, offset, column, value.lanes), value)


def _gathered(buffer: Pointer, offsets: Value) -> Value:
    """Most vectors of a concat, a pad or a reshape are contiguous, or clamped to one place."""
    code, lanes, first = offsets.code, offsets.lanes, offsets[0]
    start = buffer.at(first)
    found = Variable(start.load().spread(lanes))
    steps = offsets - first
    is_scattered = (~steps.equals(code.counting(lanes, offsets.element))).any()
    with code.when(~is_scattered):
        found.value = start.load(lanes)
    with code.when(is_scattered & (~steps.equals(0)).any()):
        found.value = buffer.gather([offsets[lane] for lane in range(lanes)])
    return found.value


def _converted(x: Value, element: str) -> Value:
    if not x.real or element == "float":
        return x.to(element)
    like = x.code.constant(0, element, x.lanes)
    return x.code.call(f"llvm.fptosi.sat.{like.suffix}.{x.suffix}", [x], like)


def columns_to(code: Code, start: Value, stop: Value, most: int = 1) -> Iterator[tuple[Value, int]]:
    """A run-time number of columns: whole vectors, and then ever shorter ones."""
    for lanes in sorted({most, code.lanes, 4, 1}, reverse=True):
        end = stop - (stop - start) % lanes
        yield from ((column, lanes) for column in code.loop(start, end, lanes))
        start = end


def columns_between(code: Code, width: int, start: Value, stop: Value) -> Columns:
    """Part of a row. It starts at a whole vector, and ends at one or at the row's end."""

    def columns() -> Iterator[tuple[Value, int]]:
        whole = width - width % code.lanes
        if whole:
            for column in code.loop(start, stop.at_most(whole), code.lanes):
                yield column, code.lanes
        if whole < width:
            with code.when(stop > whole):
                yield code.index(whole), width - whole

    return columns
