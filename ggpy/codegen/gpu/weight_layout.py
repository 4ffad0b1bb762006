"""The layout of quantised weights on a GPU: a struct of arrays, with an array for each field.

GGUF's blocks have sizes such as 18 and 210 bytes, which vector loads cannot read. In a struct of
arrays, neighbouring threads read neighbouring aligned words.
"""

import itertools
from collections.abc import Collection

import numpy as np

from ggpy.codegen.gpu.arguments import vectorised
from ggpy.fusion.span import Span
from ggpy.graph import dtypes
from ggpy.graph.const import Const
from ggpy.graph.op import Kind
from ggpy.graph.tensor import Tensor
from ggpy.quant.decoders import FORMATS, GROUP
from ggpy.rounding import round_up


def padded_blocks(tensor: Tensor) -> int:
    """How many blocks each array has room for. The padding keeps the next array aligned."""
    return round_up(tensor.size // dtypes.BLOCKS[tensor.dtype].values, 32)


def stored_bytes(const: Const) -> int:
    """The const's size on a GPU, padding included."""
    if const.dtype in dtypes.PLAIN:
        return const.nbytes
    return padded_blocks(const) * dtypes.BLOCKS[const.dtype].nbytes


def field_starts(dtype: str) -> dict[str, int]:
    """Where each field's array starts, in units of `padded_blocks` bytes."""
    fields = FORMATS[dtype].fields
    return dict(zip(fields, itertools.accumulate(fields.values(), initial=0)))


def to_struct_of_arrays(const: Const, halved: Collection[str] = ()) -> np.ndarray:
    """The array of a `halved` field has the first 16 of each 32 bytes, and then all the others."""
    blocks = const.data.reshape(-1, dtypes.BLOCKS[const.dtype].nbytes)
    capacity = padded_blocks(const)
    arrays = np.zeros(stored_bytes(const), np.uint8)
    for field, start in field_starts(const.dtype).items():
        size = FORMATS[const.dtype].fields[field]
        sides = 2 if field in halved else 1
        unit = np.dtype((np.void, 16 if field in halved else size))  # NumPy moves one at a time
        units = blocks[:, start : start + size].view(unit)
        each = units.shape[1] // sides
        array = (
            arrays[start * capacity : (start + size) * capacity]
            .view(unit)
            .reshape(sides, capacity, each)
        )
        for side in range(sides):
            array[side, : len(blocks)] = units[:, side::sides]
    return arrays


def weights_in_whole_groups(span: Span) -> str | None:
    """The condition that each row of quantised weights starts and ends with a group."""
    for node in span.nodes:
        w = node.inputs[0]
        if node.kind is Kind.MATMUL and w.dtype in FORMATS and not vectorised(w, GROUP):
            return f"a view of {w.dtype} weights cuts through its blocks"
    return None
