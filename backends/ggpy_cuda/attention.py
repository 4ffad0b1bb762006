"""The kernel of FLASH_ATTN_EXT."""

from ggpy import Span, Tensor
from ggpy.codegen.writer import round_up
from ggpy_cuda.launch import THREADS, Launches
from ggpy_cuda.source import filled, float_literal, named_launch

LARGEST_HEAD = 1024
RUN = 8


def heads_fit(span: Span) -> str | None:
    largest = max(x.shape[-1] for x in span.node.inputs[:3])
    return f"heads larger than {LARGEST_HEAD}" if largest > LARGEST_HEAD else None


def attention_launches(span: Span) -> Launches:
    node, operands = span.node, span.node.operands
    sequences, tokens, heads, value_size = node.shape
    k = operands["k"]
    slots, kv_heads, keys, size = k.shape
    numbers = {"tokens": tokens, "heads": heads, "group": heads // kv_heads}
    numbers |= {"slots": slots, "keys": keys}
    tensors = {"out": node}
    for name, tensor in operands.items():
        tensors[name if len(name) == 1 else f"{name}_at"] = tensor
        numbers |= {f"{name}_stride{axis}": x for axis, x in enumerate(tensor.layout.strides)}

    def given(name: str, default: str, *places: str) -> str:
        at = " + ".join(f"{place} * {name}_stride{axis}" for axis, place in enumerate(places))
        return f"widen({name}_at[{at}])" if name in operands else default

    source = filled(
        "attention.cu",
        size=size,
        value_size=value_size,
        run=RUN if _in_runs(k) else 1,
        scale=float_literal(node.params["scale"]),
        slot=given("slots", "sequence", "sequence"),
        length=given("lengths", "keys", "sequence"),
        position=given("positions", "keys", "sequence", "token"),
        mask=given("mask", "0", "sequence", "head", "token", "key"),
    )
    shared = 4 * (size + THREADS // 32 * (2 + round_up(value_size, 32)))
    blocks = sequences * tokens * heads
    return named_launch("attention", source, {**tensors, **numbers}, blocks, shared_bytes=shared)


def _in_runs(k: Tensor) -> bool:
    steps = [stride for size, stride in zip(k.shape[:-1], k.layout.strides) if size > 1]
    return not any(number % RUN for number in (k.layout.offset, k.shape[-1], *steps))
