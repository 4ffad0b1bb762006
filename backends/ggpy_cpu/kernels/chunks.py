"""The chunked form of a recurrence: each chunk reads and updates the state in two small matmuls.

After a token, `S @ x` is `v * (k . x)` plus the earlier `S` times `w * x + a * (b . x)`. Carrying
each token's `r` and `a` back like that leaves only products with the state before the chunk, and
with its values. Nothing divides by a decay, which may therefore be 0.
"""

import math
from collections.abc import Iterator

from ggpy.codegen.ir.program import Recur
from ggpy.rounding import round_up
from ggpy_cpu.kernels import recurrence
from ggpy_cpu.kernels.recurrence import Lines
from ggpy_cpu.kernels.row_program import Slot
from ggpy_cpu.kernels.vector import shuffles
from ggpy_cpu.kernels.vector.code import Code, Index, Pointer, Variable
from ggpy_cpu.kernels.vector.values import Value

PROBES = 16
"""How many vectors are carried back together: each token's `r`, and then each one's `a`."""
FEWEST = PROBES // 2
_PANEL_VECTORS = 2
_TOGETHER = 4  # so that a sum does not wait for its own last term

Totals = list[list[Variable]]


def chunked(code: Code, slot: Slot) -> None:
    recurrence.kernel_template(code, slot, _advance)


def chunked_if_long(code: Code, slot: Slot) -> None:
    """For lengths that are known only at run time. A few tokens are not worth a chunk."""

    def advance(code: Code, block: recurrence.Tokens) -> None:
        with code.when(block.valid < FEWEST):
            recurrence.token_by_token(code, block)
        with code.when(block.valid >= FEWEST):
            _advance(code, block)

    recurrence.kernel_template(code, slot, advance)


def _advance(code: Code, block: recurrence.Tokens) -> None:
    rule, size, state, vectors, out, valid = block
    head = _Head(code, rule, size, dict(zip("rwkvab", vectors)))
    with code.when(valid > 0):
        head.exchange(state, store=False)
        # An earlier token's share of a value is 0, which would not hide a NaN in it.
        values = head.block["v"]
        chunk = values.start.all_finite(valid, values.pitch, size).select(code.index(head.chunk), 1)
        for first, tokens in code.blocks(valid, chunk):
            head.advance(first, tokens, out)
        head.exchange(state, store=True)


class _Head:
    """One head's state, and a chunk of its tokens, in scratch memory.

    The state lies in panels of values, `[panel][key][value]`, so nothing is summed across lanes.
    Lanes past the size or past the last token hold leftovers, which never reach another lane.
    """

    def __init__(self, code: Code, rule: Recur, size: int, block: dict[str, Lines]) -> None:
        self.code = code
        self.rule = rule
        self.size = size
        self.block = block
        self.vectors: dict[str, Lines] = {}  # from the chunk's first token on
        self.chunk = PROBES // 2 if rule.delta else PROBES
        self.rewrites = rule.delta and block["b"] is not block["k"]
        self.panel = _PANEL_VECTORS * code.lanes
        self.tile_rows = min(math.prod(code.target.float_tile) // _PANEL_VECTORS, PROBES // 2)

        self.state = code.scratch(round_up(self.size, self.panel) * self.size)
        self.probes = self._lines(size, PROBES)  # a line for each key
        self.mixes = self._lines(self.chunk, PROBES)  # how much of each token's value they find
        self.found = self._lines(PROBES, self.panel)
        self.decay = code.scratch(size)
        names = "kb" if self.rewrites else "k"
        self.decayed = {name: self._lines(self.chunk, size) for name in names}

    def _lines(self, count: int, pitch: int) -> Lines:
        return Lines(self.code.scratch(count * pitch), pitch)

    def exchange(self, memory: Pointer, store: bool) -> None:
        """Load the state from its buffer, or store it there."""
        code, size = self.code, self.size
        for value, values in code.static_blocks(size, code.lanes):
            panel, column = divmod(value, self.panel)
            held = self.state.at(panel * (size * self.panel) + column)
            for key, keys in code.static_blocks(size, code.lanes):
                ours = [held.at((key + at) * self.panel) for at in range(keys)]
                if self.rule.key_major:
                    theirs = [memory.at((key + at) * size + value) for at in range(keys)]
                    for source, target in zip(ours, theirs) if store else zip(theirs, ours):
                        target.store(source.load(values))
                else:
                    theirs = [memory.at((value + at) * size + key) for at in range(values)]
                    _transpose(code, *((ours, theirs) if store else (theirs, ours)))

    def advance(self, start: Value, tokens: Value, out: Lines) -> None:
        code = self.code
        self.vectors = {name: Lines(x.at(start), x.pitch) for name, x in self.block.items()}
        self._carry_back(tokens)
        self._decay_keys(tokens)
        for first, count in code.static_blocks(self.size, self.panel):
            with code.when(tokens.equals(self.chunk)):
                self._read(first, self.chunk)
                self._write(first, self.chunk)
            with code.when(tokens < self.chunk):
                self._read(first, tokens)
                self._write(first, tokens)
            for token in code.loop(0, tokens):
                out.at(start + token).at(first).store(self.found.at(token).load(count))

    def _carry_back(self, tokens: Value) -> None:
        code, vectors, delta = self.code, self.vectors, self.rule.delta
        sources = [vectors[name] for name in ("ra" if delta else "r")]
        rows = [x.at(code.index(token)) for x in sources for token in range(self.chunk)]
        for key, keys in code.static_blocks(self.size, code.lanes):
            for first in range(0, PROBES, code.lanes):
                targets = [self.probes.at(key + at).at(first) for at in range(keys)]
                _transpose(code, [row.at(key) for row in rows[first:][: code.lanes]], targets)
        lanes = code.counting(PROBES)
        own_token, recalls = lanes % self.chunk, lanes >= self.chunk
        last_seen = own_token - (1 if self.rule.lagged else recalls.to("i32"))
        for back in code.loop(0, tokens):
            token = tokens - 1 - back
            now = {name: x.at(token) for name, x in vectors.items()}
            passes = last_seen >= token.to("i32")
            by_k, *by_b = self._dots([now[name] for name in self.decayed])
            for key in self._unrolled(self.size):
                place = self.probes.at(key)
                old = place.load(PROBES)
                new = old * now["w"].at(key).load()
                if delta:
                    new = (by_b or [by_k])[0].fma(now["a"].at(key).load(), new)
                place.store(passes.select(new, old))
            mix = passes.select(by_k, 0.0)
            if delta and not self.rewrites:
                # With the same keys, a token's value and what it recalls are written as one.
                mix = lanes.equals(token.to("i32") + self.chunk).select(1.0, mix)
            self.mixes.at(token).store(mix)

    def _unrolled(self, count: Index) -> Iterator[Value]:
        """A loop, which takes a few iterations at a time if its length is known."""
        if isinstance(count, Value):
            yield from self.code.loop(0, count)
        else:
            for first, together in self.code.static_blocks(count, _TOGETHER):
                yield from (first + at for at in range(together))

    def _dots(self, vectors: list[Pointer]) -> list[Value]:
        """Each vector's product with every probe."""
        code = self.code
        totals = [[Variable(code.zeros(PROBES)) for _ in range(_TOGETHER)] for _ in vectors]
        for at, key in enumerate(self._unrolled(self.size)):
            probes = self.probes.at(key).load(PROBES)
            for vector, parts in zip(vectors, totals):
                part = parts[at % _TOGETHER]
                part.value = probes.fma(vector.at(key).load(), part.value)
        return [sum((part.value for part in parts[1:]), parts[0].value) for parts in totals]

    def _decay_keys(self, tokens: Value) -> None:
        """Each token's keys as they are at the chunk's end, and the whole chunk's decay."""
        for key, lanes in self.code.static_blocks(self.size, self.code.lanes):
            decay = Variable(self.code.constant(1, "float", lanes))
            for back in self.code.loop(0, tokens):
                token = tokens - 1 - back
                now = {name: x.at(token).at(key) for name, x in self.vectors.items()}
                for name, decayed in self.decayed.items():
                    decayed.at(token).at(key).store(now[name].load(lanes) * decay.value)
                decay.value = decay.value * now["w"].load(lanes)
            self.decay.at(key).store(decay.value)

    def _read(self, first: Value, tokens: Index) -> None:
        """What each probe finds in one panel."""
        code, cells = self.code, Lines(self.state.at(first * self.size), self.panel)
        for probe, rows in code.static_blocks(PROBES, self.tile_rows):
            totals = [[Variable(code.zeros()) for _ in range(_PANEL_VECTORS)] for _ in range(rows)]
            self._add(totals, self.size, _from(self.probes, probe), cells)
            self._add(totals, tokens, _from(self.mixes, probe), _from(self.vectors["v"], first))
            self._store(totals, self.found, probe)

    def _write(self, first: Value, tokens: Index) -> None:
        """Bring one panel to the chunk's end."""
        cells = Lines(self.state.at(first * self.size), self.panel)
        values = _from(self.vectors["v"], first)
        recalled = Lines(self.found.start.at(self.chunk * self.panel), self.panel)
        written = {
            "k": recalled if self.rule.delta and not self.rewrites else values,
            "b": recalled,
        }
        for key, keys in self.code.static_blocks(self.size, self.tile_rows):
            totals = []
            for row in range(keys):
                decay, old = self.decay.at(key + row).load(), self._panel_row(cells.at(key + row))
                totals.append([Variable(vector * decay) for vector in old])
            for name, decayed in self.decayed.items():
                self._add(totals, tokens, _from(decayed, key), written[name])
            self._store(totals, cells, key)

    def _panel_row(self, place: Pointer) -> list[Value]:
        lanes = self.code.lanes
        return [place.at(at * lanes).load(lanes) for at in range(_PANEL_VECTORS)]

    def _add(self, totals: Totals, k_size: Index, left: Lines, right: Lines) -> None:
        """Add `left.T @ right`."""
        for k in self._unrolled(k_size):
            vectors = self._panel_row(right.at(k))
            for at, sums in enumerate(totals):
                factor = left.at(k).at(at).load().spread(self.code.lanes)
                for vector, total in zip(vectors, sums):
                    total.value = vector.fma(factor, total.value)

    def _store(self, totals: Totals, lines: Lines, first: Value) -> None:
        for row, sums in enumerate(totals):
            for at, total in enumerate(sums):
                lines.at(first + row).at(at * self.code.lanes).store(total.value)


def _from(lines: Lines, column: Value) -> Lines:
    return Lines(lines.start.at(column), lines.pitch)


def _transpose(code: Code, rows: list[Pointer], columns: list[Pointer]) -> None:
    """Copy a matrix of at most a vector's lanes each way."""
    square = [row.load(len(columns)).padded(code.lanes) for row in rows]
    square += [code.zeros()] * (code.lanes - len(rows))
    for place, column in zip(columns, shuffles.transposed(square)):
        place.store(column.shuffle(range(len(rows))))
