"""The kernel of FLASH_ATTN_EXT."""

from ggpy import Span
from ggpy.codegen.arguments import attention_arguments, attention_options, in_runs
from ggpy.codegen.skeletons import float_literal
from ggpy.rounding import round_up
from ggpy_cuda.launch import THREADS, Launches
from ggpy_cuda.source import filled, named_launch

RUN = 8


def attention_launches(span: Span) -> Launches:
    node = span.node
    k, value_size = node.operands["k"], node.shape[-1]
    size = k.shape[-1]
    source = filled(
        "attention.cu",
        size=size,
        value_size=value_size,
        run=RUN if in_runs(k, RUN) else 1,
        scale=float_literal(node.params["scale"]),
        **attention_options(node, "widen({buffer}[{at}])"),
    )
    shared = 4 * (size + THREADS // 32 * (2 + round_up(value_size, 32)))
    blocks = node.size // value_size
    return named_launch("attention", source, attention_arguments(node), blocks, shared_bytes=shared)
