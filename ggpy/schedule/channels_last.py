"""Part of pass 1: convolutions become matmuls, and the values between them keep the channels last.

A convolution's result is then a transposed view. Ops that do not care about the order of the axes
run in the order of that memory, so they fuse with the matmul, and nothing is transposed until an
op or an output needs it.
"""

import math
from collections.abc import Callable, Container
from dataclasses import replace

from ggpy.graph.dims import Undecided, is_fixed, lower, surely_below, upper
from ggpy.graph.graph import Graph, rebuilt
from ggpy.graph.layout import Layout, Shape
from ggpy.graph.op import AnyOp, Kind
from ggpy.graph.ops import convolution, pooling, positional, resampling, shifts, windows, winograd
from ggpy.graph.ops.convolution import (
    CONV_DW_NHWC,
    FEW_CHANNELS,
    channels_first,
    channels_last,
    laid_as,
)
from ggpy.graph.ops.movement import cast, concat, cont, dense
from ggpy.graph.ops.taps import UNROLLED, count_taps
from ggpy.graph.tensor import Tensor
from ggpy.graph.walk import topological
from ggpy.runtime.backend import Rates
from ggpy.runtime.cost import of_work

LONG_ROWS = 32
"""Windows slide along rows of this length as quickly as across channels."""
FEW_TAPS = 9
"""So many can each test for the margins in less time than a padded copy takes."""
WIDEST_WINDOW = 32
"""A depthwise kernel writes out the taps along a row."""

_AS_MATMULS: dict[AnyOp, Callable[[Tensor], Tensor]] = {
    convolution.conv: convolution.conv_in_any_layout,
    convolution.conv_transpose: convolution.conv_transpose_in_any_layout,
}
_PER_AXIS: dict[AnyOp, tuple[str, ...]] = {
    convolution.conv_dw: ("windows",),
    pooling.pool: ("windows",),
    positional.pad: ("margins",),
    resampling.interpolate: ("coordinates", "scales"),
    shifts.roll: ("shifts",),
    concat: (),
}
"""Ops that take their axes in any order, and their parameters that have an entry for each axis."""
_SLIDING = {convolution.conv_dw, pooling.pool}
_TAKE_VIEWS = (Kind.ELEMENTWISE, Kind.ROW, Kind.GATHER)


def with_channels_last(
    graph: Graph, declared: Container[AnyOp], rates: Rates | None = None
) -> Graph:
    """A backend that has `declared` a kernel for convolutions gets the graph as it was written.

    With `rates`, a convolution takes Winograd's form where that is quicker.
    """
    order, windowed = topological(graph.roots), {*_AS_MATMULS, *_SLIDING}
    if convolution.conv in declared or not any(x.op in windowed for x in order):
        return graph
    if short := [size for x in order if x.op in windowed for size in x.shape if lower(size) < 0]:
        raise Undecided(f"an input may be too short for a window, which leaves {short[0]} places")
    done: dict[Tensor, Tensor] = {}
    sums: dict[Tensor, Tensor] = {}

    def as_written(x: Tensor) -> Tensor:
        return x if done[x.base] is x.base else _dense(done[x.base]).viewed(x.layout)

    for x in order:
        if x.kind is Kind.VIEW:
            done[x] = x if done[x.base] is x.base else _view_of(done[x.base], x.layout)
        elif x.op is cont and done[x.inputs[0]] is not x.inputs[0]:
            done[x] = done[x.inputs[0]]  # what needs the written order copies it then
        elif x.kind in _TAKE_VIEWS or x.op in _AS_MATMULS or x.op in _PER_AXIS:
            node = x.with_inputs(tuple(map(done.__getitem__, x.inputs)))
            if x.op is convolution.conv and rates and _prefers_winograd(node, rates):
                done[x], sums[x] = winograd.convolved(node)
            else:
                done[x] = _laid_out(node, declared)
        else:
            free = [done[x.inputs[1]]] if x.kind is Kind.MATMUL else []
            inputs = list(map(as_written, x.inputs))
            inputs[1 : 1 + len(free)] = free
            done[x] = rebuilt(x, inputs)
    graph = graph.with_roots(lambda x: x if done[x] is x else _dense(done[x]))
    if not sums:
        return graph
    return replace(graph, limits=(winograd.all_finite([*sums.values()]), *graph.limits))


def _prefers_winograd(node: Tensor, rates: Rates) -> bool:
    both = winograd.work(node)
    return both is not None and of_work(both[0], rates) < of_work(both[1], rates)


def _dense(x: Tensor) -> Tensor:
    """The copy has the longest rows that it can, as a transpose is slow over short ones."""
    if x.whole or not x.size:
        return x
    return dense(x.reshape(tuple(size for size, _ in x.layout.runs))).reshape(x.shape)


def _laid_out(node: Tensor, declared: Container[AnyOp]) -> Tensor:
    if node.op in _AS_MATMULS and node.op not in declared:
        result = _AS_MATMULS[node.op](node)
        return _laid_out(result, declared) if result.op is convolution.conv_dw else result
    if node.op is windows.pool_2d and _has_channels_last(node.inputs[0]):
        return _pooled(node)
    if node.kind is Kind.ELEMENTWISE:
        is_last = any(x.shape == node.shape and _has_channels_last(x) for x in node.inputs)
    elif node.op in _PER_AXIS:
        operands = node.inputs if node.op is concat else node.inputs[:1]
        is_last = any(map(_has_channels_last, operands)) or _has_short_rows(node)
    else:
        return node
    if CONV_DW_NHWC in declared and _suits_a_depthwise_kernel(node, is_last):
        last = _in_channels_last(node).base
        operands = tuple(dense(x, "f32") for x in last.inputs)
        return channels_first(Tensor(CONV_DW_NHWC, last.shape, "f32", *operands, **last.params))
    own = node.params["windows"] if node.op in _SLIDING else ()
    if any(any(x.margins) for x in own) and (not is_last or count_taps(own) > FEW_TAPS):
        node = _padded_first(node, -math.inf if node.params.get("mode") == "max" else 0.0)
    return _in_channels_last(node) if is_last else node


def _suits_a_depthwise_kernel(node: Tensor, is_last: bool) -> bool:
    """With more taps than a row program writes out, even a few channels are quicker there."""
    if node.op is not convolution.conv_dw or node.ndim != 4:
        return False
    own = node.params["windows"]
    is_quicker = (is_last and node.shape[1] >= FEW_CHANNELS) or count_taps(own) > UNROLLED
    return is_quicker and own[-1].size <= WIDEST_WINDOW


def _has_channels_last(x: Tensor) -> bool:
    return x.ndim > 2 and x.shape[1] != 1 and x.layout.strides[1] == 1 and not x.layout.contiguous


def _has_short_rows(node: Tensor) -> bool:
    """Whether a window op is quicker with the channels last, even if they must be moved there."""
    if node.op not in _SLIDING or node.ndim < 3 or upper(node.shape[1]) < FEW_CHANNELS:
        return False
    _, channels, *_, last = node.params["windows"]
    return channels.size == 1 and (last.stride > 1 or upper(node.shape[-1]) < LONG_ROWS)


def _in_channels_last(node: Tensor) -> Tensor:
    order, params = (0, *range(2, node.ndim), 1), dict(node.params)
    for name in _PER_AXIS.get(node.op, ()):
        params[name] = tuple(params[name][axis] for axis in order)
    if node.op is concat:
        params["axis"] = order.index(params["axis"])

    def moved(x: Tensor) -> Tensor:
        if x.ndim > node.ndim:  # a depthwise convolution's weights, by tap
            x = x.transpose(0, *(axis + 1 for axis in order))
            return laid_as(x, x.shape)
        x = channels_last(x[(None,) * (node.ndim - x.ndim)]) if x.ndim else x
        return dense(x) if node.op in _SLIDING and x.layout.strides[-1] != 1 else x

    shape = tuple(node.shape[axis] for axis in order)
    return channels_first(Tensor(node.op, shape, node.dtype, *map(moved, node.inputs), **params))


def _padded_first(node: Tensor, filler: float) -> Tensor:
    """The same op over a padded copy, so that no tap has to test for the margins."""
    (x, *others), own = node.inputs, node.params["windows"]
    x = x if x.dtype == "f32" else _laid_out(cast(x, "f32"), ())
    x = _laid_out(positional.padded(x, tuple(window.margins for window in own), filler), ())
    inside = tuple(window._replace(padding=0, extra=0) for window in own)
    return Tensor(node.op, node.shape, "f32", x, *others, **node.params | {"windows": inside})


def _pooled(node: Tensor) -> Tensor:
    """`pool_2d` reduces along rows, which `pool` does not need."""
    if node.params["mode"] == "max":
        numbers = pooling.without_nan(channels_last(node.inputs[0]))
        node = _padded_first(node.with_inputs((channels_first(numbers),)), windows.LOWEST)
        return _laid_out(pooling.pooled(node.inputs[0], "max", node.params["windows"]), ())
    total = _laid_out(pooling.pooled(node.inputs[0], "sum", node.params["windows"]), ())
    return _laid_out(total / float(count_taps(node.params["windows"])), ())


def _view_of(x: Tensor, layout: Layout) -> Tensor:
    """The view that `layout` would be of `x` if that were dense, without a copy where possible."""
    if x.whole:
        return x.viewed(layout)
    if sliced := _along_axes(layout, x.shape, x.layout):
        return x.viewed(sliced)
    order = sorted(range(len(layout.shape)), key=lambda axis: -upper(layout.strides[axis]))
    ordered = layout.transposed(order)
    is_all = ordered.contiguous and layout.size == x.size
    if is_all and (reshaped := x.layout.reshaped(ordered.shape)):
        return x.viewed(reshaped.transposed([order.index(axis) for axis in range(len(order))]))
    return _dense(x).viewed(layout)


def _along_axes(layout: Layout, shape: Shape, actual: Layout) -> Layout | None:
    """For a view whose axes each step along one axis of its base, and stay within it."""
    steps = Layout.dense(shape).strides
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    if not is_fixed(layout.offset, *steps, *layout.strides):
        return None
    starts = {axis: layout.offset // steps[axis] for axis in axes}
    starts |= {axis: starts[axis] % shape[axis] for axis in axes if axis}
    low, high, strides = dict(starts), dict(starts), []
    for size, stride in zip(layout.shape, layout.strides):
        if size == 1 or not stride:
            strides.append(0)
            continue
        axis = next(axis for axis in axes if stride % steps[axis] == 0)
        step = stride // steps[axis]
        (high if step > 0 else low)[axis] += (size - 1) * step
        strides.append(step * actual.strides[axis])
    if any(lower(low[axis]) < 0 or not surely_below(high[axis], shape[axis]) for axis in axes):
        return None
    offset = actual.offset + sum(starts[axis] * actual.strides[axis] for axis in axes)
    return Layout(layout.shape, tuple(strides), offset)
