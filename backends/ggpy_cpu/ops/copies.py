"""Launches copies of bytes, and the repacking of quantised consts."""

from collections.abc import Iterator

import numpy as np

from ggpy import Tensor
from ggpy.graph.const import Const
from ggpy.graph.dtypes import QUANTISED
from ggpy.rounding import round_up
from ggpy_cpu.kernels.copy import ITEM_BYTES, copy_bytes
from ggpy_cpu.kernels.packed import repack
from ggpy_cpu.runtime.compiler import native
from ggpy_cpu.runtime.launch import Call
from ggpy_cpu.target import Target

BAND_BYTES = 16 << 20
"""So much is repacked at a time, which is all of a mapped file that need be in memory."""


def copy_call(target: Target, source: int, destination: int, nbytes: int) -> Call:
    fields = {"source": source, "destination": destination, "nbytes": nbytes}
    return Call(native(target, copy_bytes), fields, -(-nbytes // ITEM_BYTES), nbytes)


def packed_bytes(const: Tensor, target: Target) -> int:
    rows = const.size // const.shape[-1]
    return const.nbytes // rows * round_up(rows, target.lanes)


def repack_calls(
    const: Const, target: Target, destination: int
) -> Iterator[tuple[np.ndarray, Call]]:
    """Bands of whole panels, each with the call that repacks it."""
    blocks = const.shape[-1] // QUANTISED[const.dtype].values
    rows = const.bytes.reshape(-1, blocks * QUANTISED[const.dtype].nbytes)
    height = round_up(-(-BAND_BYTES // rows.shape[1]), target.lanes)
    for first in range(0, len(rows), height):
        band, place = rows[first : first + height], destination + first * rows.shape[1]
        fields = {"source": band.ctypes.data, "destination": place}
        fields |= {"rows": len(band), "blocks": blocks}
        panels = -(-len(band) // target.lanes)
        yield band, Call(native(target, repack, const.dtype), fields, panels, band.nbytes)
