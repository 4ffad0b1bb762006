"""What the ops over sliding windows share: a window, a view of all windows, and their taps."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ggpy.errors import ShapeError
from ggpy.graph import checks
from ggpy.graph.dims import Size, lower, upper
from ggpy.graph.layout import Layout
from ggpy.graph.ops.positional import padded
from ggpy.graph.ops.rows import sum_rows
from ggpy.graph.tensor import Tensor

UNROLLED = 81
"""Up to so many taps are written out one by one. More become a reduction."""
_CHAIN = 9


class Window(NamedTuple):
    """How a window moves along one axis."""

    size: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    extra: int = 0  # how much more padding lies after the axis than before it; may be negative

    @property
    def reach(self) -> int:
        return self.dilation * (self.size - 1) + 1

    @property
    def margins(self) -> tuple[int, int]:
        return self.padding, self.padding + self.extra

    def positions(self, length: int) -> int:
        """The length of the output."""
        return (length + sum(self.margins) - self.reach) // self.stride + 1

    def spread(self, length: int) -> int:
        """The length of a transposed convolution's output, from which the margins are cut."""
        return (length - 1) * self.stride + self.reach - sum(self.margins)


Windows = tuple[Window, ...]


def per_axis(who: str, name: str, value: Any, axes: int) -> list[Any]:
    """An argument that is given once for all axes, or once for each."""
    listed = list(value) if isinstance(value, list | tuple) else [value] * axes
    if len(listed) != axes:
        raise ShapeError(f"{who}: {name} must be a number, or {axes} of them; got {value!r}")
    return listed


def windows_of(who: str, sizes: Sequence[Any], stride: Any, padding: Any, dilation: Any) -> Windows:
    """An axis's padding is one number for both ends, or `(before, after)`."""
    given = {"stride": stride, "padding": padding, "dilation": dilation}
    columns = [per_axis(who, name, value, len(sizes)) for name, value in given.items()]

    def checked(name: str, value: Any, least: int = 1) -> int:
        if not least and isinstance(value, Size) and lower(value) >= 0:
            return value
        return checks.integer(who, f"the window's {name}", value, least)

    def window(size: Any, stride: Any, margins: Any, dilation: Any) -> Window:
        before, after = (checked("padding", x, 0) for x in per_axis(who, "padding", margins, 2))
        moves = checked("stride", stride), before, checked("dilation", dilation)
        return Window(checked("size", size), *moves, after - before)

    return tuple(map(window, sizes, *columns))


def positions(who: str, x: Tensor, windows: Windows) -> tuple[int, ...]:
    """How often the windows fit into the last axes of `x`."""
    counts = tuple(map(Window.positions, windows, x.shape[x.ndim - len(windows) :]))
    for count, window in zip(counts, windows):
        if upper(count) < 1:
            raise ShapeError(f"{who}: the input {x.shape} is too small for {window}")
    return counts


def places_of(node: Tensor) -> list[int]:
    """How often a node's windows fit into its input, along the axes on which they slide."""
    windows = node.params["windows"]
    pairs = zip(windows, node.inputs[0].shape[-len(windows) :])
    return [window.positions(length) for window, length in pairs if window != Window()]


def for_every_axis(x: Tensor, windows: Windows) -> Windows:
    return (Window(),) * (x.ndim - len(windows)) + windows


def count_taps(windows: Windows) -> int:
    return math.prod(window.size for window in windows)


def window_view(x: Tensor, windows: Windows, filler: float = 0.0) -> Tensor:
    """A view of every window: the other axes, the window's place, and the place within it."""
    outer = x.ndim - len(windows)
    stops = [window.positions(length) for window, length in zip(windows, x.shape[outer:])]
    x = padded(x, tuple(window.margins for window in windows), filler)
    strides = x.layout.strides
    moves = [window.stride * stride for window, stride in zip(windows, strides[outer:])]
    taps = [window.dilation * stride for window, stride in zip(windows, strides[outer:])]
    shape = (*x.shape[:outer], *stops, *(window.size for window in windows))
    return x.viewed(Layout(shape, (*strides[:outer], *moves, *taps), x.layout.offset))


def each_tap(slid: Tensor, axes: int) -> list[Tensor]:
    """What each tap meets, in a view whose last axes are those within a window."""
    return [slid[..., *tap] for tap in itertools.product(*map(range, slid.shape[-axes:]))]


def chained(combine: Callable[[Tensor, Tensor], Tensor], terms: Sequence[Tensor]) -> Tensor:
    """In short chains, as lowering refuses a deep one."""
    while len(terms) > 1:
        groups = (terms[at : at + _CHAIN] for at in range(0, len(terms), _CHAIN))
        terms = [functools.reduce(combine, group) for group in groups]
    return terms[0]


def sum_of_taps(slid: Tensor, axes: int, weights: Tensor | None = None) -> Tensor:
    """The sum over the last axes. The first axis of `weights` has a factor for each tap."""
    shape, count = slid.shape[:-axes], math.prod(slid.shape[-axes:])
    if upper(count) > UNROLLED:
        rows = slid.reshape(*shape, count)
        if weights is not None:
            rows = rows * weights.transpose(*range(1, weights.ndim), 0)
        return sum_rows(rows).reshape(shape)
    terms = each_tap(slid, axes)
    return chained(operator.add, terms if weights is None else [*map(operator.mul, terms, weights)])
