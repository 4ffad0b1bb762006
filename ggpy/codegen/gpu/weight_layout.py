"""The layout of quantised weights on a GPU: each field of every block together, in a plane.

GGUF's blocks have sizes such as 18 and 210 bytes, which no vector load can follow. In planes,
neighbouring threads read neighbouring aligned words.
"""

import itertools
from collections.abc import Collection

import numpy as np

from ggpy.fusion.span import Span
from ggpy.graph import dtypes
from ggpy.graph.const import Const
from ggpy.graph.op import Kind
from ggpy.graph.tensor import Tensor
from ggpy.quant.decoders import FORMATS, GROUP
from ggpy.rounding import round_up


def plane_blocks(tensor: Tensor) -> int:
    """How many blocks each plane has room for. The spare ones keep the next plane aligned."""
    return round_up(tensor.size // dtypes.BLOCKS[tensor.dtype].values, 32)


def stored_bytes(const: Const) -> int:
    """Its size on a GPU, in planes if it is quantised."""
    if const.dtype in dtypes.PLAIN:
        return const.nbytes
    return plane_blocks(const) * dtypes.BLOCKS[const.dtype].nbytes


def plane_starts(dtype: str) -> dict[str, int]:
    """Where each field's plane starts, in units of `plane_blocks` bytes."""
    fields = FORMATS[dtype].fields
    return dict(zip(fields, itertools.accumulate(fields.values(), initial=0)))


def in_planes(const: Const, halved: Collection[str] = ()) -> np.ndarray:
    """The plane of a `halved` field has the first 16 of each 32 bytes, and then all the others."""
    blocks = const.data.reshape(-1, dtypes.BLOCKS[const.dtype].nbytes)
    room = plane_blocks(const)
    planes = np.zeros(stored_bytes(const), np.uint8)
    for field, start in plane_starts(const.dtype).items():
        size = FORMATS[const.dtype].fields[field]
        sides = 2 if field in halved else 1
        unit = np.dtype((np.void, 16 if field in halved else size))  # NumPy moves one at a time
        units = blocks[:, start : start + size].view(unit)
        each = units.shape[1] // sides
        plane = planes[start * room : (start + size) * room].view(unit).reshape(sides, room, each)
        for side in range(sides):
            plane[side, : len(blocks)] = units[:, side::sides]
    return planes


def weights_in_whole_groups(span: Span) -> str | None:
    """The condition that each row of quantised weights starts and ends with a group."""
    for node in span.nodes:
        w = node.inputs[0]
        if node.kind is Kind.MATMUL and w.dtype in FORMATS:
            steps = [stride for size, stride in zip(w.shape[:-1], w.layout.strides) if size > 1]
            if any(number % GROUP for number in (w.layout.offset, w.shape[-1], *steps)):
                return f"a view of {w.dtype} weights cuts through its blocks"
    return None
