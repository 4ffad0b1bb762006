"""The kernels of FLASH_ATTN_EXT."""

from collections.abc import Sequence
from typing import NamedTuple

from ggpy import Span, Tensor
from ggpy.codegen.gpu.arguments import attention_arguments, attention_options, in_runs
from ggpy.codegen.gpu.templates import float_literal
from ggpy.graph.op import Kind
from ggpy.rounding import ceil_div, round_up
from ggpy_cuda.launch import THREADS, Card, Launch, Launches, Scratch
from ggpy_cuda.source import filled, header, kernel, named_launch, named_parameters

RUN = 8
FLASH_ROWS, FLASH_THREADS = 64, 128
MOST_VALUES = 256
"""The columns of the values whose sums a warp can hold."""
MOST_SPLITS = 64
KEYS_A_QUERY = 8
"""With fewer keys than this for each query of a block, a split costs more than it gains."""


class _Form(NamedTuple):
    name: str
    slots: dict[str, object]
    blocks: int
    shares: int  # blocks that take different columns of the same values
    keys: int  # the least that a split takes
    threads: int
    shared_bytes: int
    headers: Sequence[str] = ()


def attention_launches(span: Span) -> Launches:
    node = span.node
    capacity, value_size = node.operands["k"].shape[2], node.shape[-1]
    rows, common = node.size // value_size, header("attention.cuh")

    def launches(card: Card) -> list[Launch]:
        may_round = span.options.precision == "fast" and card.architecture >= 80
        form = _on_tensor_cores(node) if may_round else None
        if form is None or form.shared_bytes > card.shared_bytes:
            form = _in_f32(node)
        idle = 2 * card.processors // (form.blocks * form.shares)
        splits = max(min(idle, ceil_div(capacity, form.keys), MOST_SPLITS), 1)
        scratch = Scratch(4 * rows * splits * (2 + value_size) if splits > 1 else 0)
        joined: dict[str, Tensor | Scratch | int] = {
            "out": node,
            "scratch": scratch,
            "splits": splits,
        }
        arguments = {**attention_arguments(node), **joined}
        source = filled(
            f"{form.name}.cu",
            size=node.operands["k"].shape[-1],
            value_size=value_size,
            scale=float_literal(node.params["scale"]),
            **form.slots,
            **attention_options(node, "widen({buffer}[{at}])"),
        )
        code = kernel(
            form.name,
            named_parameters(arguments),
            source,
            headers=[common, *form.headers],
            threads=form.threads,
            shared_bytes=form.shared_bytes,
        )
        first = Launch(code, (form.blocks, form.shares * splits), tuple(arguments.values()))
        source = filled("attention_join.cu", value_size=value_size)
        join = named_launch("attention_join", source, joined, rows, headers=[common])
        return [first, *join(card)] if splits > 1 else [first]

    return launches


def _in_f32(node: Tensor) -> _Form:
    k, value_size = node.operands["k"], node.shape[-1]
    shared = 4 * (k.shape[-1] + THREADS // 32 * (2 + round_up(value_size, 32)))
    slots: dict[str, object] = {"run": RUN if in_runs(k, RUN) else 1}
    slots["has_mask"] = "mask" in node.operands
    return _Form("attention", slots, node.size // value_size, 1, THREADS, THREADS, shared)


def _on_tensor_cores(node: Tensor) -> _Form | None:
    operands, (sequences, tokens, heads, value_size) = node.operands, node.shape
    k, v, shares = operands["k"], operands["v"], ceil_div(value_size, MOST_VALUES)
    _, kv_heads, capacity, size = k.shape
    if any(x.dtype != "f16" or not in_runs(x, RUN) for x in (k, v)):
        return None
    if size % 16 or value_size % (16 * shares) or max(capacity, tokens * heads) >= 2**30:
        return None
    values = value_size // shares
    keys = 64 if size + values <= 256 else 32
    shared = 2 * (FLASH_ROWS * (size + 8) + 2 * keys * (size + values + 16))
    indices = [operands[name] for name in ("slots", "lengths", "positions") if name in operands]
    settled = all(x.base.kind is Kind.LEAF for x in indices)
    slots = {"values": values, "keys": keys, "settled": settled}
    blocks = sequences * kv_heads * ceil_div(tokens * heads // kv_heads, FLASH_ROWS)
    headers = [header("encodings.cuh")]
    least = max(keys, KEYS_A_QUERY * min(tokens * heads // kv_heads, FLASH_ROWS))
    return _Form("flash", dict(slots), blocks, shares, least, FLASH_THREADS, shared, headers)
