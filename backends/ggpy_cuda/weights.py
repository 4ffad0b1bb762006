"""How consts lie in the card's memory."""

import bisect
import itertools
from collections.abc import Callable, Collection, Iterable

import numpy as np

from ggpy.codegen.gpu.quant_source import decoder_source
from ggpy.codegen.gpu.weight_layout import in_planes, stored_bytes
from ggpy.graph import dtypes
from ggpy.graph.const import Const
from ggpy.rounding import round_up
from ggpy.runtime.backend import Buffer

PAGE_BYTES = 2 << 20
"""The driver hands out whole pages, and only allocations of up to half a page share one."""
ALIGNMENT = 512
SMALLEST_SHARING = 256 << 10
SHARED_BYTES = 128 << 20


def stored_values(const: Const) -> np.ndarray:
    if const.dtype in dtypes.PLAIN:
        return const.bytes
    reads = decoder_source(const.dtype).reads
    return in_planes(const, halved={read.field for read in reads if read.words == 8})


def side_by_side(consts: Iterable[Const], allocate: Callable[[int], Buffer]) -> dict[Const, Buffer]:
    """Room for all but small ones, in few pages. An allocation is freed with its last const."""
    sizes = {const: round_up(stored_bytes(const), ALIGNMENT) for const in consts}
    sharing = [const for const, nbytes in sizes.items() if nbytes >= SMALLEST_SHARING]
    rooms: dict[Const, Buffer] = {}
    while sharing:
        starts = list(itertools.accumulate(map(sizes.__getitem__, sharing), initial=0))
        count = max(bisect.bisect_right(starts, SHARED_BYTES) - 1, 1)
        buffer = allocate(starts[count])
        rooms |= {x: buffer.part(at, stored_bytes(x)) for x, at in zip(sharing[:count], starts)}
        del sharing[:count]
    return rooms


def widest_range(buffers: Collection[Buffer], most: int) -> Buffer | None:
    """The largest of some weights, with those that lie beside it, cut off at `most` bytes."""
    large = [x for x in buffers if x.nbytes >= SMALLEST_SHARING]
    if not large or not most:
        return None
    memory = max(large, key=lambda x: x.nbytes).memory
    start = min(x.offset for x in large if x.memory is memory)
    stop = max(x.offset + x.nbytes for x in large if x.memory is memory)
    return Buffer(memory, start, min(stop - start, most))
