"""How a matvec kernel's blocks share out the weights."""

import math
from typing import NamedTuple

from ggpy.codegen.gpu.matmul import MIN_BLOCK_BYTES, Matmul, matmuls_of
from ggpy.codegen.ir.program import Program
from ggpy.quant.decoders import FORMATS
from ggpy.rounding import ceil_div, power_above, power_below
from ggpy_vulkan.ops.matmul.block_matvec import Walk
from ggpy_vulkan.runtime.launch import Gpu

SIZES = {1: (512, 2, 512 << 10), 4: (512, 1, 1 << 20), 8: (256, 2, 64 << 10)}
"""For up to so many rows: a block's threads, the blocks that an SM gets at once, and the most bytes
of each. A block pays once for its prologue and its first loads, so a few long ones are quickest."""
FRAGMENTS = 4
"""Those that a thread holds. With more, registers would leave an SM fewer blocks."""
TURN_BYTES = 12 << 10
"""What a block could read in the time that it waits for a load."""
DECODING_LANES, MANY_ROWS_LANES = 64, 32
SOFTWARE_LANES = 4


class PartBlocks(NamedTuple):
    """A block computes `rounds` times `batch` results of a part, for each of its rows."""

    batch: int
    rounds: int

    @property
    def columns(self) -> int:
        return self.batch * self.rounds


class Blocks(NamedTuple):
    threads: int
    rows: int
    parts: tuple[PartBlocks, ...]

    def walk(self, part: PartBlocks, matmul: Matmul, gpu: Gpu) -> Walk:
        lanes = 1 if gpu.software else _lanes(matmul, self.threads, self.rows)
        lanes = max(lanes, self.threads // part.batch)
        overlaps = _overlaps(matmul, self.rows) and not gpu.software
        return Walk(lanes, part.batch * lanes // self.threads, part.rounds, self.rows, overlaps)


def _overlaps(matmul: Matmul, rows: int) -> bool:
    """Decoding takes long enough to hide a load. More rows need the registers for their sums."""
    return rows == 1 and matmul.dtype in FORMATS


def in_flight(matmul: Matmul, rows: int) -> int:
    """The fragments that a thread loads at once."""
    return FRAGMENTS // 2 if _overlaps(matmul, rows) else FRAGMENTS


def _lanes(matmul: Matmul, threads: int, rows: int) -> int:
    """Narrow thread groups add up their sums less often."""
    most = MANY_ROWS_LANES if rows > 1 else DECODING_LANES if _overlaps(matmul, rows) else threads
    return matmul.lanes(min(most, threads))


def blocks_of(program: Program, gpu: Gpu, rows: int, row_tiles: int) -> Blocks:
    """For about so many tiles of so many rows."""
    if gpu.software:
        part = PartBlocks(gpu.threads // SOFTWARE_LANES, 1)
        return Blocks(gpu.threads, rows, (part,) * len(program.parts))
    threads, per_sm, block_bytes = next(x for most, x in SIZES.items() if rows <= most)
    matmuls = [list(matmuls_of(program, part).values()) for part in program.parts]
    # Each subgroup leaves a partial sum of each result, in a quarter of the shared memory.
    partials = gpu.shared_bytes // 16 // power_above(rows)
    subgroups = power_below(partials // max(map(len, matmuls)))
    threads = min(threads, gpu.max_threads, subgroups * gpu.subgroup)
    row_bytes = [sum(matmul.row_bytes for matmul in own) for own in matmuls]
    total = row_tiles * sum(part.width * x for part, x in zip(program.parts, row_bytes))
    slots = per_sm * gpu.sm_count
    waves = max(ceil_div(int(total), slots * block_bytes), 1)
    share = max(total / (waves * slots), MIN_BLOCK_BYTES)

    def of_part(own: list[Matmul], width: int, nbytes: float) -> PartBlocks:
        wanted = min(math.ceil(share / nbytes), width)
        lanes = [_lanes(x, threads, rows) for x in own]

        def most_columns(batch: int) -> int:
            """Each result has a thread, and room for its partial sums."""
            each = sum(ceil_div(max(x, threads // batch), gpu.subgroup) for x in lanes)
            return power_below(min(threads // rows, partials // each))

        def cost(part: PartBlocks) -> float:
            """For each result. A small batch wastes few columns, but waits for more loads."""
            turns = (ceil_div(part.batch * x.fragments, threads * in_flight(x, rows)) for x in own)
            each = part.columns * nbytes + part.rounds * sum(turns) * TURN_BYTES
            return each / min(part.columns, wanted)

        held = (threads // own_lanes * in_flight(x, rows) for x, own_lanes in zip(own, lanes))
        largest = min(most_columns(threads), *held)
        batches = (largest >> x for x in range(largest.bit_length()))
        parts = (PartBlocks(x, ceil_div(min(wanted, most_columns(x)), x)) for x in batches)
        return min(parts, key=cost)

    widths = (part.width for part in program.parts)
    return Blocks(threads, rows, tuple(map(of_part, matmuls, widths, row_bytes)))
