"""The layout of consts in device memory, and their packing into shared allocations."""

import bisect
import itertools
from collections.abc import Callable, Collection, Iterable

import numpy as np

from ggpy.codegen.gpu.quant_source import decoder_source
from ggpy.codegen.gpu.weight_layout import stored_bytes, to_struct_of_arrays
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
    return to_struct_of_arrays(const, halved={read.field for read in reads if read.words == 8})


def pack_together(
    consts: Iterable[Const], allocate: Callable[[int], Buffer]
) -> dict[Const, Buffer]:
    """Buffers for all but small consts, in few pages. An allocation is freed with its last
    const."""
    sizes = {const: round_up(stored_bytes(const), ALIGNMENT) for const in consts}
    sharing = [const for const, nbytes in sizes.items() if nbytes >= SMALLEST_SHARING]
    buffers: dict[Const, Buffer] = {}
    while sharing:
        starts = list(itertools.accumulate(map(sizes.__getitem__, sharing), initial=0))
        count = max(bisect.bisect_right(starts, SHARED_BYTES) - 1, 1)
        buffer = allocate(starts[count])
        buffers |= {x: buffer.part(at, stored_bytes(x)) for x, at in zip(sharing[:count], starts)}
        del sharing[:count]
    return buffers


def access_policy_range(buffers: Collection[Buffer], most: int) -> Buffer | None:
    """The range of the largest buffer and the others in its allocation, cut to `most` bytes."""
    large = [x for x in buffers if x.nbytes >= SMALLEST_SHARING]
    if not large or not most:
        return None
    memory = max(large, key=lambda x: x.nbytes).memory
    start = min(x.offset for x in large if x.memory is memory)
    stop = max(x.offset + x.nbytes for x in large if x.memory is memory)
    return Buffer(memory, start, min(stop - start, most))
