"""The kernels of FLASH_ATTN_EXT."""

from collections.abc import Sequence
from typing import NamedTuple

from ggpy import Span, Tensor
from ggpy.codegen.gpu.arguments import attention_arguments, attention_options, vectorised
from ggpy.codegen.gpu.conditions import MAX_ATTENTION_HEAD
from ggpy.codegen.gpu.launch import per_gpu
from ggpy.codegen.gpu.templates import float_literal
from ggpy.graph.op import Kind
from ggpy.rounding import ceil_div, round_up
from ggpy_cuda.kernels.source import header, named_launch, render
from ggpy_cuda.runtime.launch import THREADS, Gpu, Launch, Scratch

VEC = 8
FLASH_ROWS, FLASH_THREADS = 64, 128
MAX_VALUES = 256
"""The most columns of V whose accumulators a warp can hold."""
MAX_SPLITS = 64
KEYS_PER_QUERY = 8
"""With fewer keys than this for each query of a block, a split costs more than it gains."""
THRESHOLDS = {
    "tokens": [FLASH_ROWS // 2],  # with two heads to a key head
    "group": [FLASH_ROWS],
    "keys": [32, 64, THREADS, 64 * MAX_SPLITS, THREADS * MAX_SPLITS],
    "size": [MAX_ATTENTION_HEAD],
    "value_size": [MAX_VALUES],
}


class _Form(NamedTuple):
    name: str
    slots: dict[str, object]
    blocks: int
    value_tiles: int  # blocks that take different columns of V
    keys: int  # the fewest keys in a split
    threads: int
    shared_bytes: int
    headers: Sequence[str] = ()


@per_gpu
def attention_launches(span: Span, gpu: Gpu) -> list[Launch]:
    node = span.node
    capacity, value_size = node.operands["k"].shape[2], node.shape[-1]
    rows, common = node.size // value_size, header("attention.cuh")
    may_round = span.options.precision == "fast" and gpu.architecture >= 80
    form = _on_tensor_cores(node) if may_round else None
    if form is None or form.shared_bytes > gpu.shared_bytes:
        form = _in_f32(node)
    idle = 2 * gpu.sm_count // (form.blocks * form.value_tiles)
    splits = max(min(idle, ceil_div(capacity, form.keys), MAX_SPLITS), 1)
    scratch = Scratch(4 * rows * splits * (2 + value_size) if splits > 1 else 0)
    joined = {"out": node, "scratch": scratch, "splits": splits}
    source = render(
        f"{form.name}.cu",
        size=node.operands["k"].shape[-1],
        value_size=value_size,
        scale=float_literal(node.params["scale"]),
        **form.slots,
        **attention_options(node, "widen({buffer}[{at}])"),
    )
    first = named_launch(
        form.name,
        source,
        attention_arguments(node) | joined,
        form.blocks,
        form.value_tiles * splits,
        headers=[common, *form.headers],
        threads=form.threads,
        shared_bytes=form.shared_bytes,
    )
    source = render("attention_join.cu", value_size=value_size)
    join = named_launch("attention_join", source, joined, rows, headers=[common])
    return [first, join] if splits > 1 else [first]


def _in_f32(node: Tensor) -> _Form:
    k, value_size = node.operands["k"], node.shape[-1]
    shared = 4 * (k.shape[-1] + THREADS // 32 * (2 + round_up(value_size, 32)))
    slots: dict[str, object] = {"vec": VEC if vectorised(k, VEC) else 1}
    slots["has_mask"] = "mask" in node.operands
    return _Form("attention", slots, node.size // value_size, 1, THREADS, THREADS, shared)


def _on_tensor_cores(node: Tensor) -> _Form | None:
    operands, (sequences, tokens, heads, value_size) = node.operands, node.shape
    k, v, value_tiles = operands["k"], operands["v"], ceil_div(value_size, MAX_VALUES)
    _, kv_heads, capacity, size = k.shape
    if any(x.dtype != "f16" or not vectorised(x, VEC) for x in (k, v)):
        return None
    if size % 16 or value_size % (16 * value_tiles) or max(capacity, tokens * heads) >= 2**30:
        return None
    values = value_size // value_tiles
    keys = 64 if size + values <= 256 else 32
    shared = 2 * (FLASH_ROWS * (size + 8) + 2 * keys * (size + values + 16))
    indices = [operands[name] for name in ("slots", "lengths", "positions") if name in operands]
    settled = all(x.base.kind is Kind.LEAF for x in indices)
    slots = {"values": values, "keys": keys, "settled": settled}
    blocks = sequences * kv_heads * ceil_div(tokens * heads // kv_heads, FLASH_ROWS)
    headers = [header("encodings.cuh")]
    least = max(keys, KEYS_PER_QUERY * min(tokens * heads // kv_heads, FLASH_ROWS))
    return _Form("flash", dict(slots), blocks, value_tiles, least, FLASH_THREADS, shared, headers)
