"""Writes row programs as statements of CUDA C++ or GLSL.

A thread group processes a row. Each thread holds a few columns, so a wide value is a small array
and any other is a scalar. The language's prelude defines the unrolled loop `EACH(i, n)`, the type
`index`, and the functions that `EXPRESSIONS` calls.
"""

import abc
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from ggpy.codegen.ir.program import (
    REDUCTIONS,
    Access,
    Parameter,
    RowProgram,
    Store,
    Value,
    sum_period,
)
from ggpy.rounding import ceil_div, power_above

TILE_LANES, TILE_COLUMNS = 8, 4
"""Over a transpose, a block of 256 threads takes a tile of 32 rows by 32 columns."""

TYPES = {"f32": "float", "i32": "int", "bool": "bool", "index": "index"}

EXPRESSIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "mod": "{} % {}",
    "neg": "-{}",
    "less": "{} < {}",
    "equal": "{} == {}",
    "where": "{} ? {} : {}",
    "min": "min({}, {})",
    "max": "max({}, {})",
    "fmod": "fmod_f32({}, {})",
    "to_f32": "float({})",
    "to_index": "index({})",
    "to_i32": "to_i32({})",
    "round_f16": "round_f16({})",
    "round_bf16": "round_bf16({})",
    **{
        op: f"{op}_f32({{}})" for op in ("abs", "floor", "sqrt", "exp", "log", "tanh", "sin", "cos")
    },
}


@dataclass(frozen=True)
class ThreadGroup:
    """Threads that share a row. Each holds `vectors` vectors of `vec` columns, `lanes * vec`
    apart."""

    lanes: int
    vec: int
    vectors: int
    first: str  # the expression of its first column
    iterations: int = 1  # more than one for a row that is too long for the registers

    @staticmethod
    def covering(width: int, lanes: int, vec: int, most: int, first: str) -> "ThreadGroup":
        """A group that covers `width` columns, with at most `most` values in each array."""
        vectors = ceil_div(width, lanes * vec)
        if vectors * vec <= most:
            return ThreadGroup(lanes, vec, vectors, first)
        vectors = max(most // 2 // vec, 1)
        return ThreadGroup(lanes, vec, vectors, first, ceil_div(width, lanes * vec * vectors))

    @staticmethod
    def of_row(part: RowProgram, width: int, vec: int, threads: int, most: int) -> "ThreadGroup":
        """The group of a row program. Without reductions, several groups may share a row."""
        vec = vec if width % vec == 0 and part.columns is None else 1
        lanes = min(power_above(ceil_div(width, vec)), threads)
        if part.transposed:  # neighbouring threads take neighbouring rows, so that loads coalesce
            lanes = 1 if part.is_columnwise() else min(lanes, TILE_LANES)
        if part.find(*REDUCTIONS):
            return ThreadGroup.covering(width, lanes, vec, most, "first")
        vectors = min(TILE_COLUMNS, most) // vec if part.transposed else 1
        return ThreadGroup(lanes, vec, max(vectors, 1), "first")

    def tiles(self, width: int) -> int:
        """How many groups it takes to cover `width` columns."""
        return ceil_div(width, self.lanes * self.count * self.iterations)

    @property
    def count(self) -> int:
        return self.vec * self.vectors


@dataclass(eq=False)
class RowWriter(abc.ABC):
    """Writes each value of one program once, when it is first asked for.

    The code around it defines `row`, and `live`: whether this thread may store. All threads of a
    group must reach a reduction. Columns past the width hold junk, and are never used.
    """

    program: RowProgram
    parameters: Sequence[Parameter]
    group: ThreadGroup
    prefix: str = "v"

    def __post_init__(self) -> None:
        group = self.group
        self.done: set[int] = set()
        self.first = group.first if group.iterations == 1 else f"{self.prefix}first"
        stride = group.lanes * group.vec
        self.start = f"({self.first} + c * {stride})"
        """The first column of vector `c`."""
        self.column = f"({self.first} + i / {group.vec} * {stride} + i % {group.vec})"
        """The column of value `i`, which may lie past the width."""
        width, columns = self.program.width, self.program.columns
        self.width = str(width) if columns is None else f"s{columns}"
        last = width - 1 if columns is None else f"{self.width} - 1"
        self.inside = f"{self.column} < {self.width}"
        self.safe_column = f"min(index({self.column}), index({last}))"

    @abc.abstractmethod
    def literal(self, value: Value) -> str: ...

    @abc.abstractmethod
    def read(self, buffer: int, at: str) -> str:
        """The expression of one element, as f32 or i32."""

    @abc.abstractmethod
    def write(self, buffer: int, at: str, value: str) -> str:
        """The statement that stores one element."""

    @abc.abstractmethod
    def read_vector(self, buffer: int, at: str, array: str) -> str:
        """The statement that loads vector `c` of an array from an aligned offset."""

    @abc.abstractmethod
    def write_vector(self, buffer: int, at: str, array: str) -> str: ...

    @abc.abstractmethod
    def reduce(self, at: int, partial: str) -> str:
        """The expression of reduction `at` over the thread group, from each thread's own part."""

    def expression(self, value: Value, operands: list[str]) -> str:
        return EXPRESSIONS[value.op].format(*operands)

    def name(self, at: int) -> str:
        """A value as it is read inside `EACH(i, ...)`."""
        return f"{self.prefix}{at}" + ("[i]" if self.program.values[at].wide else "")

    def each(self, statement: str) -> str:
        return f"EACH(i, {self.group.count}) {statement}"

    def early(self, targets: Iterable[int]) -> str:
        """The statements for the targets that read nothing that an earlier kernel writes."""
        return self._independent(targets, only_settled=True)

    def ready(self, targets: Iterable[int]) -> str:
        """The statements for the targets that need no other thread, so their loads start early."""
        return self._independent(targets, only_settled=False)

    def supply(self, at: int, expression: str) -> str:
        """Give a `dot` or `recur` its value at `column`."""
        self.done.add(at)
        return f"{self._array(at)} {self.each(f'{self.name(at)} = {expression};')}"

    def compute(self, targets: Collection[int], use: Callable[[], str] = str) -> str:
        """The statements that compute the targets, followed by those that `use` returns."""
        lines = [self.ready(targets)]
        if self.group.iterations == 1:
            lines += map(self._define, self.program.needed(targets, self.done))
            return "\n".join([*lines, use()])
        for stage in self.program.stages(targets, set(self.done)):
            lines += map(self._define, stage.uniform)
            lines += map(self._start_reduction, stage.reductions)
            sums = [at for at in stage.reductions if self.program.values[at].op == "sum"]
            period = sum_period(self.group.iterations, self.group.count)
            long = [self.name(at) for at in sums if period]
            lines += [f"float {total}_aside = 0.0f;" for total in long]
            body = [self._define(at) for at in stage.wide]
            body += map(self._accumulate, stage.reductions) if stage.reductions else [use()]
            self.done.difference_update(stage.wide)
            first, stride = self.first, self.group.lanes * self.group.count
            stop = stride * self.group.iterations if self.program.columns is None else self.width
            loop = f"index {first} = {self.group.first}; {first} < {stop}"
            due = f"{first} / {stride} % {period} == 0"
            body += [f"if ({due}) {{ {x}_aside += {x}; {x} = 0.0f; }}" for x in long]
            lines += [f"for ({loop}; {first} += {stride}) {{", *body, "}"]
            lines += [f"{total} += {total}_aside;" for total in long]
            lines += map(self._finish_reduction, stage.reductions)
        return "\n".join(lines)

    def compute_stores(self) -> str:
        """The statements that compute and store all of the program's outputs."""
        return self.compute(self.program.stored, self.stores)

    def stores(self) -> str:
        return "\n".join(map(self._store, self.program.stores))

    def _independent(self, targets: Iterable[int], only_settled: bool) -> str:
        needed = self.program.needed(targets, self.done)
        # Loads go first: a compiler does not move them above a division, which branches.
        loads = self.program.needed([at for at in needed if self.program.values[at].op == "load"])
        lines = []
        for at in sorted(needed, key=lambda at: at not in loads):
            value = self.program.values[at]
            unsettled = value.op == "load" and not self.parameters[value.data.buffer].settled
            waits = value.op in (*REDUCTIONS, "dot", "recur") or (only_settled and unsettled)
            in_a_loop = value.wide and self.group.iterations > 1
            if not waits and not in_a_loop and self.done.issuperset(value.args):
                lines.append(self._define(at))
        return "\n".join(lines)

    def _array(self, at: int) -> str:
        return f"{TYPES[self.program.values[at].type]} {self.prefix}{at}[{self.group.count}];"

    def _define(self, at: int) -> str:
        value = self.program.values[at]
        if value.op in REDUCTIONS:
            phases = (self._start_reduction, self._accumulate, self._finish_reduction)
            return "\n".join(stride(at) for stride in phases)
        self.done.add(at)
        operands = [self.name(arg) for arg in value.args]
        if value.op == "load" and self._vectorised(value.data):
            last = self.program.width - self.group.vec
            place = f"{operands[0]} + min(index({self.start}), index({last}))"
            statement = self.read_vector(value.data.buffer, place, f"{self.prefix}{at}")
            return f"{self._array(at)} EACH(c, {self.group.vectors}) {statement}"
        expression = self._scalar(value, operands)
        if value.wide:
            return f"{self._array(at)} {self.each(f'{self.name(at)} = {expression};')}"
        return f"{TYPES[value.type]} {self.name(at)} = {expression};"

    def _scalar(self, value: Value, operands: list[str]) -> str:
        match value.op:
            case "row":
                return "row"
            case "col":
                return self.safe_column
            case "size":
                return f"s{value.data}"
            case "scalar":
                return f"scalar_{value.type}(s{value.data})"
            case "const":
                return self.literal(value)
            case "load":
                return self.read(value.data.buffer, self._place(value.data, operands[0]))
        return self.expression(value, operands)

    def _place(self, access: Access, offset: str) -> str:
        return f"{offset} + {self.safe_column} * {access.stride}" if access.stride else offset

    def _vectorised(self, access: Access) -> bool:
        vec = self.group.vec
        return (
            access.stride == 1
            and vec > 1
            and access.alignment % vec == self.program.width % vec == 0
        )

    def _start_reduction(self, at: int) -> str:
        start = 0.0 if self.program.values[at].op == "sum" else float("-inf")
        return f"float {self.name(at)} = {self.literal(Value('const', 'f32', data=start))};"

    def _accumulate(self, at: int) -> str:
        value, total = self.program.values[at], self.name(at)
        part = self.name(value.args[0])
        if value.op == "sum":
            return self.each(f"if ({self.inside}) {total} += {part};")
        return self.each(f"if ({self.inside} && {part} > {total}) {total} = {part};")

    def _finish_reduction(self, at: int) -> str:
        self.done.add(at)
        return f"{self.name(at)} = {self.reduce(at, self.name(at))};"

    def _store(self, store: Store) -> str:
        buffer, offset, value = store.access.buffer, self.name(store.offset), self.name(store.value)
        if store.per_row:
            return f"if (live && {self.first} == 0) {self.write(buffer, offset, value)}"
        if self._vectorised(store.access) and self.program.values[store.value].wide:
            array = f"{self.prefix}{store.value}"
            statement = self.write_vector(buffer, f"{offset} + {self.start}", array)
            inside = f"{self.start} < {self.program.width}"
            return f"EACH(c, {self.group.vectors}) if (live && {inside}) {statement}"
        statement = self.write(buffer, self._place(store.access, offset), value)
        return self.each(f"if (live && {self.inside}) {statement}")
