"""Launches a depthwise convolution of images."""

from ggpy import Span
from ggpy_cpu.kernels.depthwise import depthwise
from ggpy_cpu.runtime.compiler import native
from ggpy_cpu.runtime.launch import Call, Fields, Launch
from ggpy_cpu.target import Target


def launch(span: Span, target: Target) -> Launch:
    node, (x, weights) = span.node, span.node.inputs
    (images, rows, columns, channels), (_, down, across, _) = node.shape, node.params["windows"]
    sizes = {"height": x.shape[1], "width": x.shape[2], "rows": rows, "columns": columns}
    sizes |= {"row_taps": down.size, "row_stride": down.stride, "row_dilation": down.dilation}
    sizes |= {"above": down.padding, "left": across.padding}
    fields: Fields = {"x": x.base, "weights": weights.base, "out": node, **sizes}
    kernel = native(target, depthwise, channels, across.size, across.stride, across.dilation)
    return Launch([[Call(kernel, fields, images * rows, node.size * down.size * across.size)]])
