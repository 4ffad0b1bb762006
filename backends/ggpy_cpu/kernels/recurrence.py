"""The recurrence kernel template. A work item is one head of one sequence, for all its tokens.

Each block of tokens goes through the inner matmuls, the row program before, the state's update and
the row program after. What passes between them stays in the thread's scratch memory.
"""

from collections.abc import Callable
from typing import NamedTuple

from ggpy.codegen.ir.program import PERIOD, Recur
from ggpy.rounding import round_up
from ggpy_cpu.kernels import gemm
from ggpy_cpu.kernels.ragged import Item
from ggpy_cpu.kernels.row_program import Row, Slot
from ggpy_cpu.kernels.vector import shuffles
from ggpy_cpu.kernels.vector.code import Code, Pointer, Variable
from ggpy_cpu.kernels.vector.values import Value

BLOCK_TOKENS = 96
BAND_FLOATS = 4096
"""How much of a state stays in the L1 cache."""
_TOGETHER = 4  # rows or vectors of the state that are updated side by side


def recurrent(code: Code, slot: Slot) -> None:
    kernel_template(code, slot, token_by_token)


def kernel_template(code: Code, slot: Slot, advance: Callable[[Code, "Tokens"], None]) -> None:
    """`advance` takes the state through a block of tokens."""
    items, program = code.items(), slot.program
    (recur,) = program.find("recur")
    rule, (start, length, *vectors) = program.values[recur].data, program.values[recur].args
    size, period = program.width, code.field(f"size{PERIOD}")

    def row(first: Value, token: Value, known: dict[int, Lines]) -> Row:
        given = {at: lines.at(token) for at, lines in known.items()}
        return Row(code, slot, first + token * rule.heads, given)

    for number in code.loop(*items):
        if ragged := rule.offsets is not None:
            offsets = code.buffer(f"buffer{rule.offsets}", "i32")
            item = Item.ragged(number, code.field(f"size{rule.sequences}"), offsets, period)
        else:
            item = Item.padded(number, rule.heads, period)
        first_row = item.start * rule.heads + item.part
        leading = Row(code, slot, item.sequence * rule.heads + item.part if ragged else first_row)
        state = code.buffer(f"buffer{rule.state}", "f32").at(leading.index(start))
        live = item.tokens if ragged else leading.index(length)
        for first, count in code.blocks(item.tokens, BLOCK_TOKENS):
            block = first_row + first * rule.heads
            known = _inner_matmuls(code, slot, block, count, rule.heads)
            inputs = {at: Lines.fresh(code, size) for at in vectors}
            for token in code.loop(0, count):
                # A head's rows are short and far apart, so the CPU does not see them coming.
                row(block, (token + 2).at_most(count - 1), known).prefetch()
                places = {at: lines.at(token) for at, lines in inputs.items()}
                row(block, token, known).write(places, stores=False)
            outputs = Lines.fresh(code, size)
            valid = (live - first).at_least(0).at_most(count)
            advance(code, Tokens(rule, size, state, [inputs[at] for at in vectors], outputs, valid))
            for token in code.loop(valid, count):
                for column, lanes in code.static_blocks(size, code.lanes):
                    outputs.at(token).at(column).store(code.zeros(lanes))
            known |= {at: inputs[at] for at in vectors if program.values[at].wide}
            known[recur] = outputs
            for token in code.loop(0, count):
                row(block, token, known).write({}, stores=True)


class Lines(NamedTuple):
    """A vector for each token of a block, in scratch memory."""

    start: Pointer
    pitch: int

    @staticmethod
    def fresh(code: Code, size: int) -> "Lines":
        pitch = round_up(size, code.lanes)
        return Lines(code.scratch(BLOCK_TOKENS * pitch), pitch)

    def at(self, token: Value) -> Pointer:
        return self.start.at(token * self.pitch)


class Tokens(NamedTuple):
    """A block of one head's tokens, as its state sees them."""

    rule: Recur
    size: int
    state: Pointer
    vectors: list[Lines]
    out: Lines
    valid: Value  # how many lie within the sequence's length


def token_by_token(code: Code, tokens: Tokens) -> None:
    """Values do not depend on each other, so a band of them goes through all the tokens in turn."""
    rule, size, state, vectors, out, valid = tokens
    unit = _TOGETHER * (code.lanes if rule.key_major else 1)
    for first, count in code.static_blocks(size, max(BAND_FLOATS // size // unit, 1) * unit):
        for token in code.loop(0, valid):
            update = _TokenUpdate(
                code, rule, size, state, out.at(token), [x.at(token) for x in vectors]
            )
            for i, together in code.static_blocks(count, unit):
                (update.by_keys if rule.key_major else update.by_values)(first + i, together)


def _inner_matmuls(
    code: Code, slot: Slot, first_row: Value, count: Value, heads: int
) -> dict[int, Lines]:
    """Where each one's results lie, for a block of one head's tokens."""
    size, blocks = slot.program.width, {}
    panel = code.scratch(gemm.PANEL_FLOATS)
    inputs = code.scratch(BLOCK_TOKENS * max((dot.k for dot in slot.dots.values()), default=0))
    for at, dot in slot.dots.items():
        assert dot.vector
        start, offset = slot.program.values[at].args
        for token in code.loop(0, count):  # a view may space its rows unevenly
            row = Row(code, slot, first_row + token * heads)
            source = slot.buffer(code, dot.vector.buffer).at(row.index(offset))
            for k, lanes in code.static_blocks(dot.k, code.lanes):
                inputs.at(token * dot.k + k).store(source.at(k).load(lanes))
        results = gemm.results(code, (BLOCK_TOKENS, size))
        blocks[at] = Lines(results, gemm.pitch_for(size, code.target))
        code.call_address(
            code.field(f"routine{at}", "ptr"),
            *(slot.buffer(code, dot.weights.buffer), Row(code, slot, first_row).index(start)),
            *(dot.weights.stride, dot.k, size, inputs, dot.k, count),
            *(*blocks[at], panel),
        )
    return blocks


class _TokenUpdate(NamedTuple):
    """One token of `Recur`'s rule, in which i counts values and j keys."""

    code: Code
    rule: Recur
    size: int
    state: Pointer
    out: Pointer
    vectors: list[Pointer]  # r, w, k, v, and perhaps a, b

    def _update(
        self, place: Pointer, lanes: int, keyed: list[Value], valued: list[Value], out: Variable
    ) -> None:
        """`keyed` holds r, w, k and perhaps b; `valued` holds v and perhaps `S . a`."""
        (r, w, *factors), old = keyed, place.load(lanes)
        new = old * w
        for by_key, by_value in zip(factors, valued):
            new = by_key.spread(lanes).fma(by_value, new)
        place.store(new)
        _accumulate(out, old if self.rule.lagged else new, r)

    def _keyed(self, j: Value, lanes: int) -> list[Value]:
        return [vector.at(j).load(lanes) for vector in self.vectors[:3] + self.vectors[5:]]

    def by_values(self, i: Value, count: int) -> None:
        """The state is `S[i][j]`: vectors run along the keys, and are summed across their lanes."""
        code, size = self.code, self.size
        rows = [self.state.at((i + at) * size) for at in range(count)]
        valued = [[self.vectors[3].at(i + at).load()] for at in range(count)]
        if self.rule.delta:
            totals = [Variable(code.zeros()) for _ in rows]
            for j, lanes in code.static_blocks(size, code.lanes):
                a = self.vectors[4].at(j).load(lanes)
                for total, row in zip(totals, rows):
                    _accumulate(total, row.at(j).load(lanes), a)
            recalled = shuffles.sums([total.value for total in totals])
            valued = [[*own, recalled[at]] for at, own in enumerate(valued)]
        totals = [Variable(code.zeros()) for _ in rows]
        for j, lanes in code.static_blocks(size, code.lanes):
            keyed = self._keyed(j, lanes)
            for row, own, total in zip(rows, valued, totals):
                self._update(row.at(j), lanes, keyed, own, total)
        self.out.at(i).store(shuffles.sums([total.value for total in totals]))

    def by_keys(self, i: Value, count: int) -> None:
        """The state is `S[j][i]`: vectors run along the values."""
        code, size = self.code, self.size
        parts = [(i + at, min(count - at, code.lanes)) for at in range(0, count, code.lanes)]
        valued = [[self.vectors[3].at(at).load(lanes)] for at, lanes in parts]
        if self.rule.delta:
            totals = [Variable(code.zeros(lanes)) for _, lanes in parts]
            for j in code.loop(0, size):
                a = self.vectors[4].at(j).load()
                for total, (at, lanes) in zip(totals, parts):
                    _accumulate(total, self.state.at(j * size + at).load(lanes), a)
            valued = [[*own, total.value] for own, total in zip(valued, totals)]
        totals = [Variable(code.zeros(lanes)) for _, lanes in parts]
        for j in code.loop(0, size):
            keyed = self._keyed(j, 0)
            for (at, lanes), own, total in zip(parts, valued, totals):
                self._update(self.state.at(j * size + at), lanes, keyed, own, total)
        for (at, _), total in zip(parts, totals):
            self.out.at(at).store(total.value)


def _accumulate(total: Variable, a: Value, b: Value) -> None:
    """Add `a * b`, which may have fewer lanes than the total."""
    old = total.value
    total.value = a.fma(b, old) if a.lanes == old.lanes else old + (a * b).padded(old.lanes)
