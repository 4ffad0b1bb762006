"""The launches of attention, paged or not: on tensor cores or in f32, and the join of split-KV."""

from typing import Any

from ggpy import Span
from ggpy.codegen.gpu.arguments import vectorised
from ggpy.codegen.gpu.attention import (
    FEW_QUERIES,
    UNEVEN_KEYS,
    Part,
    Splits,
    attention_arguments,
    attention_slots,
    by_part,
    even_splits,
    for_uneven_lengths,
)
from ggpy.codegen.gpu.conditions import MAX_ATTENTION_HEAD
from ggpy.codegen.ir.attention import Attention
from ggpy.graph.dims import computed, larger, smaller, upper
from ggpy.graph.op import Kind
from ggpy.rounding import ceil_div, round_up
from ggpy_cuda.kernels.source import header, named_launch, render
from ggpy_cuda.ops.flash import KEY_TILES, MAX_VALUES, WARPGROUP_QUERIES, flash_shape
from ggpy_cuda.runtime.launch import THREADS, Gpu, Launch, Scratch

MAX_SPLITS = 64
KEYS_PER_QUERY = 8
"""With fewer keys than this for each query of a block, a split costs more than it gains."""
LONG_SPLIT = 1024
"""With this many keys for each, two blocks on an SM read the cache faster than one."""
THRESHOLDS = {
    "tokens": [FEW_QUERIES // 2, 16, 32, 64, 96],  # with two heads to a key head, these fill tiles
    "group": [WARPGROUP_QUERIES],
    "keys": [*KEY_TILES, THREADS, UNEVEN_KEYS, 64 * MAX_SPLITS, THREADS * MAX_SPLITS],
    "size": [MAX_ATTENTION_HEAD],
    "value_size": [64, MAX_VALUES],
}
_INDICES = ("slots", "lengths", "positions", "pages", "offsets")


def attention_launches(span: Span, gpu: Gpu) -> list[Launch]:
    attention = Attention.of(span.node)
    may_round = span.options.precision == "fast" and gpu.architecture >= 80
    if may_round and flash_shape(attention, upper(attention.tokens), gpu):
        return by_part(attention, lambda part: _on_tensor_cores(part, gpu))
    return _in_f32(attention, gpu)


def _slots(attention: Attention) -> dict[str, object]:
    indices = (x for name, x in attention.node.operands.items() if name in _INDICES)
    slots = attention_slots(attention, "widen({buffer}[{at}])")
    for name in "kv":
        slots[f"{name}_type"] = attention.node.operands[name].dtype
        strides = ", ".join(f"{name}_scales_stride{axis}" for axis in range(3))
        slots[f"{name}_scales"] = f"{name}_scales_at, {strides}" if attention.block(name) else ""
    return slots | {"settled": all(x.base.kind is Kind.LEAF for x in indices)}


def _partial_bytes(attention: Attention) -> int:
    return 32 + round_up(4 * attention.value_size, 32)


def _partials(attention: Attention, splits: Splits, rows: int, block_rows: int) -> dict[str, Any]:
    """The arguments through which splits hand on the partial softmax of so many rows."""
    count = splits.if_split(rows * splits.each, splits.most_blocks * block_rows)
    return {"scratch": Scratch(count * _partial_bytes(attention)), "splits": splits.each}


def _join(
    attention: Attention, splits: Splits, partials: dict[str, Any], rows: int, short_tokens: int = 0
) -> list[Launch]:
    """With `short_tokens`, a block takes one head of all the tokens of a short sequence."""
    if not upper(blocks := splits.if_split(rows, upper(rows))):
        return []
    given = attention_arguments(attention)
    names = ["out", *["offsets_at", "offsets_stride0", "tokens", "heads"] * bool(short_tokens)]
    slots = _slots(attention) | {"short_tokens": short_tokens}
    source = render("attention_join.cu", is_short=int(short_tokens > 0), **slots)
    arguments = {name: given[name] for name in names} | partials
    return [named_launch("attention_join", source, arguments, blocks, headers=_headers())]


def _headers() -> list[str]:
    return [header("attention.cuh")]


def _in_f32(attention: Attention, gpu: Gpu) -> list[Launch]:
    node, k = attention.node, attention.node.operands["k"]
    rows = node.shape[0] * attention.tokens * attention.heads
    splits = even_splits(2 * gpu.sm_count, rows, attention.reach, THREADS, MAX_SPLITS)
    partials = _partials(attention, splits, rows, 1)
    if attention.block("k"):
        vec = 16 if attention.block("k") >= 16 and vectorised(k, 4) else 4
    else:
        vec = 8 if vectorised(k, 8) else 1
    launch = named_launch(
        "attention",
        render("attention.cu", vec=vec, ragged=attention.ragged, **_slots(attention)),
        attention_arguments(attention) | partials,
        rows,
        splits.each,
        headers=_headers(),
        shared_bytes=4
        * (attention.size + THREADS // 32 * (2 + round_up(attention.value_size, 32))),
    )
    return [launch, *_join(attention, splits, partials, rows)]


def _on_tensor_cores(part: Part, gpu: Gpu) -> list[Launch]:
    attention, shape = part.attention, flash_shape(part.attention, part.most_tokens, gpu)
    assert shape  # there was one for the most tokens
    sequences = 1 if part.takes == "LONG" else attention.sequences
    queries = part.tokens * attention.group
    value_tiles = attention.value_size // (shape.values * shape.sharers)
    busy = sequences * attention.kv_heads * ceil_div(queries, shape.rows) * value_tiles
    alone = 2 * shape.shared_bytes > gpu.shared_bytes or shape.blocks_per_sm == 1
    blocks = gpu.sm_count
    if not alone:
        blocks = computed(_blocks_to_fill, blocks, attention.reach * busy, high=2 * blocks)
    fewest_keys = larger(shape.keys, KEYS_PER_QUERY * smaller(queries, shape.rows))
    splits = even_splits(blocks, busy, attention.reach, fewest_keys, MAX_SPLITS)
    block_rows = min(part.most_tokens * attention.group, shape.rows)
    block_bytes = block_rows * _partial_bytes(attention)
    splits = for_uneven_lengths(splits, part, busy, gpu.sm_count, block_bytes, MAX_SPLITS)
    rows = sequences * part.tokens * attention.heads
    partials = _partials(attention, splits, rows, block_rows)
    blocks = items = part.tiles(shape.rows) * value_tiles * splits.each
    if alone:
        blocks = computed(_persistent_blocks, items, sequences, gpu.sm_count, high=upper(items))
    query_vec = 4 if vectorised(attention.node.operands["q"], 4) else 1
    mask_step = 1 if attention.strides().get("mask_stride3") == 1 else "mask_stride3"
    slots = part.slots() | _slots(attention)
    launch = named_launch(
        "flash",
        render("flash.cu", query_vec=query_vec, mask_step=mask_step, **slots),
        part.arguments(shape.rows) | partials | {"items": items, "fewest_keys": splits.fewest_keys},
        part.if_present(blocks),
        headers=[*_headers(), *shape.headers()],
        threads=shape.threads,
        shared_bytes=shape.shared_bytes,
        blocks_per_sm=shape.blocks_per_sm,
    )
    if part.takes == "SHORT":
        joined = part.if_present(sequences * attention.heads)
        return [launch, *_join(attention, splits, partials, joined, part.short_tokens)]
    return [launch, *_join(attention, splits, partials, part.if_present(rows))]


def _blocks_to_fill(sm_count: int, keys: int) -> int:
    return sm_count * (1 + (keys >= 2 * sm_count * LONG_SPLIT))


def _persistent_blocks(items: int, sequences: int, sm_count: int) -> int:
    """The work of one sequence is even enough to deal out in advance, to blocks that stay."""
    return min(items, sm_count) if sequences == 1 else items
