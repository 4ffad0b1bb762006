"""Launches FLASH_ATTN_EXT, with a work item for each block of queries."""

from ggpy import Span
from ggpy_cpu.kernels import gemm_f32
from ggpy_cpu.kernels.attention import BLOCK_KEYS, BLOCK_QUERIES, Variant, attention
from ggpy_cpu.runtime.compiler import native, routine_address
from ggpy_cpu.runtime.launch import Call, Fields, Launch
from ggpy_cpu.target import Target

_ENOUGH_ITEMS = 16
_LARGE_GROUP = 8
THRESHOLDS = {
    "tokens": [BLOCK_QUERIES // 2, BLOCK_QUERIES],
    "group": [_LARGE_GROUP, BLOCK_QUERIES],
    "keys": [BLOCK_KEYS],
}


def launch(span: Span, target: Target) -> Launch:
    node, operands = span.node, span.node.operands
    sequences, tokens, heads, value_size = node.shape
    pool, kv_heads, keys, size = operands["k"].shape
    group = heads // kv_heads
    block = BLOCK_QUERIES
    if tokens == 1 and sequences * kv_heads < _ENOUGH_ITEMS:
        block = 1 if group < _LARGE_GROUP else 2  # smaller items, for more threads to share
    blocks = -(-tokens * group // block)
    numbers = {"tokens": tokens, "kv_heads": kv_heads, "group": group, "pool": pool, "keys": keys}
    numbers |= {"block": block, "blocks": blocks}
    numbers |= {name: node.params.get(name, 0.0) for name in ("scale", "softcap")}
    numbers["score"] = routine_address(target, gemm_f32.plain_gemm, operands["k"].dtype)
    numbers["weigh"] = routine_address(target, gemm_f32.transposed_gemm, operands["v"].dtype)
    for name, x in operands.items():
        numbers[f"{name}_offset"] = x.layout.offset
        numbers |= {f"{name}_stride{axis}": stride for axis, stride in enumerate(x.layout.strides)}
    fields: Fields = {**numbers, **{name: x.base for name, x in operands.items()}, "out": node}
    dtypes = {name: x.dtype for name, x in operands.items()}
    variant = Variant(dtypes, size, value_size, bool(node.params.get("softcap")))
    kernel = native(target, attention, variant)
    work = sequences * tokens * heads * keys * (size + value_size)
    return Launch([[Call(kernel, fields, sequences * kv_heads * blocks, work)]])
