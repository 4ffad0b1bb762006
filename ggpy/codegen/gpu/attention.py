"""What the GPU backends' attention shares: arguments, the parts of a batch, and split-KV."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ggpy.codegen.gpu.arguments import Arguments
from ggpy.codegen.gpu.ranges import by_range
from ggpy.codegen.gpu.templates import float_literal
from ggpy.codegen.ir.attention import Attention
from ggpy.graph.dims import computed, upper
from ggpy.rounding import ceil_div

FEW_QUERIES = 16
"""A sequence with up to this many queries for each key head, or with one token, is short."""
UNEVEN_KEYS = 2048
"""However many sequences fill the GPU, one that is longer than this is split, or all would wait."""
UNEVEN_FEWEST_KEYS = 512
UNEVEN_BLOCKS_PER_SM = 16
UNEVEN_BYTES = 32 << 20


class Part(NamedTuple):
    """The sequences that one kernel takes.

    A ragged batch has two parts, so that a prompt gets large tiles, and the short sequences beside
    it get small tiles and split-KV. Any other batch is one part.
    """

    attention: Attention
    takes: str  # "ALL", "SHORT" or "LONG"
    most_tokens: int  # in a sequence, in any call
    short_tokens: int

    @property
    def decodes(self) -> bool:
        return self.most_tokens <= self.short_tokens

    @property
    def tokens(self) -> int:
        """The most that a sequence has in this call."""
        return self.short_tokens if self.takes == "SHORT" else self.attention.tokens

    def row_tiles(self, rows: int) -> int:
        """The tiles of so many queries: those of each sequence, or of all long ones together."""
        if self.takes == "LONG":
            return self.attention.ragged_tiles(rows)
        return ceil_div(self.tokens * self.attention.group, rows)

    def tiles(self, rows: int) -> int:
        """Those of all sequences and key heads."""
        sequences = 1 if self.takes == "LONG" else self.attention.sequences
        return sequences * self.row_tiles(rows) * self.attention.kv_heads

    def if_present(self, blocks: int) -> int:
        """So many blocks, or none where the sizes show that the part has no sequence."""
        if self.takes == "ALL":
            return blocks
        sizes = (self.attention.sequences, self.attention.tokens, self.short_tokens)
        return computed(_if_present, blocks, self.takes, *sizes, high=upper(blocks))

    def arguments(self, rows: int) -> Arguments:
        return attention_arguments(self.attention) | {"row_tiles": self.row_tiles(rows)}

    def slots(self) -> dict[str, object]:
        return {"takes": self.takes, "short_tokens": self.short_tokens}


def by_part(attention: Attention, build: Callable[[Part], list[Any]]) -> list[Any]:
    """The launches of all parts. The short sequences come last."""
    short, most = max(FEW_QUERIES // attention.group, 1), upper(attention.tokens)
    if not attention.ragged:
        return by_range(
            attention.tokens, [short], lambda x: build(Part(attention, "ALL", x, short))
        )
    short = min(short, most)
    parts = Part(attention, "LONG", most, short), Part(attention, "SHORT", short, short)
    return [launch for part in parts if upper(part.if_present(1)) for launch in build(part)]


def _if_present(blocks: int, takes: str, sequences: int, tokens: int, short_tokens: int) -> int:
    has_long, has_short = tokens > short_tokens, sequences > 1 or tokens <= short_tokens
    return blocks * (has_long if takes == "LONG" else has_short)


class Splits(NamedTuple):
    """How a part's keys are split among blocks. The first two may depend on a call's sizes."""

    each: int  # for each tile
    fewest_keys: int  # in a split; a short sequence leaves the others empty
    most_blocks: int  # in any call that splits

    def if_split(self, count: int, high: int) -> int:
        """The count, which is never above `high` in a call that splits; or 0 in any other."""
        return computed(_if_above, self.each, 1, count, high=min(upper(count), high))


def even_splits(blocks: int, tiles: int, keys: int, fewest_keys: int, most: int) -> Splits:
    """As many as give about so many `blocks`."""
    high = min(max(upper(ceil_div(keys, 16)), 1), most)
    each = computed(_even_splits, blocks, tiles, keys, fewest_keys, most, low=1, high=high)
    return Splits(each, 0, upper(blocks))


def for_uneven_lengths(
    even: Splits, part: Part, tiles: int, sm_count: int, block_bytes: int, most: int
) -> Splits:
    """More splits where paged sequences decode, as one may be far longer than the rest."""
    sequences, keys = part.attention.sequences, part.attention.reach
    may_differ = part.attention.page_size and upper(sequences) > 1 and upper(keys) > UNEVEN_KEYS
    if not may_differ or not part.decodes:
        return even
    blocks = min(UNEVEN_BLOCKS_PER_SM * sm_count, UNEVEN_BYTES // block_bytes)
    sizes = (even.each, sequences, blocks, tiles, keys, most)
    each = computed(_uneven_splits, *sizes, low=1, high=most)
    fewest = computed(_if_above, each, even.each, UNEVEN_FEWEST_KEYS, high=UNEVEN_FEWEST_KEYS)
    return Splits(each, fewest, max(blocks, even.most_blocks))


def _even_splits(blocks: int, tiles: int, keys: int, fewest_keys: int, most: int) -> int:
    return max(min(blocks // max(tiles, 1), ceil_div(keys, fewest_keys), most), 1)


def _uneven_splits(even: int, sequences: int, blocks: int, tiles: int, keys: int, most: int) -> int:
    return max(even, _even_splits(blocks, tiles, keys, UNEVEN_KEYS, most) * (sequences > 1))


def _if_above(size: int, limit: int, count: int) -> int:
    return count * (size > limit)


def attention_arguments(attention: Attention) -> Arguments:
    """Operands other than q, k and v end in `_at`; each has a `_stride0` and so on."""
    operands = attention.node.operands
    tensors = {name if len(name) == 1 else f"{name}_at": x for name, x in operands.items()}
    names = ("sequences", "tokens", "heads", "group", "pool", "keys")
    numbers = {name: getattr(attention, name) for name in names}
    return {"out": attention.node, **tensors, **numbers, **attention.strides()}


def attention_slots(attention: Attention, read: str) -> dict[str, object]:
    """The options of a template, and the expression of each optional operand.

    `read` has the fields dtype, buffer and at.
    """
    operands = attention.node.operands

    def given(name: str, default: str, *places: str) -> str:
        if name not in operands:
            return default
        at = " + ".join(f"{place} * {name}_stride{axis}" for axis, place in enumerate(places))
        return read.format(dtype=operands[name].dtype, buffer=f"{name}_at", at=at)

    return {
        "slot": given("slots", "sequence", "sequence"),
        "page": given("pages", "0", "sequence", "column"),
        "offset": given("offsets", "0", "sequence"),
        "length": given("lengths", "keys", "sequence"),
        "position": given("positions", "keys", "sequence", "token"),
        "mask": given("mask", "0", "sequence", "head", "token", "key"),
        "sink": given("sinks", "0", "head"),
        "scale": float_literal(attention.node.params["scale"]),
        "cap": float_literal(attention.softcap or 1),
        "has_cap": bool(attention.softcap),
        "has_mask": "mask" in operands,
        "has_sinks": "sinks" in operands,
        "size": attention.size,
        "value_size": attention.value_size,
        "page_size": attention.page_size,
        "window": attention.window,
        "key_block": attention.block("k"),
        "value_block": attention.block("v"),
    }
