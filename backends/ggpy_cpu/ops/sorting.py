"""Launches ARGSORT and TOP_K, and the sort of expert ids before a matmul."""

from ggpy import Span, Tensor
from ggpy_cpu.kernels.sorting import heap_sort
from ggpy_cpu.runtime.compiler import native
from ggpy_cpu.runtime.launch import Call, Fields, Launch, Workspace
from ggpy_cpu.target import Target


def launch(span: Span, target: Target) -> Launch:
    node, (x,) = span.node, span.node.inputs
    buffers: Fields = {"x": x.base, "out": node, "heaps": Workspace(0)}
    descending = node.params.get("descending", True)
    call = sort_call(target, x, x.shape[-1], node.shape[-1], descending, buffers)
    return Launch([[call]], workspace_bytes=8 * node.size)


def sort_call(
    target: Target, x: Tensor, width: int, count: int, descending: bool, buffers: Fields
) -> Call:
    """`buffers` are "x", "out" for `count` i32 a row, and "heaps" with twice that room."""
    kernel = native(target, heap_sort, x.dtype, descending)
    fields = {**buffers, "width": width, "count": count}
    return Call(kernel, fields, x.size // width, 32 * x.size * count.bit_length())
