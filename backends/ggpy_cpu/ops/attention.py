"""Launches attention, paged or not, with a work item for each block of queries."""

from ggpy import Span
from ggpy.codegen.ir.attention import Attention
from ggpy.graph.dims import computed
from ggpy.rounding import ceil_div
from ggpy_cpu.kernels import gemm_f32
from ggpy_cpu.kernels.attention import DECODED_KEYS, MOST_QUERIES, Variant, attention
from ggpy_cpu.kernels.kv_cache import BLOCK_KEYS
from ggpy_cpu.runtime.compiler import native, routine_address
from ggpy_cpu.runtime.launch import Call, Fields, Launch
from ggpy_cpu.target import Target

BLOCK_QUERIES = 48
"""A causal block weighs the keys on its diagonal query by query, so it is smaller than others."""
_ENOUGH_ITEMS = 16
_LARGE_GROUP = 8
THRESHOLDS = {
    "tokens": [BLOCK_QUERIES // 2, BLOCK_QUERIES, MOST_QUERIES],
    "group": [_LARGE_GROUP, BLOCK_QUERIES],
    "keys": [DECODED_KEYS, BLOCK_KEYS],
}


def launch(span: Span, target: Target) -> Launch:
    node, operands, sizes = span.node, span.node.operands, Attention.of(span.node)
    all_tokens, q8_blocks = node.shape[0] * sizes.tokens, (sizes.block("k"), sizes.block("v"))
    counts = (all_tokens, sizes.sequences, sizes.kv_heads, sizes.group, any(q8_blocks))
    is_causal = "positions" in operands
    block = computed(_block_queries, *counts, is_causal, low=1, high=MOST_QUERIES)
    blocks = (
        sizes.ragged_tiles(block) if sizes.ragged else ceil_div(sizes.tokens * sizes.group, block)
    )
    names = ("sequences", "tokens", "kv_heads", "group", "pool", "keys", "window", "softcap")
    numbers = {name: getattr(sizes, name) for name in names} | sizes.strides()
    numbers |= {"block": block, "blocks": blocks, "scale": node.params["scale"]}
    k_type, v_type = ("f32" if sizes.block(name) else operands[name].dtype for name in "kv")
    numbers["score"] = routine_address(target, gemm_f32.plain_gemm, k_type)
    numbers["weigh"] = routine_address(target, gemm_f32.transposed_gemm, v_type)
    numbers |= {f"{name}_offset": x.layout.offset for name, x in operands.items()}
    fields: Fields = {**numbers, **{name: x.base for name, x in operands.items()}, "out": node}
    dtypes = {name: x.dtype for name, x in operands.items()}
    options = (bool(sizes.softcap), bool(sizes.window), sizes.page_size, q8_blocks)
    kernel = native(target, attention, Variant(dtypes, sizes.size, sizes.value_size, *options))
    work = all_tokens * sizes.heads * sizes.reach * (sizes.size + sizes.value_size)
    return Launch([[Call(kernel, fields, node.shape[0] * sizes.kv_heads * blocks, work)]])


def _block_queries(
    tokens: int, sequences: int, kv_heads: int, group: int, q8: bool, is_causal: bool
) -> int:
    queries = tokens // max(sequences, 1) * group
    blocks = ceil_div(queries, MOST_QUERIES)
    if not is_causal and queries > BLOCK_QUERIES and sequences * kv_heads * blocks >= _ENOUGH_ITEMS:
        return ceil_div(queries, blocks)  # each block packs the keys again
    if tokens > sequences or sequences * kv_heads >= _ENOUGH_ITEMS:
        return BLOCK_QUERIES
    if q8:  # each item decodes its keys and values again, which costs more than a query does
        return min(group, gemm_f32.FEW_ROWS)
    return 1 if group < _LARGE_GROUP else 2  # smaller items, for more threads to share
