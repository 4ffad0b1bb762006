"""Launches sorts, scans and triangular solves, which need no span program."""

import math
import operator

from ggpy import Span
from ggpy.graph.dims import is_fixed, upper
from ggpy.graph.ops.ragged import sequences_of
from ggpy.rounding import ceil_div
from ggpy_cpu.kernels.scans import SOLVED_TOGETHER, WKV4_CHANNELS, cumsum, solve_tri, ssm_scan, wkv4
from ggpy_cpu.kernels.sorting import SHORT_VECTORS, heap_select, sort
from ggpy_cpu.runtime.compiler import native
from ggpy_cpu.runtime.launch import Call, Fields, Launch, Workspace
from ggpy_cpu.target import Target

SOLVE_THRESHOLDS = {"width": [SOLVED_TOGETHER]}
WKV4_THRESHOLDS = {"width": [WKV4_CHANNELS]}
SORT_THRESHOLDS = {"width": [SHORT_VECTORS * lanes for lanes in (4, 8, 16)]}


def launch_cumsum(span: Span, target: Target) -> Launch:
    node, width = span.node, span.node.shape[-1]
    fields: Fields = {"x": node.inputs[0].base, "out": node, "width": width}
    return Launch(
        [[Call(native(target, cumsum), fields, math.prod(node.shape[:-1]), 16 * node.size)]]
    )


def launch_solve_tri(span: Span, target: Target) -> Launch:
    node, (a, b), (size, width) = span.node, span.node.inputs, span.node.shape[-2:]
    fields: Fields = {"a": a.base, "b": b.base, "x": node, "size": size, "width": width}
    items = math.prod(node.shape[:-2]) * ceil_div(width, SOLVED_TOGETHER)
    kernel = native(target, solve_tri, width if is_fixed(width) else None)
    return Launch([[Call(kernel, fields, items, node.size * size)]])


def _with_a_state(span: Span) -> tuple[Fields, list[str]]:
    """The fields of a scan, and which of its slots, lengths and offsets were given."""
    (node, new_state), operands = span.nodes, span.node.operands
    buffers = {name: x.base for name, x in operands.items()} | {"out": node, "state": new_state}
    sizes = {"sequences": sequences_of(node), "tokens": node.shape[1], "pool": new_state.shape[0]}
    return {**buffers, **sizes}, [x for x in ("slots", "lengths", "offsets") if x in operands]


def launch_ssm_scan(span: Span, target: Target) -> Launch:
    node, (fields, indices) = span.node, _with_a_state(span)
    (heads, size), (groups, width) = node.shape[2:], node.operands["B"].shape[2:]
    fields = {**fields, "heads": heads, "size": size, "groups": groups}
    kernel = native(target, ssm_scan, operator.index(width), node.operands["A"].shape[1], indices)
    return Launch([[Call(kernel, fields, sequences_of(node) * heads, 4 * node.size * width)]])


def launch_wkv4(span: Span, target: Target) -> Launch:
    width, (fields, indices) = span.node.shape[2], _with_a_state(span)
    items, work = sequences_of(span.node) * ceil_div(width, WKV4_CHANNELS), 64 * span.node.size
    kernel = native(target, wkv4, width if is_fixed(width) else None, indices)
    return Launch([[Call(kernel, {**fields, "width": width}, items, work)]])


def _most_for_a_heap(width: int) -> int:
    """A heap finds up to so many of a row's values faster than a sort of the whole row."""
    return max(min(width // 16, 16), width // 64)


def launch_sort(span: Span, target: Target) -> Launch:
    node, (x,) = span.node, span.node.inputs
    width, count = x.shape[-1], node.shape[-1]
    selects = upper(count) <= _most_for_a_heap(upper(width))
    generator, keys = (heap_select, node.size) if selects else (sort, 2 * x.size)
    kernel = native(target, generator, x.dtype, node.params.get("descending", True))
    buffers: Fields = {"x": x.base, "out": node, "keys": Workspace(0)}
    call = Call(kernel, {**buffers, "width": width, "count": count}, x.size // width, 64 * x.size)
    return Launch([[call]], workspace_bytes=8 * upper(keys))
