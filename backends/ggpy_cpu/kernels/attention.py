"""Flash attention. An item is a block of the queries that share a key head.

Keys are taken a block at a time, with an online softmax. Scores and weighted values both come
from the matmul routines. Values that only some of the block's queries see are weighed query by
query, so that nothing a query does not see can reach it, NaN included. Under a mask, so is any
block of values that is not all finite.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ggpy_cpu.kernels import gemm, gemm_f32
from ggpy_cpu.kernels.vector import functions, shuffles
from ggpy_cpu.kernels.vector.code import Code, Index, Pointer, Variable
from ggpy_cpu.kernels.vector.values import Value

BLOCK_QUERIES = 48
BLOCK_KEYS = 256


class Variant(NamedTuple):
    """What the code depends on."""

    dtypes: dict[str, str]  # of the operands that were given
    size: int
    value_size: int
    capped: bool


def attention(code: Code, variant: Variant) -> None:
    for item in code.loop(*code.items()):
        block = _Block(code, variant, item)
        fewest, most = block.begin()
        for first, count in code.blocks(most, BLOCK_KEYS):
            block.attend(first, count, (fewest - first).at_least(0).at_most(count))
        block.finish()


class _Block:
    def __init__(self, code: Code, variant: Variant, item: Value) -> None:
        self.code = code
        self.dtypes, self.size, self.value_size, self.capped = variant
        rest, number = divmod(item, code.field("blocks"))
        self.sequence, self.kv_head = divmod(rest, code.field("kv_heads"))
        # Later tokens see more keys, and long items are best begun first.
        self.first = (code.field("blocks") - 1 - number) * code.field("block")
        queries = code.field("tokens") * code.field("group")
        self.rows = (queries - self.first).at_most(code.field("block"))
        slot = self._clamped("slots", self.sequence, code.field("pool") - 1, self.sequence)
        self.keys, self.values = (self._operand(name, slot, self.kv_head) for name in "kv")
        self.panel = code.scratch(gemm.PANEL_FLOATS)
        self.queries = code.scratch(BLOCK_QUERIES * self.size)
        self.scores = gemm.results(code, (BLOCK_QUERIES, BLOCK_KEYS))
        self.sums = gemm.results(code, (BLOCK_QUERIES, self.value_size))
        self.score_pitch = gemm.pitch_for(BLOCK_KEYS, code.target)
        self.sum_pitch = gemm.pitch_for(self.value_size, code.target)
        self.maxima, self.totals = code.scratch(BLOCK_QUERIES), code.scratch(BLOCK_QUERIES)
        self.seen = code.scratch(2 * BLOCK_QUERIES).cast("i64")

    def _operand(self, name: str, *indices: Index) -> Pointer:
        offset = self.code.field(f"{name}_offset")
        for axis, index in enumerate(indices):
            offset += self.code.field(f"{name}_stride{axis}") * index
        return self.code.buffer(name, self.dtypes[name]).at(offset)

    def _clamped(self, name: str, index: Value, high: Value, default: Value) -> Value:
        if name not in self.dtypes:
            return default
        return self._operand(name, index).load().to("i64").at_least(0).at_most(high)

    def _query(self, row: Value) -> tuple[Value, Value]:
        """Its head and token."""
        token, member = divmod(self.first + row, self.code.field("group"))
        return self.kv_head * self.code.field("group") + member, token

    def begin(self) -> tuple[Value, Value]:
        """Fetch the queries. Returns the fewest and the most keys that any of them sees."""
        code, keys = self.code, self.code.field("keys")
        length = self._clamped("lengths", self.sequence, keys, keys)
        fewest, most = Variable(length), Variable(code.index(0))
        for row in code.loop(0, self.rows):
            (head, token), seen = self._query(row), length
            if "positions" in self.dtypes:
                position = self._operand("positions", self.sequence, token).load().to("i64")
                seen = (position + 1).at_least(0).at_most(length)
            self.seen.at(row).store(seen)
            fewest.value, most.value = fewest.value.at_most(seen), most.value.at_least(seen)
            query = self._operand("q", self.sequence, head, token)
            for at, lanes in code.static_blocks(self.size, code.lanes):
                self.queries.at(row * self.size + at).store(query.at(at).load(lanes))
            for at, lanes in code.static_blocks(self.value_size, code.lanes):
                self.sums.at(row * self.sum_pitch + at).store(code.zeros(lanes))
            top = code.constant(-math.inf)
            if "sinks" in self.dtypes:  # a sink is a first score, which has no value
                top = self._operand("sinks", head).load().to("float")
            self.maxima.at(row).store(top)
            self.totals.at(row).store(top.equals(-math.inf).select(0, top.like(1)))
        return fewest.value, most.value

    def attend(self, first: Value, count: Value, common: Value) -> None:
        """Take in a block of keys, of which every query sees the first `common`."""
        code = self.code
        key_stride, value_stride = code.field("k_stride2"), code.field("v_stride2")
        code.call_address(
            code.field("score", "ptr"),
            *(self.keys, first * key_stride, key_stride, self.size, count),
            *(self.queries, self.size, self.rows, self.scores, self.score_pitch, self.panel),
        )
        common = (self.rows > gemm_f32.FEW_ROWS).select(common, 0)
        if "mask" in self.dtypes:
            values = self.values.at(first * value_stride)
            common = values.all_finite(common, value_stride, self.value_size).select(common, 0)
        for row in code.loop(0, self.rows):
            seen = (self.seen.at(row).load() - first).at_most(count)
            with code.when(seen > 0):
                self._softmax(row, first, seen)
                self._add_values(row, first, common, seen)
        code.call_address(
            code.field("weigh", "ptr"),
            *(self.values, first * value_stride, value_stride, common, self.value_size),
            *(self.scores, self.score_pitch, self.rows, self.sums, self.sum_pitch, self.panel),
        )

    def _softmax(self, row: Value, first: Value, seen: Value) -> None:
        """Turn a query's scores into weights, and rescale its sums to the new largest score."""
        code, lanes = self.code, self.code.lanes
        scores, old_max = self.scores.at(row * self.score_pitch), self.maxima.at(row).load()
        scale = code.field("scale", "double").to("float")
        maxima = Variable(old_max.spread(lanes))
        for key in code.loop(0, seen, lanes):
            score = scores.at(key).load(lanes) * scale
            if self.capped:
                cap = code.field("softcap", "double").to("float")
                score = functions.tanh(score / cap) * cap
            if "mask" in self.dtypes:
                keys = ((key + lane).at_most(seen - 1) for lane in range(lanes))
                mask = self._mask(row, first).gather([x * code.field("mask_stride3") for x in keys])
                score = mask.equals(-math.inf).select(mask, score + mask)
            score = (code.counting(lanes) < (seen - key).to("i32")).select(score, -math.inf)
            scores.at(key).store(score)
            maxima.value = maxima.value.at_least(score)
        top = shuffles.reduced(maxima.value, Value.at_least)
        shift = (top > -math.inf).select(top, 0)
        total = Variable(code.zeros())
        for key in code.loop(0, seen, lanes):
            weights = functions.exp(scores.at(key).load(lanes) - shift)
            scores.at(key).store(weights)
            total.value += weights
        rescale = functions.exp(old_max - shift)
        self.maxima.at(row).store(top)
        self.totals.at(row).store(
            self.totals.at(row).load() * rescale + shuffles.reduced(total.value)
        )
        for at, width in code.static_blocks(self.value_size, lanes):
            place = self.sums.at(row * self.sum_pitch + at)
            place.store(place.load(width) * rescale)

    def _mask(self, row: Value, key: Value) -> Pointer:
        return self._operand("mask", self.sequence, *self._query(row), key)

    def _unmasked(self, row: Value, first: Value, start: Value, stop: Value) -> Iterator[Value]:
        """A loop over the keys that a query sees, counted from the key `first`."""
        code = self.code
        if "mask" not in self.dtypes:
            yield from code.loop(start, stop)
            return
        mask = self._mask(row, first)
        for key in code.loop(start, stop):
            with code.when(~mask.at(key * code.field("mask_stride3")).load().equals(-math.inf)):
                yield key

    def _add_values(self, row: Value, first_key: Value, start: Value, stop: Value) -> None:
        code = self.code
        values = self.values.at(first_key * code.field("v_stride2"))
        weights, sums = self.scores.at(row * self.score_pitch), self.sums.at(row * self.sum_pitch)
        for first, count in code.static_blocks(self.value_size, 8 * code.lanes):
            parts = [(first + x, min(count - x, code.lanes)) for x in range(0, count, code.lanes)]
            totals = [Variable(sums.at(at).load(lanes)) for at, lanes in parts]
            for key in self._unmasked(row, first_key, start, stop):
                value, weight = values.at(key * code.field("v_stride2")), weights.at(key).load()
                for total, (at, lanes) in zip(totals, parts):
                    total.value = value.at(at).load(lanes).fma(weight, total.value)
            for total, (at, _) in zip(totals, parts):
                sums.at(at).store(total.value)

    def finish(self) -> None:
        code = self.code
        heads = code.field("kv_heads") * code.field("group")
        for row in code.loop(0, self.rows):
            head, token = self._query(row)
            place = (self.sequence * code.field("tokens") + token) * heads + head
            out, total = code.buffer("out", "f32").at(place * self.value_size), self.totals.at(row)
            factor = 1.0 / total.load().equals(0).select(1, total.load())
            for at, lanes in code.static_blocks(self.value_size, code.lanes):
                out.at(at).store(self.sums.at(row * self.sum_pitch + at).load(lanes) * factor)
