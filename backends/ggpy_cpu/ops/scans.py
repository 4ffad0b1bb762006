"""Launches CUMSUM, SOLVE_TRI and SSM_SCAN."""

from ggpy import Span
from ggpy_cpu.kernels.scans import SOLVED_TOGETHER, cumsum, solve_tri, ssm_scan
from ggpy_cpu.runtime.compiler import native
from ggpy_cpu.runtime.launch import Call, Fields, Launch
from ggpy_cpu.target import Target

SOLVE_THRESHOLDS = {"width": [SOLVED_TOGETHER]}


def launch_cumsum(span: Span, target: Target) -> Launch:
    node, width = span.node, span.node.shape[-1]
    fields: Fields = {"x": node.inputs[0].base, "out": node, "width": width}
    return Launch([[Call(native(target, cumsum), fields, node.size // width, 16 * node.size)]])


def launch_solve_tri(span: Span, target: Target) -> Launch:
    node, (a, b), (size, width) = span.node, span.node.inputs, span.node.shape[-2:]
    fields: Fields = {"a": a.base, "b": b.base, "x": node, "size": size}
    items = node.size // (size * width) * -(-width // SOLVED_TOGETHER)
    return Launch([[Call(native(target, solve_tri, width), fields, items, node.size * size)]])


def launch_ssm_scan(span: Span, target: Target) -> Launch:
    (node, new_state), operands = span.nodes, span.node.operands
    sequences, tokens, heads, size = node.shape
    groups, width = operands["B"].shape[2:]
    numbers = {"tokens": tokens, "heads": heads, "size": size, "groups": groups}
    buffers = {name: x.base for name, x in operands.items()} | {"out": node, "state": new_state}
    fields: Fields = {**numbers, **buffers, "pool": new_state.shape[0]}
    indices = [name for name in ("slots", "lengths") if name in operands]
    kernel = native(target, ssm_scan, width, operands["A"].shape[1], indices)
    return Launch([[Call(kernel, fields, sequences * heads, 4 * node.size * width)]])
