"""The tiles of the GEMM that decodes its weights in registers, and the choice among them."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ggpy.codegen.gpu.matmul import ExpertRouting, Matmul, has_aligned_fragments, matmuls_of
from ggpy.codegen.ir.program import Program
from ggpy.quant.decoders import FORMATS
from ggpy.rounding import ceil_div, power_below
from ggpy_vulkan.runtime.launch import Gpu

SHAPES = ((2, 4, 1), (2, 4, 2), (2, 2, 4), (2, 1, 8), (1, 4, 2), (1, 2, 4), (1, 1, 8))
"""The bands of a subgroup, and how a block's subgroups lie: across, and along K."""
MAX_SUMS = 24
"""The matrices of sums that a subgroup's registers hold beside its weights."""
CHUNK_BYTES = 512
"""One piece of an octet of activations."""
STAGED_BYTES = 192
"""The shared memory for each thread's activations. An SM has 64 KB of it, for 256 threads."""
MAX_LOADS = 8
"""The chunks that a subgroup has in flight."""
K_STEP = 128
# Clocks of an H100: of one product, of decoding one line's share of a K_STEP, of a load, and of a
# block's start and epilogue.
PRODUCT, DECODE, LATENCY, FIXED = 7, 112, 700, 3000
L2_BYTES = 24
"""What an SM reads in a clock."""
SM_SUBGROUPS = 32
"""Those of one band and one octet that an SM's registers hold."""
SPLIT_BYTES = 4 * 8 * (16 + 4)
"""The shared memory for their sums, in the epilogue."""
WIDE_TIME = 1.5
"""Of a wide tile, over that of one half as wide, as both are bound by what they read."""
WIDE_K = 1024
"""With a shorter K, the epilogue counts too, and a wide tile has no other block to hide it."""


class Tile(NamedTuple):
    """`mma_tile.comp` explains the first four. A part with several matmuls has fewer bands."""

    octets: int
    bands: int
    across: int
    splits: int
    stage: int  # the most pieces of activations that are fetched at once

    @property
    def rows(self) -> int:
        return 8 * self.octets

    @property
    def threads(self) -> int:
        return 32 * self.across * self.splits

    def bands_of(self, matmuls: list[Matmul]) -> int:
        wide = any(x.dtype == "f32" for x in matmuls)
        return max(self.bands // len(matmuls) // (1 + wide), 1)

    def columns(self, matmuls: list[Matmul]) -> int:
        return 16 * self.bands_of(matmuls) * self.across


Parts = list[tuple[int, list[Matmul]]]
"""The width and the matmuls of each part."""


def _parts(program: Program) -> Parts:
    return [(x.width, list(matmuls_of(program, x).values())) for x in program.parts]


def best_tile(
    program: Program, gpu: Gpu, rows: int, matrices: int, routing: ExpertRouting | None
) -> Tile:
    """For so many rows of each of so many matrices, which `routing` may sort by expert."""
    if routing:
        mean = ceil_div(matrices, routing.experts)
        rows = mean + int(2 * math.sqrt(mean))  # most experts then need one tile
        return _cheapest(program, gpu, rows, routing.experts)
    parts = _parts(program)
    if rows <= 8 and any(x.dtype in FORMATS for _, matmuls in parts for x in matmuls):
        return _narrow_tile(parts, matrices, gpu)
    return _cheapest(program, gpu, rows, matrices)


def _narrow_tile(parts: Parts, matrices: int, gpu: Gpu) -> Tile:
    """One octet is bound by latency, so K is split among as many subgroups as run at once."""
    bands = matrices * sum(ceil_div(width, 16) * len(matmuls) for width, matmuls in parts)
    splits = min(max(SM_SUBGROUPS * gpu.sm_count // bands, 4), 16, gpu.max_threads // 32)
    steps = ceil_div(max(x.dot.k for _, matmuls in parts for x in matmuls), K_STEP)
    room = gpu.shared_bytes // (SPLIT_BYTES * max(len(matmuls) for _, matmuls in parts))
    return Tile(1, 1, 1, power_below(min(splits, steps, room)), 4)


def wide_tile(program: Program, gpu: Gpu, rows: int, matrices: int) -> Tile | None:
    """For f16 weights, twice the tile that shared memory holds, if its waves end sooner.
    Weights of f32 gain no width from it, but may come along."""
    parts = _parts(program)
    every = [x for _, own in parts for x in own]
    plain = all(x.dtype in ("f16", "f32") and has_aligned_fragments(x.dot) for x in every)
    if not plain or min(x.dot.k for x in every) < WIDE_K or any(len(x) > 2 for _, x in parts):
        return None
    tile = Tile(16, 2, 8, 1, min(gpu.shared_bytes // (2 * 16 * CHUNK_BYTES), 2))

    row_tiles = ceil_div(rows, tile.rows) * matrices
    wide = sum(ceil_div(width, tile.columns(own)) for width, own in parts)
    shared = sum(ceil_div(width * len(own), tile.rows) for width, own in parts)  # square tiles
    wide, shared = (ceil_div(x * row_tiles, gpu.sm_count) for x in (wide, shared))
    fits = tile.stage and tile.threads <= gpu.max_threads
    return tile if fits and WIDE_TIME * wide < shared else None


@functools.lru_cache(4096)
def _cheapest(program: Program, gpu: Gpu, rows: int, matrices: int) -> Tile:
    parts = _parts(program)
    tiles = _candidates([matmuls for _, matmuls in parts], ceil_div(rows, 8), gpu)
    return min(tiles, key=lambda x: _clocks(x, parts, ceil_div(rows, x.rows) * matrices, gpu))


def _candidates(parts: list[list[Matmul]], octets: int, gpu: Gpu) -> Iterator[Tile]:
    steps = ceil_div(max(x.dot.k for matmuls in parts for x in matmuls), K_STEP)
    heights = {ceil_div(octets, ceil_div(octets, most)) for most in (4, 8)}
    heights.add(min(octets, MAX_SUMS // 2))
    for height in sorted(heights, reverse=True):
        for bands, across, splits in SHAPES:
            tile = Tile(height, bands, across, splits, 1)
            sums = height * max(tile.bands_of(x) * len(x) for x in parts)
            staged = 2 * splits * height * CHUNK_BYTES * (across > 1)
            room = min(STAGED_BYTES * tile.threads, gpu.shared_bytes)
            stage = min(4, MAX_LOADS * across // height, room // staged if staged else 4)
            if stage and sums <= MAX_SUMS and splits <= steps and tile.threads <= gpu.max_threads:
                yield tile._replace(stage=power_below(stage))


def _clocks(tile: Tile, parts: Parts, row_tiles: int, gpu: Gpu) -> float:
    """An SM is bound by its instructions, by its reads, or by the latency of each turn."""
    blocks, busy, longest = 0, 0.0, 0.0
    for width, matmuls in parts:
        bands, count = tile.bands_of(matmuls), row_tiles * ceil_div(width, tile.columns(matmuls))
        work = nbytes = 0.0
        for x in matmuls:
            decoding = DECODE // 5 if x.dtype == "f16" else DECODE
            work += x.dot.k / K_STEP * bands * (2 * decoding + 8 * tile.octets * PRODUCT)
            nbytes += x.row_bytes * tile.columns(matmuls)
        k = max(x.dot.k for x in matmuls)
        blocks += count
        busy += count * max(work * tile.across / 4, (nbytes + 2 * k * tile.rows) / L2_BYTES)
        longest = max(longest, (work + k / K_STEP * LATENCY) / tile.splits)
    each = ceil_div(blocks, gpu.sm_count)
    resident = max((512 if tile.octets * tile.bands <= 2 else 256) // tile.threads, 1)
    waves = ceil_div(each, resident)
    return max(each * busy / blocks, waves * longest) + waves * FIXED
