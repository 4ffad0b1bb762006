"""Chooses a GEMM's tiles and split-K factors, by a cost model that `ggpy tune` calibrates."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ggpy.codegen.gpu.matmul import matmuls_of
from ggpy.codegen.ir.program import Program, RowProgram
from ggpy.graph.dims import smaller
from ggpy.quant.decoders import FORMATS
from ggpy.rounding import ceil_div, power_above
from ggpy_cuda.ops.matmul import gemm_cost
from ggpy_cuda.ops.matmul.mainloop import LINE_BYTES, loops_of, rings_of, stream_of
from ggpy_cuda.ops.matmul.tiles import WARP_COLUMNS, Tiles, staging_floats
from ggpy_cuda.runtime.launch import THREADS, Gpu

TILE_ROWS = (8, 16, 32, 48, 64, 80, 96, 128, 192, 256)
TILE_FLOPS = {
    "32x64": 1.8e14,
    "32x128": 2.7e14,
    "64x64": 2.8e14,
    "64x128": 4e14,
    "128x128": 5.1e14,
    "128x256": 5.8e14,
    "256x128": 6.6e14,
}
"""The shapes that `form=` takes, as rows by columns, and what an H100 reaches on F16 weights."""

MMA_SYNC_ROWS = 128
"""With more, its operands no longer fit in the registers beside the sums."""
MAX_SUMS = 128
"""The accumulators that a thread may hold."""
MAX_SPLITS = 16
COUNTERS = 1024
"""As in encodings.cuh: the most blocks that a split-K launch may have."""
REST_HANDICAP = 1.07
"""Splitting the last wave gains about this much less on an H100 than the cost model says."""
F32_PASSES = 32
"""A product in f32 takes as long as this many on tensor cores."""

BLOCKS = ((128, 1, 2), (256, 1, 2), (256, 1, 1), (256, 2, 1))
"""The kinds of block: its threads, its bands of columns, and how many share an SM."""
SMALL_BLOCKS = ((128, 1, 2), (128, 1, 4))
"""Where both fit, the shortest tiles are quicker with these alone."""
LONE_WARPGROUP = (128, 1, 1)
"""With few rows, it is too few warps to keep up with memory."""


class Tiling(NamedTuple):
    tiles: Tiles
    splits: tuple[int, ...]
    seconds: float
    split_tiles: int = COUNTERS  # only a part's last so many tiles are split

    def blocks(self, program: Program, row_tiles: int) -> tuple[int, int]:
        """How many the launch has, and how many of those split K."""
        whole = split = 0
        for part, columns, splits in zip(program.parts, self.tiles.columns, self.splits):
            tiles = row_tiles * ceil_div(part.width, columns)
            own = smaller(tiles, self.split_tiles) if splits > 1 else 0
            whole, split = whole + tiles - own, split + own * splits
        return whole + split, split


class Problem(NamedTuple):
    """The rows of a matmul program: `period` for each of some matrices. If they are `grouped` by
    expert, that is their mean."""

    period: int
    matrices: int
    grouped: bool


@functools.lru_cache(1024)
def tiling_of(
    program: Program, tensor_cores: bool, gpu: Gpu, problem: Problem, form: str | None
) -> Tiling:
    """`form` may name a shape. A program that does not fit it gets the nearest that it does."""
    choices = list(candidates(program, gpu) if tensor_cores else ())
    choices = choices or list(_f32_candidates(program, gpu))
    if form in TILE_FLOPS:
        nearest = min(_distance(x, form) for x in choices)
        choices = [x for x in choices if _distance(x, form) == nearest]
    else:
        enough = min((x.rows for x in choices if x.rows >= 2 * problem.period), default=math.inf)
        choices = [x for x in choices if problem.period / 4 <= x.rows <= enough] or choices
    tilings = (each for x in choices for each in tilings_with(program, gpu, problem, x))
    return min(tilings, key=lambda tiling: tiling.seconds)


def candidates(program: Program, gpu: Gpu) -> Iterator[Tiles]:
    def fitting(rows: int, kinds: Iterable[tuple[int, int, int]]) -> Iterator[Tiles]:
        for threads, bands, blocks_per_sm in kinds:
            band = threads // 32 * WARP_COLUMNS
            widened = [len(x.find("dot")) == 1 and x.width > band for x in program.parts]
            columns = tuple(band * (bands if wide else 1) for wide in widened)
            tiles = Tiles(True, rows, columns, threads, blocks_per_sm)
            if (bands == 1 or any(widened)) and _fits(program, gpu, tiles):
                yield tiles

    for rows in (x for x in TILE_ROWS if gpu.wgmma or x <= MMA_SYNC_ROWS):
        small = list(fitting(rows, SMALL_BLOCKS)) if rows == TILE_ROWS[0] else []
        usual = small if len(small) == len(SMALL_BLOCKS) else list(fitting(rows, BLOCKS))
        yield from usual
        if rows > 32 or not usual:
            yield from fitting(rows, [LONE_WARPGROUP])


def _fits(program: Program, gpu: Gpu, tiles: Tiles) -> bool:
    for part, columns in zip(program.parts, tiles.columns):
        loops = [list(loop.values()) for loop in loops_of(program, part)]
        raw_words = max(sum(stream_of(x.dtype).raw_words for x in loop) for loop in loops)
        sums = tiles.sums(part, columns)
        others = 4 * raw_words + 48 + (0 if gpu.wgmma else tiles.rows // 4)
        cramped = tiles.registers < 255 and sums + others > tiles.registers
        # With mma.sync, decoding a second band of columns costs more than sharing the loads saves.
        if sums > MAX_SUMS or cramped or (raw_words and columns > tiles.band and not gpu.wgmma):
            return False
        rings = (rings_of(loop, tiles, columns, gpu).shared_bytes for loop in loops)
        if max(4 * staging_floats(part, tiles.rows, columns), *rings) > tiles.budget(gpu):
            return False
    return True


def _f32_candidates(program: Program, gpu: Gpu) -> Iterator[Tiles]:
    def narrowed(part: RowProgram, rows: int, columns: int) -> int:
        columns = min(columns, max(power_above(part.width), 64))
        while columns > 32 and not (
            4 * staging_floats(part, rows, columns) <= gpu.shared_bytes
            and len(part.find("dot")) * rows * columns <= MAX_SUMS * THREADS
        ):
            columns //= 2
        return columns

    for rows, most in [(16, 128), (64, 64), (64, 128)]:
        columns = tuple(narrowed(part, rows, most) for part in program.parts)
        floats = map(staging_floats, program.parts, [rows] * len(columns), columns)
        if 4 * max(floats) <= gpu.shared_bytes:
            yield Tiles(False, rows, columns, THREADS, 1)


def tilings_with(program: Program, gpu: Gpu, problem: Problem, tiles: Tiles) -> Iterator[Tiling]:
    """Without split-K, and with each amount of it that may help. Splits make the parts' blocks
    about equally long."""
    period, _, grouped = problem
    # Some experts get more rows than the mean: allow for two standard deviations.
    row_tiles = ceil_div(period + grouped * math.isqrt(4 * period), tiles.rows)
    works = [
        _work(program, part, gpu, tiles, columns, problem, row_tiles)
        for part, columns in zip(program.parts, tiles.columns)
    ]
    sizes = [gemm_cost.mainloop(work, 1, tiles.threads, gpu.sm_count) for work in works]
    most = [min(work.k_iterations, MAX_SPLITS) for work in works]
    may_split = not grouped and sum(work.tiles for work in works) < 2 * gpu.sm_count
    limits = {size / n for size in sizes for n in range(1, MAX_SPLITS + 1) if may_split}
    choices = (
        tuple(min(math.ceil(x / limit - 1e-9), n) for x, n in zip(sizes, most))
        for limit in [max(sizes), *sorted(limits, reverse=True)]
    )
    slowdown, shape = _slowdown(tiles, gpu), (tiles.threads, tiles.blocks_per_sm, gpu.sm_count)
    for splits in dict.fromkeys(choices):
        if max(splits) == 1 or sum(n * x.tiles for n, x in zip(splits, works)) <= COUNTERS:
            yield Tiling(tiles, splits, slowdown * gemm_cost.seconds(works, splits, *shape))
    for splits, seconds, rest in () if grouped else _with_the_rest_split(works, *shape):
        yield Tiling(tiles, splits, slowdown * REST_HANDICAP * seconds, rest)


def _with_the_rest_split(
    works: list[gemm_cost.Work], threads: int, blocks_per_sm: int, sm_count: int
) -> Iterator[tuple[tuple[int, ...], float, int]]:
    """The tiles past the last full wave would leave most SMs idle. Splitting only those spreads
    them over the GPU. Gives the splits, the seconds, and how many tiles are split."""
    shape, wave = (threads, blocks_per_sm, sm_count), blocks_per_sm * sm_count
    full, rest = divmod(sum(work.tiles for work in works), wave)
    at, most = max(enumerate(works), key=lambda x: x[1].tiles)
    if not (full and 0 < rest < most.tiles):
        return
    whole = [*works[:at], most._replace(tiles=most.tiles - rest), *works[at + 1 :]]
    seconds = gemm_cost.seconds(whole, [1] * len(whole), *shape)
    for n in range(2, min(most.k_iterations, MAX_SPLITS, min(2 * wave, COUNTERS) // rest) + 1):
        more = gemm_cost.seconds([most._replace(tiles=rest)], [n], *shape)
        yield tuple(n if i == at else 1 for i in range(len(works))), seconds + more, rest


def _work(
    program: Program,
    part: RowProgram,
    gpu: Gpu,
    tiles: Tiles,
    columns: int,
    problem: Problem,
    row_tiles: int,
) -> gemm_cost.Work:
    matmuls, loops = matmuls_of(program, part).values(), loops_of(program, part)
    streams = [(x.dot.k, stream_of(x.dtype)) for x, *_ in map(dict.values, loops)]
    passes = [stream_of(x.dtype).passes if tiles.tensor_cores else F32_PASSES for x in matmuls]
    # With mma.sync each warp loads all activations, once for the products that share them.
    sharing = len(matmuls) * columns / tiles.band / len(loops)
    loads = 1 + 2 / sharing if tiles.tensor_cores and not gpu.wgmma else 1
    rows = min(problem.period, tiles.rows)
    return gemm_cost.Work(
        tiles=problem.matrices * row_tiles * ceil_div(part.width, columns),
        k_iterations=max(ceil_div(k, stream.k_tile) for k, stream in streams),
        weights=sum(columns * x.dot.k for x in matmuls),
        quantised=sum(columns * x.dot.k for x in matmuls if x.dtype in FORMATS),
        products=loads * sum(tiles.rows * columns * x.dot.k * n for x, n in zip(matmuls, passes)),
        weight_bytes=sum(columns * x.row_bytes for x in matmuls),
        reuse=row_tiles,
        activation_bytes=sum(k / x.k_tile * x.slices * tiles.rows * LINE_BYTES for k, x in streams),
        sums=len(matmuls) * rows * columns,
        passes=max(ceil_div(rows * tiles.epilogue_lanes(columns), tiles.threads), 1),
    )


def _distance(tiles: Tiles, shape: str) -> tuple[int, int]:
    rows, columns = map(int, shape.split("x"))
    return abs(tiles.rows - rows), abs(max(tiles.columns) - columns)


def _slowdown(tiles: Tiles, gpu: Gpu) -> float:
    """How much slower than an H100 this GPU was on the nearest shape, if it has been tuned."""
    measured = {shape: flops for shape, flops in gpu.tile_flops if shape in TILE_FLOPS}
    nearest = min(measured, key=lambda shape: _distance(tiles, shape), default=None)
    return TILE_FLOPS[nearest] / measured[nearest] if nearest else 1
