"""The power of two that lets weights of any format be multiplied as f16, without overflow."""

import math

import numpy as np

from ggpy.codegen.planes import plane_blocks, plane_starts
from ggpy.codegen.quants import FORMATS
from ggpy.graph.leaves import Const

LARGEST_GROUP_SCALE = 128
"""The most by which a group's own integer multiplies its block's `d` or `m`."""


def f16_scale(const: Const, stored: np.ndarray) -> float:
    """`stored` is what the device holds: the values, or their planes."""
    bound = _quantised_bound(const, stored) if const.dtype in FORMATS else _largest_finite(stored)
    return 2.0 ** min(max(14 - math.frexp(bound)[1], -126), 126)


def _largest_finite(values: np.ndarray) -> float:
    # As integers, floats sort by size within each sign, and NumPy compares them far more quickly.
    flat, size = values.reshape(-1), values.itemsize
    ends = [flat.view(f"{kind}{size}").max(initial=0, keepdims=True) for kind in "iu"]
    sizes = np.abs([float(end.view(values.dtype)[0]) for end in ends])
    return sizes.max() if np.isfinite(sizes).all() else _largest_finite(flat[np.isfinite(flat)])


def _quantised_bound(const: Const, planes: np.ndarray) -> float:
    form, room, bound = FORMATS[const.dtype], plane_blocks(const), 0.0
    for field, start in plane_starts(const.dtype).items():
        plane = planes[start * room : (start + form.fields[field]) * room]
        if field in ("d", "m"):
            bound += _largest_finite(plane.view(np.float16))
        elif field == "exponent":
            bound += 2.0 ** (int(plane.max(initial=0)) - 128)
    return bound * form.levels * (LARGEST_GROUP_SCALE if form.groups > 1 else 1)
