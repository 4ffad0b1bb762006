"""The kernel of FLASH_ATTN_EXT."""

from ggpy import Span
from ggpy.codegen.arguments import attention_arguments, attention_options, in_runs
from ggpy.codegen.skeletons import float_literal
from ggpy.rounding import ceil_div, power_above, round_up
from ggpy_vulkan.launch import Card, Launch, Launches
from ggpy_vulkan.source import RUN, Shader, filled


def attention_launches(span: Span) -> Launches:
    node = span.node
    q, k, v = node.inputs[:3]
    size, value_size = k.shape[-1], v.shape[-1]

    def launches(card: Card) -> list[Launch]:
        shader, quads = Shader(card), ceil_div(value_size, RUN)
        lanes = min(power_above(quads), shader.threads)
        own = ceil_div(quads, lanes)
        source = filled(
            "attention.comp",
            size=size,
            value_size=value_size,
            lanes=lanes,
            own=own,
            q_type=q.dtype,
            k_type=k.dtype,
            v_type=v.dtype,
            keys_in_runs=in_runs(k, RUN),
            values_in_runs=in_runs(v, RUN),
            together=1 if card.software else 4,
            scale=float_literal(node.params["scale"]),
            query=shader.take(round_up(size, RUN)),
            weights=shader.take(shader.threads),
            sums=shader.take(shader.threads * own * RUN),
            largest=shader.fold("largest", "score", shader.threads),
            total=shader.fold("sum", "total", shader.threads),
            **attention_options(node, "read_{dtype}({buffer}, {at})"),
        )
        blocks = node.size // value_size
        return [shader.launch("attention", source, attention_arguments(node), blocks)]

    return launches
