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
from ggpy_cpu.kernels.kv_cache import BLOCK_KEYS, PagedRows, Rows, operand
from ggpy_cpu.kernels.vector import functions, shuffles
from ggpy_cpu.kernels.vector.code import Code, Index, Pointer, Variable
from ggpy_cpu.kernels.vector.values import Value

MOST_QUERIES = 96
DECODED_KEYS = 32


class Variant(NamedTuple):
    """What the code depends on."""

    dtypes: dict[str, str]  # of the operands that were given
    size: int
    value_size: int
    capped: bool
    windowed: bool
    page_size: int  # 0 without pages
    q8_blocks: tuple[int, int]  # of keys and of values; 0 for floats


def attention(code: Code, variant: Variant) -> None:
    for item in code.loop(*code.items()):
        block = _Block(code, variant, item)
        with code.when(block.rows > 0):
            fewest, most = block.begin()
            start, shared_start = block.window_start(fewest), block.window_start(most)
            # Few queries read each decoded row so few times that it had best stay in the L1 cache.
            is_brief = (block.rows <= gemm_f32.FEW_ROWS) & any(variant.q8_blocks)
            step = is_brief.select(code.index(DECODED_KEYS), BLOCK_KEYS)
            for done, count in code.blocks(most - start, step):
                first = start + done
                shared = ((x - first).at_least(0).at_most(count) for x in (shared_start, fewest))
                block.attend(first, count, *shared)
            block.finish()


class _Block:
    def __init__(self, code: Code, variant: Variant, item: Value) -> None:
        self.code = code
        self.dtypes, self.size, self.value_size, self.capped, self.windowed = variant[:5]
        self._locate(item)
        self.keys, self.values = (
            self._cache(name, size, variant.page_size, block)
            for name, size, block in zip("kv", (self.size, self.value_size), variant.q8_blocks)
        )
        self.panel = code.scratch(gemm.PANEL_FLOATS)
        self.queries = code.scratch(MOST_QUERIES * self.size)
        self.scores = gemm.results(code, (MOST_QUERIES, BLOCK_KEYS))
        self.sums = gemm.results(code, (MOST_QUERIES, self.value_size))
        self.score_pitch = gemm.pitch_for(BLOCK_KEYS, code.target)
        self.sum_pitch = gemm.pitch_for(self.value_size, code.target)
        self.maxima, self.totals = code.scratch(MOST_QUERIES), code.scratch(MOST_QUERIES)
        self.seen = code.scratch(2 * MOST_QUERIES).cast("i64")

    def _locate(self, item: Value) -> None:
        """Later tokens see more keys, and long items are best begun first."""
        code = self.code
        blocks, block, group = map(code.field, ("blocks", "block", "group"))
        self.first_token, tokens = code.index(0), code.field("tokens")
        if "offsets" not in self.dtypes:
            rest, number = divmod(item, blocks)
            self.sequence, self.kv_head = divmod(rest, code.field("kv_heads"))
            number = blocks - 1 - number
        else:  # `blocks` are those of all sequences, as `Attention.ragged_tiles` lays them out
            number, self.kv_head = divmod(item, code.field("kv_heads"))
            number = blocks - 1 - number

            def offset(sequence: Value) -> Value:
                return self._clamped("offsets", sequence, code.field("tokens"), sequence)

            def first_block(sequence: Value) -> Value:
                return (offset(sequence) * group + sequence * (block - 1)) // block

            low, high = Variable(code.index(0)), Variable(code.field("sequences"))
            with code.repeat(lambda: high.value - low.value > 1):
                middle = (low.value + high.value) >> 1
                is_before = first_block(middle) <= number
                low.value = is_before.select(middle, low.value)
                high.value = is_before.select(high.value, middle)
            self.sequence = low.value
            self.first_token = offset(self.sequence)
            tokens = offset(self.sequence + 1) - self.first_token
            number = (number - first_block(self.sequence)).at_least(0)
        self.first = number * block
        self.rows = (tokens * group - self.first).at_most(block)

    def _cache(self, name: str, size: int, page_size: int, q8_block: int) -> Rows:
        if page_size:
            where = (self.sequence, self.kv_head)
            return PagedRows(self.code, self.dtypes, name, *where, size, page_size, q8_block)
        slot = self._clamped("slots", self.sequence, self.code.field("pool") - 1, self.sequence)
        return Rows(self._operand(name, slot, self.kv_head), self.code.field(f"{name}_stride2"))

    def _operand(self, name: str, *indices: Index) -> Pointer:
        return operand(self.code, self.dtypes, name, *indices)

    def _clamped(self, name: str, index: Value, high: Value, default: Value) -> Value:
        if name not in self.dtypes:
            return default
        return self._operand(name, index).load().to("i64").at_least(0).at_most(high)

    def _query(self, row: Value) -> tuple[Value, Value]:
        """Its head and token."""
        token, member = divmod(self.first + row, self.code.field("group"))
        return self.kv_head * self.code.field("group") + member, self.first_token + token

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

    def window_start(self, seen: Value) -> Value:
        return (seen - self.code.field("window")).at_least(0) if self.windowed else seen.like(0)

    def attend(self, first: Value, count: Value, start: Value, stop: Value) -> None:
        """Take in a block of keys, of which every query sees those from `start` to `stop`."""
        code, is_large = self.code, self.rows > gemm_f32.FEW_ROWS
        self.keys.select(first, count, is_large)
        for key, rows, length in self.keys.runs(code.index(0), count):
            code.call_address(
                code.field("score", "ptr"),
                *(rows, 0, self.keys.stride, self.size, length, self.queries, self.size),
                *(self.rows, self.scores.at(key), self.score_pitch, self.panel),
            )
        self.values.select(first, count, is_large)
        together = is_large & (start < stop)
        if "mask" in self.dtypes:
            checked = together.select(stop, 0)
            together &= self.values.at(0).all_finite(checked, self.values.stride, self.value_size)
        start, stop = together.select(start, 0), together.select(stop, 0)
        # In two passes, whose rows are short enough for the CPU to overlap their latencies.
        for row, own_start, seen in self._rows_with_keys(first, count):
            self._find_largest(row, first, own_start, seen)
        for row, own_start, seen in self._rows_with_keys(first, count):
            self._exponentiate(row, seen)
            if self.windowed:
                self._add_values(row, first, own_start, start)
            with code.when(seen > stop):
                self._add_values(row, first, stop.at_least(own_start), seen)
        for key, rows, length in self.values.runs(start, stop):
            code.call_address(
                code.field("weigh", "ptr"),
                *(rows, 0, self.values.stride, length, self.value_size, self.scores.at(key)),
                *(self.score_pitch, self.rows, self.sums, self.sum_pitch, self.panel),
            )

    def _rows_with_keys(self, first: Value, count: Value) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over the queries that see any of these keys, with the range that each sees."""
        for row in self.code.loop(0, self.rows):
            all_seen = self.seen.at(row).load()
            start = (self.window_start(all_seen) - first).at_least(0)
            stop = (all_seen - first).at_most(count)
            with self.code.when(stop > start):
                yield row, start, stop

    def _find_largest(self, row: Value, first: Value, start: Value, seen: Value) -> None:
        """Scale and mask a query's scores, and rescale its sums to the new largest score."""
        code, lanes = self.code, self.code.lanes
        scores, old_max = self.scores.at(row * self.score_pitch), self.maxima.at(row).load()
        scale = code.field("scale", "double").to("float")
        maxima = Variable(old_max.spread(lanes))
        masks = self._mask(row, first) if "mask" in self.dtypes else None
        for key in code.loop(0, seen, lanes):
            score = scores.at(key).load(lanes) * scale
            if self.capped:
                cap = code.field("softcap", "double").to("float")
                score = functions.tanh(score / cap) * cap
            if masks is not None:
                mask = self._mask_vector(masks, key, seen)
                score = mask.equals(-math.inf).select(mask, score + mask)
            score = (code.counting(lanes) < (seen - key).to("i32")).select(score, -math.inf)
            if self.windowed:
                score = (code.counting(lanes) < (start - key).to("i32")).select(-math.inf, score)
            scores.at(key).store(score)
            maxima.value = maxima.value.at_least(score)
        top = shuffles.reduced(maxima.value, Value.at_least)
        self.maxima.at(row).store(top)
        with code.when(~(old_max.equals(-math.inf) | (old_max - top).equals(0))):
            rescale = functions.exp(old_max - top)
            self.totals.at(row).store(self.totals.at(row).load() * rescale)
            for at, width in code.static_blocks(self.value_size, lanes):
                place = self.sums.at(row * self.sum_pitch + at)
                place.store(place.load(width) * rescale)

    def _exponentiate(self, row: Value, seen: Value) -> None:
        """Turn a query's scores into weights."""
        code, lanes = self.code, self.code.lanes
        scores, top = self.scores.at(row * self.score_pitch), self.maxima.at(row).load()
        shift = (top > -math.inf).select(top, 0)
        total = Variable(code.zeros())
        for key in code.loop(0, seen, lanes):
            weights = functions.exp(scores.at(key).load(lanes) - shift)
            scores.at(key).store(weights)
            total.value += weights
        self.totals.at(row).store(self.totals.at(row).load() + shuffles.reduced(total.value))

    def _mask(self, row: Value, key: Value) -> Pointer:
        return self._operand("mask", self.sequence, *self._query(row), key)

    def _mask_vector(self, masks: Pointer, key: Value, seen: Value) -> Value:
        code, stride = self.code, self.code.field("mask_stride3")
        found, is_contiguous = Variable(code.zeros()), stride.equals(1) & (key + code.lanes <= seen)
        with code.when(is_contiguous):
            found.value = masks.at(key).load(code.lanes)
        with code.when(~is_contiguous):
            keys = ((key + lane).at_most(seen - 1) for lane in range(code.lanes))
            found.value = masks.gather([x * stride for x in keys])
        return found.value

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
        weights, sums = self.scores.at(row * self.score_pitch), self.sums.at(row * self.sum_pitch)
        for first, count in code.static_blocks(self.value_size, 8 * code.lanes):
            parts = [(first + x, min(count - x, code.lanes)) for x in range(0, count, code.lanes)]
            # From zero, as rounding errors pile up where single keys join a long cache's sums.
            totals = [Variable(code.zeros(lanes)) for _, lanes in parts]
            for key in self._unmasked(row, first_key, start, stop):
                value, weight = self.values.at(key), weights.at(key).load()
                for total, (at, lanes) in zip(totals, parts):
                    total.value = value.at(at).load(lanes).fma(weight, total.value)
            for total, (at, lanes) in zip(totals, parts):
                sums.at(at).store(sums.at(at).load(lanes) + total.value)

    def finish(self) -> None:
        code = self.code
        heads = code.field("kv_heads") * code.field("group")
        for row in code.loop(0, self.rows):
            head, token = self._query(row)
            if "offsets" not in self.dtypes:
                token += self.sequence * code.field("tokens")
            place = token * heads + head
            out, total = code.buffer("out", "f32").at(place * self.value_size), self.totals.at(row)
            factor = 1.0 / total.load().equals(0).select(1, total.load())
            for at, lanes in code.static_blocks(self.value_size, code.lanes):
                out.at(at).store(self.sums.at(row * self.sum_pitch + at).load(lanes) * factor)
