"""How consts lie in the card's memory."""

from collections.abc import Callable, Collection, Iterable

import numpy as np

from ggpy.backend import Buffer
from ggpy.codegen.planes import in_planes, plane_blocks
from ggpy.codegen.quant_source import decoder_source
from ggpy.graph import dtypes
from ggpy.graph.leaves import Const
from ggpy.rounding import round_up

PAGE_BYTES = 2 << 20
"""The driver hands out whole pages, and only allocations of up to half a page share one."""
ALIGNMENT = 512
SMALLEST_SHARING = 256 << 10
SHARED_BYTES = 128 << 20


def stored_bytes(const: Const) -> int:
    if const.dtype in dtypes.PLAIN:
        return const.nbytes
    return plane_blocks(const) * dtypes.BLOCKS[const.dtype].nbytes


def stored_values(const: Const) -> np.ndarray:
    if const.dtype in dtypes.PLAIN:
        return const.bytes
    reads = decoder_source(const.dtype).reads
    return in_planes(const, halved={read.field for read in reads if read.words == 8})


def side_by_side(consts: Iterable[Const], allocate: Callable[[int], Buffer]) -> dict[Const, Buffer]:
    """Room for all but small ones, in few pages. An allocation is freed with its last const."""
    groups: list[dict[Const, int]] = []
    sizes: list[int] = []
    for const in consts:
        nbytes = round_up(stored_bytes(const), ALIGNMENT)
        if nbytes >= SMALLEST_SHARING:
            if not sizes or sizes[-1] + nbytes > SHARED_BYTES:
                groups.append({})
                sizes.append(0)
            groups[-1][const] = sizes[-1]
            sizes[-1] += nbytes
    return {
        const: buffer.part(start, stored_bytes(const))
        for group, buffer in zip(groups, map(allocate, sizes))
        for const, start in group.items()
    }


def widest_range(buffers: Collection[Buffer], most: int) -> Buffer | None:
    """The largest of some weights, with those that lie beside it, cut off at `most` bytes."""
    large = [x for x in buffers if x.nbytes >= SMALLEST_SHARING]
    if not large or not most:
        return None
    memory = max(large, key=lambda x: x.nbytes).memory
    start = min(x.offset for x in large if x.memory is memory)
    stop = max(x.offset + x.nbytes for x in large if x.memory is memory)
    return Buffer(memory, start, min(stop - start, most))
