"""The named arguments of the GPU kernels that are not generated from a span program."""

import math

from ggpy.fusion.span import Span
from ggpy.graph.dims import computed
from ggpy.graph.ops.ragged import sequences_of
from ggpy.graph.tensor import Tensor
from ggpy.rounding import ceil_div, power_above, round_up

Arguments = dict[str, Tensor | int]


def vectorised(x: Tensor, vec: int) -> bool:
    """Whether every row starts and ends at a multiple of `vec`, as vector loads need."""
    strides = [stride for size, stride in zip(x.shape[:-1], x.layout.strides) if size != 1]
    return not any(number % vec for number in (x.layout.offset, x.shape[-1], *strides))


def sequence_slots(span: Span, read: str) -> dict[str, str]:
    """The expressions of a sequence's slot, first token, `count` of tokens and real length, in a
    scan. `read` formats the load of an i32."""
    operands = span.node.operands
    ragged = "offsets" in operands
    return {
        "slot": read.format("slots") if "slots" in operands else "sequence",
        "start": "first_token(offsets, sequence, tokens)" if ragged else "sequence * tokens",
        "count": "token_count(offsets, sequence, tokens)" if ragged else "tokens",
        "length": read.format("lengths") if "lengths" in operands else "count",
    }


def padded_to_a_power(width: int, most: int) -> int:
    """The keys that a bitonic sort takes, for a width of up to `most`."""
    return computed(power_above, width, low=1, high=power_above(most))


def sort(node: Tensor) -> Arguments:
    """For ARGSORT, or for TOP_K as the start of a descending order."""
    (x,) = node.inputs
    numbers = {"width": x.shape[-1], "kept": node.shape[-1]}
    return {"out": node, "x": x, **numbers, "descending": int(node.params.get("descending", True))}


def solve_tri(node: Tensor) -> Arguments:
    a, b = node.inputs
    size, columns = b.shape[-2:]
    matrices = math.prod(b.shape[:-2])
    return {"out": node, "a": a, "b": b, "size": size, "columns": columns, "matrices": matrices}


def _with_a_state(span: Span, *axes: str) -> Arguments:
    out, state = span.outputs
    numbers = {"sequences": sequences_of(out), "pool": state.shape[0]}
    numbers |= zip(("tokens", *axes), out.shape[1:])
    return {**span.node.operands, "state": state, "out": out, **numbers}


def ssm_scan(span: Span, rows_per_block: int) -> tuple[Arguments, int]:
    """The arguments and the number of blocks. A sequence has `pitch` thread groups, one for each
    row of its state. In a ragged batch, a block takes only one sequence, so its loops agree."""
    node, operands = span.node, span.node.operands
    pitch = round_up(node.shape[2] * node.shape[3], rows_per_block if "offsets" in operands else 1)
    numbers = {"groups": operands["B"].shape[2], "decays": operands["A"].shape[1], "pitch": pitch}
    blocks = ceil_div(sequences_of(node) * pitch, rows_per_block)
    return {**_with_a_state(span, "heads", "size"), **numbers}, blocks


def wkv4(span: Span, threads: int) -> tuple[Arguments, int]:
    """The arguments and the number of blocks."""
    blocks = ceil_div(sequences_of(span.node) * span.node.shape[2], threads)
    return _with_a_state(span, "width"), blocks
