"""The launch of RWKV_WKV4."""

from ggpy import Span
from ggpy.codegen.writer import ceil_div
from ggpy.graph.ops.recurrence import EMPTY_MAXIMUM
from ggpy_cuda.launch import Launches
from ggpy_cuda.source import filled, named_launch

_THREADS = 64  # a sequence has few channels, and small blocks spread them over more of the card


def wkv4_launches(span: Span) -> Launches:
    (out, state), operands = span.outputs, span.node.operands
    sequences, tokens, width = out.shape
    source = filled(
        "wkv4.cu",
        empty=f"{EMPTY_MAXIMUM}f",
        slot="slots[sequence]" if "slots" in operands else "sequence",
        length="lengths[sequence]" if "lengths" in operands else "tokens",
    )
    numbers = {"sequences": sequences, "tokens": tokens, "width": width, "pool": state.shape[0]}
    arguments = {**operands, "state": state, "out": out, **numbers}
    blocks = ceil_div(sequences * width, _THREADS)
    return named_launch("wkv4", source, arguments, blocks, threads=_THREADS)
