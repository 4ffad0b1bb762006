"""Launches RWKV_WKV4."""

from ggpy import Span
from ggpy_cpu.kernels.wkv4 import CHANNELS, wkv4
from ggpy_cpu.runtime.compiler import native
from ggpy_cpu.runtime.launch import Call, Fields, Launch
from ggpy_cpu.target import Target

THRESHOLDS = {"width": [CHANNELS]}


def launch(span: Span, target: Target) -> Launch:
    (node, new_state), operands = span.nodes, span.node.operands
    sequences, tokens, width = node.shape
    buffers = {name: x.base for name, x in operands.items()} | {"out": node, "state": new_state}
    fields: Fields = {**buffers, "tokens": tokens, "pool": new_state.shape[0]}
    indices = [name for name in ("slots", "lengths") if name in operands]
    items = sequences * -(-width // CHANNELS)
    return Launch([[Call(native(target, wkv4, width, indices), fields, items, 64 * node.size)]])
