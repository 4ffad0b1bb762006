"""The launches of FLASH_ATTN_EXT: on tensor cores or in f32, and the join of a split cache."""

from typing import Any

from ggpy import Span, Tensor
from ggpy.codegen.gpu.arguments import attention_arguments, attention_options, vectorised
from ggpy.codegen.gpu.conditions import MAX_ATTENTION_HEAD
from ggpy.codegen.gpu.templates import float_literal
from ggpy.graph.op import Kind
from ggpy.rounding import ceil_div, round_up
from ggpy_cuda.kernels.source import header, named_launch, render
from ggpy_cuda.ops.flash import KEY_TILES, MAX_VALUES, WARPGROUP_QUERIES, FlashShape, flash_shape
from ggpy_cuda.runtime.launch import THREADS, Gpu, Launch, Scratch

MAX_SPLITS = 64
KEYS_PER_QUERY = 8
"""With fewer keys than this for each query of a block, a split costs more than it gains."""
LONG_SPLIT = 1024
"""With this many keys for each, two blocks on an SM read the cache faster than one."""
THRESHOLDS = {
    "tokens": [8, 16, 32, 64, 96],  # with two heads to a key head, these fill tiles of queries
    "group": [WARPGROUP_QUERIES],
    "keys": [*KEY_TILES, THREADS, 64 * MAX_SPLITS, THREADS * MAX_SPLITS],
    "size": [MAX_ATTENTION_HEAD],
    "value_size": [64, MAX_VALUES],
}


def attention_launches(span: Span, gpu: Gpu) -> list[Launch]:
    node = span.node
    may_round = span.options.precision == "fast" and gpu.architecture >= 80
    shape = flash_shape(node, gpu) if may_round else None
    first, splits = _on_tensor_cores(node, gpu, shape) if shape else _in_f32(node, gpu)
    if splits == 1:
        return [first]
    join = named_launch(
        "attention_join",
        render("attention_join.cu", value_size=node.shape[-1]),
        _results(node, splits),
        node.size // node.shape[-1],
        headers=[header("attention.cuh")],
    )
    return [first, join]


def _results(node: Tensor, splits: int) -> dict[str, Any]:
    value_size = node.shape[-1]
    partial_bytes = 4 * node.size // value_size * splits * (2 + value_size)
    return {"out": node, "scratch": Scratch(partial_bytes if splits > 1 else 0), "splits": splits}


def _splits(node: Tensor, wanted: int, fewest_keys: int) -> int:
    return max(min(wanted, ceil_div(node.operands["k"].shape[2], fewest_keys), MAX_SPLITS), 1)


def _source(template: str, node: Tensor, **slots: object) -> str:
    cap = node.params.get("softcap")
    return render(
        template,
        scale=float_literal(node.params["scale"]),
        cap=float_literal(cap or 1),
        has_cap=bool(cap),
        has_mask="mask" in node.operands,
        has_sinks="sinks" in node.operands,
        **attention_options(node, "widen({buffer}[{at}])"),
        **slots,
    )


def _in_f32(node: Tensor, gpu: Gpu) -> tuple[Launch, int]:
    k, value_size = node.operands["k"], node.shape[-1]
    rows, size = node.size // value_size, k.shape[-1]
    splits = _splits(node, 2 * gpu.sm_count // rows, THREADS)
    vec = 8 if vectorised(k, 8) else 1
    launch = named_launch(
        "attention",
        _source("attention.cu", node, size=size, value_size=value_size, vec=vec),
        attention_arguments(node) | _results(node, splits),
        rows,
        splits,
        headers=[header("attention.cuh")],
        shared_bytes=4 * (size + THREADS // 32 * (2 + round_up(value_size, 32))),
    )
    return launch, splits


def _on_tensor_cores(node: Tensor, gpu: Gpu, shape: FlashShape) -> tuple[Launch, int]:
    operands, (sequences, tokens, heads, value_size) = node.operands, node.shape
    _, kv_heads, capacity, _ = operands["k"].shape
    queries, value_tiles = tokens * heads // kv_heads, value_size // (shape.values * shape.sharers)
    whole = sequences * kv_heads * ceil_div(queries, shape.rows) * value_tiles
    alone = 2 * shape.shared_bytes > gpu.shared_bytes or shape.blocks_per_sm == 1
    doubled = not alone and capacity * whole >= 2 * gpu.sm_count * LONG_SPLIT
    fewest_keys = max(shape.keys, KEYS_PER_QUERY * min(queries, shape.rows))
    splits = _splits(node, gpu.sm_count * (1 + doubled) // whole, fewest_keys)
    items = whole * splits
    # The work of one sequence is even enough to deal out in advance, to blocks that stay.
    persistent = sequences == 1 and alone
    indices = [operands[name] for name in ("slots", "lengths", "positions") if name in operands]
    source = _source(
        "flash.cu",
        node,
        query_vec=4 if vectorised(operands["q"], 4) else 1,
        settled=all(x.base.kind is Kind.LEAF for x in indices),
    )
    launch = named_launch(
        "flash",
        source,
        attention_arguments(node) | _results(node, splits) | {"items": items},
        min(items, gpu.sm_count) if persistent else items,
        headers=[header("attention.cuh"), *shape.headers()],
        threads=shape.threads,
        shared_bytes=shape.shared_bytes,
        blocks_per_sm=shape.blocks_per_sm,
    )
    return launch, splits
