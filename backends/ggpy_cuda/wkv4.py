"""The launch of RWKV_WKV4."""

from ggpy import Span
from ggpy.codegen.gpu.arguments import wkv4_arguments
from ggpy.graph.ops.recurrence import EMPTY_MAXIMUM
from ggpy.rounding import ceil_div
from ggpy_cuda.launch import Launches
from ggpy_cuda.source import filled, named_launch

_THREADS = 64  # a sequence has few channels, and small blocks spread them over more of the card


def wkv4_launches(span: Span) -> Launches:
    operands, (sequences, _, width) = span.node.operands, span.node.shape
    source = filled(
        "wkv4.cu",
        empty=f"{EMPTY_MAXIMUM}f",
        slot="slots[sequence]" if "slots" in operands else "sequence",
        length="lengths[sequence]" if "lengths" in operands else "tokens",
    )
    blocks = ceil_div(sequences * width, _THREADS)
    return named_launch("wkv4", source, wkv4_arguments(span), blocks, threads=_THREADS)
