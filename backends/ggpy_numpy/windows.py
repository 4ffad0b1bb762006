"""The references of convolutions, pooling and interpolation."""

from typing import Any

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

import ggpy as gg
from ggpy import Tensor
from ggpy.graph.ops.resampling import sources
from ggpy.graph.ops.taps import Windows
from ggpy.graph.ops.windows import LOWEST
from ggpy_numpy.ops import reference, wide


def _windows(x: ndarray, windows: Windows, filler: float) -> ndarray:
    """`x[..., place, tap]`, with a place and a tap for each of the windows."""
    margins = [(0, 0)] * (x.ndim - len(windows)) + [w.margins for w in windows]
    reach = [window.reach for window in windows]
    axes = tuple(range(-len(windows), 0))
    every = sliding_window_view(np.pad(wide(x), margins, constant_values=filler), reach, axes)
    steps = [window.stride for window in windows] + [window.dilation for window in windows]
    index: Any = (..., *(slice(None, None, step) for step in steps))
    return every[index]


@reference(gg.im2col)
def im2col(node: Tensor, x: ndarray, kernel: ndarray, windows: Windows) -> ndarray:
    return np.moveaxis(_windows(x, windows, 0), 1, 1 + len(windows)).reshape(node.shape)


@reference(gg.pool_2d)
def pool_2d(node: Tensor, x: ndarray, mode: str, windows: Windows) -> ndarray:
    if mode == "avg":
        return _windows(x, windows, 0).mean((-2, -1))
    return np.fmax.reduce(_windows(x, windows, LOWEST), (-2, -1), initial=-np.inf)


@reference(gg.pool)
def pool(node: Tensor, x: ndarray, mode: str, windows: Windows) -> ndarray:
    taps = tuple(range(-x.ndim, 0))
    if mode == "sum":
        return _windows(x, windows, 0).sum(taps)
    return _windows(x, windows, -np.inf).max(taps)


@reference(gg.conv)
def conv(node: Tensor, x: ndarray, kernel: ndarray, windows: Windows, groups: int) -> ndarray:
    slid = np.moveaxis(_windows(x, windows, 0), 1, 1 + len(windows))
    rows = slid.reshape(len(x), -1, groups, kernel[0].size).transpose(0, 2, 3, 1)
    return (wide(kernel).reshape(groups, -1, kernel[0].size) @ rows).reshape(node.shape)


@reference(gg.conv_dw)
def conv_dw(node: Tensor, x: ndarray, kernel: ndarray, windows: Windows) -> ndarray:
    slid = _windows(x, windows, 0)
    taps = zip(np.ndindex(slid.shape[x.ndim :]), kernel)
    return sum((slid[..., *tap] * weights for tap, weights in taps), np.zeros(node.shape))


def _overlapped(added: ndarray, windows: Windows) -> ndarray:
    """From `added[..., place, tap]`, with a place and a tap for each of the windows."""
    axes = len(windows)
    outer, lengths = added.shape[: -2 * axes], added.shape[-2 * axes : -axes]
    room = (w.spread(n) + w.padding + max(w.margins[1], 0) for w, n in zip(windows, lengths))
    total: Any = np.zeros((*outer, *room))
    for tap in np.ndindex(added.shape[-axes:]):
        starts = (t * w.dilation for t, w in zip(tap, windows))
        places = (
            slice(at, at + (n - 1) * w.stride + 1, w.stride)
            for at, w, n in zip(starts, windows, lengths)
        )
        total[..., *places] += added[..., *tap]
    return total[
        ..., *(slice(w.padding, w.padding + w.spread(n)) for w, n in zip(windows, lengths))
    ]


@reference(gg.conv_transpose)
def conv_transpose(
    node: Tensor, x: ndarray, kernel: ndarray, windows: Windows, groups: int
) -> ndarray:
    by_group = wide(x).reshape(len(x), groups, len(kernel) // groups, -1)
    weights = wide(kernel).reshape(groups, len(kernel) // groups, kernel.shape[1], -1)
    added = np.einsum("bgcp,gcot->bgopt", by_group, weights, optimize=True)
    return _overlapped(added.reshape(*node.shape[:2], *x.shape[2:], *kernel.shape[2:]), windows)


@reference(gg.col2im_1d)
def col2im_1d(node: Tensor, x: ndarray, windows: Windows) -> ndarray:
    return _overlapped(wide(x).reshape(len(x), node.shape[0], -1).swapaxes(0, 1), windows)


@reference(gg.interpolate)
def interpolate(node: Tensor, x: ndarray, mode: str, rounding: str, **others: Any) -> ndarray:
    for axis, length in enumerate(x.shape):
        places, growth = sources(node, axis)
        if np.array_equal(places, np.arange(length)) and growth == 1:
            continue
        if mode == "nearest":
            x = x.take(_rounded(places, rounding).clip(0, length - 1), axis)
        else:
            x = np.moveaxis(
                _filtered(np.moveaxis(wide(x), axis, -1), places, growth, mode, **others), -1, axis
            )
    return x


def _rounded(places: ndarray, rounding: str) -> ndarray:
    whole, part = np.divmod(places, 1)
    ups = {"floor": 0, "ceil": part > 0, "round_prefer_floor": part > 0.5}
    return (whole + ups.get(rounding, part >= 0.5)).astype(int)


def _filtered(
    x: ndarray,
    places: ndarray,
    growth: float,
    mode: str,
    cubic_a: float,
    antialias: bool,
    exclude_outside: bool,
    **rest: Any,
) -> ndarray:
    """A triangle, or Keys' cubic, about each place."""
    width, a = max(1 / growth, 1) if antialias else 1, cubic_a
    reach = int(np.ceil(2 * width))
    ids = np.floor(places).astype(int)[:, None] + np.arange(-reach, reach + 1)
    d = np.abs(ids - places[:, None]) / width
    if mode == "linear":
        weights = (1 - d).clip(0)
    else:
        far = np.polyval([a, -5 * a, 8 * a, -4 * a], d) * (d < 2)
        weights = np.where(d < 1, np.polyval([a + 2, -a - 3, 0, 1], d), far)
    edge = ids.clip(0, x.shape[-1] - 1)
    if exclude_outside:
        inside = weights * (edge == ids)
        weights = np.where(inside.sum(-1, keepdims=True) != 0, inside, weights)
    return np.where(weights != 0, x[..., edge] * weights, 0).sum(-1) / weights.sum(-1)
