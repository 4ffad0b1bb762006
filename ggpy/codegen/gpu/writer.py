"""Row programs as statements of a C-like language, for the backends that run a thread per lane.

A team of threads walks a row. Each thread holds a few columns, so a wide value is a small array
and any other is a scalar. The language's prelude defines `EACH(i, n)`, an unrolled loop, the type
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
class Team:
    """Which columns a thread holds: `chunks` runs of `run` neighbours, `lanes * run` apart."""

    lanes: int
    run: int
    chunks: int
    first: str  # the expression of its first column
    trips: int = 1  # how many times the team moves on, for a row too long for its registers

    @staticmethod
    def covering(reach: int, lanes: int, run: int, most: int, first: str) -> "Team":
        """A team that walks `reach` columns, holding at most `most` values of each array."""
        chunks = ceil_div(reach, lanes * run)
        if chunks * run <= most:
            return Team(lanes, run, chunks, first)
        chunks = max(most // 2 // run, 1)
        return Team(lanes, run, chunks, first, ceil_div(reach, lanes * run * chunks))

    @staticmethod
    def of_row(part: RowProgram, reach: int, run: int, threads: int, most: int) -> "Team":
        """The team of a row program. Without reductions, several teams may share a row."""
        run = run if reach % run == 0 else 1
        lanes = min(power_above(ceil_div(reach, run)), threads)
        if part.find(*REDUCTIONS):
            return Team.covering(reach, lanes, run, most, "first")
        return Team(lanes, run, 1, "first")

    def tiles(self, reach: int) -> int:
        """How many teams it takes to walk `reach` columns."""
        return ceil_div(reach, self.lanes * self.count * self.trips)

    @property
    def count(self) -> int:
        return self.run * self.chunks


class RowWriter(abc.ABC):
    """Writes each value of one program once, when it is first asked for.

    The code around it defines `row`, and `live`: whether this thread may store. All threads of a
    team must reach a reduction. Columns past the width hold a mix of others, and never count.
    """

    def __init__(
        self, program: RowProgram, parameters: Sequence[Parameter], team: Team, prefix: str = "v"
    ) -> None:
        self.program = program
        self.parameters = parameters
        self.team = team
        self.prefix = prefix
        self.done: set[int] = set()
        self.first = team.first if team.trips == 1 else f"{prefix}first"
        self.start = f"({self.first} + c * {team.lanes * team.run})"
        """The first column of run `c`."""
        self.column = f"({self.first} + i / {team.run} * {team.lanes * team.run} + i % {team.run})"
        """The column of value `i`, which may lie past the width."""
        self.inside = f"{self.column} < {program.width}"
        self.safe_column = f"min(index({self.column}), index({program.width - 1}))"

    @abc.abstractmethod
    def literal(self, value: Value) -> str: ...

    @abc.abstractmethod
    def size(self, number: int) -> str: ...

    @abc.abstractmethod
    def read(self, buffer: int, at: str) -> str:
        """The expression of one element, as f32 or i32."""

    @abc.abstractmethod
    def write(self, buffer: int, at: str, value: str) -> str:
        """The statement that stores one element."""

    @abc.abstractmethod
    def read_run(self, buffer: int, at: str, array: str) -> str | None:
        """The statement that loads run `c` of an array from an aligned place, if it can be done."""

    @abc.abstractmethod
    def write_run(self, buffer: int, at: str, array: str) -> str | None: ...

    @abc.abstractmethod
    def fold(self, at: int, partial: str) -> str:
        """The expression of reduction `at` over the team, from each thread's own part."""

    def expression(self, value: Value, operands: list[str]) -> str:
        return EXPRESSIONS[value.op].format(*operands)

    def name(self, at: int) -> str:
        """A value as it is read inside `EACH(i, ...)`."""
        return f"{self.prefix}{at}" + ("[i]" if self.program.values[at].wide else "")

    def each(self, statement: str) -> str:
        return f"EACH(i, {self.team.count}) {statement}"

    def early(self, targets: Iterable[int]) -> str:
        """What the targets need that no earlier step can change."""
        return self._independent(targets, lambda value: value.op == "load" and self._varies(value))

    def ready(self, targets: Iterable[int]) -> str:
        """What the targets need that waits for no other thread, so that its loads start at once."""
        return self._independent(targets, lambda value: False)

    def supply(self, at: int, expression: str) -> str:
        """Give a `dot` or `recur` its value at `column`."""
        self.done.add(at)
        return f"{self._array(at)} {self.each(f'{self.name(at)} = {expression};')}"

    def compute(self, targets: Collection[int], use: Callable[[], str] = str) -> str:
        """All that the targets need, and then the statements that use them."""
        lines = [self.ready(targets)]
        if self.team.trips == 1:
            lines += map(self._define, self.program.needed(targets, self.done))
            return "\n".join([*lines, use()])
        for stage in self.program.stages(targets, set(self.done)):
            lines += map(self._define, stage.uniform)
            lines += map(self._start_reduction, stage.reductions)
            sums = [at for at in stage.reductions if self.program.values[at].op == "sum"]
            period = sum_period(self.team.trips, self.team.count)
            long = [self.name(at) for at in sums if period]
            lines += [f"float {total}_aside = 0.0f;" for total in long]
            body = [self._define(at) for at in stage.wide]
            body += map(self._accumulate, stage.reductions) if stage.reductions else [use()]
            self.done.difference_update(stage.wide)
            first, step = self.first, self.team.lanes * self.team.count
            loop = f"index {first} = {self.team.first}; {first} < {step * self.team.trips}"
            due = f"{first} / {step} % {period} == 0"
            body += [f"if ({due}) {{ {x}_aside += {x}; {x} = 0.0f; }}" for x in long]
            lines += [f"for ({loop}; {first} += {step}) {{", *body, "}"]
            lines += [f"{total} += {total}_aside;" for total in long]
            lines += map(self._finish_reduction, stage.reductions)
        return "\n".join(lines)

    def stores(self) -> str:
        return "\n".join(map(self._store, self.program.stores))

    def _varies(self, load: Value) -> bool:
        return not self.parameters[load.data.buffer].settled

    def _independent(self, targets: Iterable[int], also_waits: Callable[[Value], bool]) -> str:
        needed = self.program.needed(targets, self.done)
        # Loads go first: a compiler does not move them above a division, which branches.
        loads = self.program.needed([at for at in needed if self.program.values[at].op == "load"])
        lines = []
        for at in sorted(needed, key=lambda at: at not in loads):
            value = self.program.values[at]
            waits = value.op in (*REDUCTIONS, "dot", "recur") or also_waits(value)
            in_a_loop = value.wide and self.team.trips > 1
            if not waits and not in_a_loop and self.done.issuperset(value.args):
                lines.append(self._define(at))
        return "\n".join(lines)

    def _array(self, at: int) -> str:
        return f"{TYPES[self.program.values[at].type]} {self.prefix}{at}[{self.team.count}];"

    def _define(self, at: int) -> str:
        value = self.program.values[at]
        if value.op in REDUCTIONS:
            steps = (self._start_reduction, self._accumulate, self._finish_reduction)
            return "\n".join(step(at) for step in steps)
        self.done.add(at)
        operands = [self.name(arg) for arg in value.args]
        if value.op == "load" and self._in_runs(value.data):
            last = self.program.width - self.team.run
            place = f"{operands[0]} + min(index({self.start}), index({last}))"
            if statement := self.read_run(value.data.buffer, place, f"{self.prefix}{at}"):
                return f"{self._array(at)} EACH(c, {self.team.chunks}) {statement}"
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
                return self.size(value.data)
            case "const":
                return self.literal(value)
            case "load":
                return self.read(value.data.buffer, self._place(value.data, operands[0]))
        return self.expression(value, operands)

    def _place(self, access: Access, offset: str) -> str:
        return f"{offset} + {self.safe_column} * {access.stride}" if access.stride else offset

    def _in_runs(self, access: Access) -> bool:
        run = self.team.run
        return (
            access.stride == 1
            and run > 1
            and access.alignment % run == self.program.width % run == 0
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
        return f"{self.name(at)} = {self.fold(at, self.name(at))};"

    def _store(self, store: Store) -> str:
        buffer, offset, value = store.access.buffer, self.name(store.offset), self.name(store.value)
        if store.per_row:
            return f"if (live && {self.first} == 0) {self.write(buffer, offset, value)}"
        if self._in_runs(store.access) and self.program.values[store.value].wide:
            array = f"{self.prefix}{store.value}"
            if statement := self.write_run(buffer, f"{offset} + {self.start}", array):
                inside = f"{self.start} < {self.program.width}"
                return f"EACH(c, {self.team.chunks}) if (live && {inside}) {statement}"
        statement = self.write(buffer, self._place(store.access, offset), value)
        return self.each(f"if (live && {self.inside}) {statement}")
