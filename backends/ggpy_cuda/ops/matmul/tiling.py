"""Chooses a GEMM's tile shape and split-K factor, by a cost model that `ggpy tune` calibrates."""

import functools
import math
from typing import NamedTuple

from ggpy.codegen.gpu.matmul import Matmul, matmuls_of
from ggpy.codegen.ir.program import Program, RowProgram
from ggpy.quant.decoders import FORMATS
from ggpy.rounding import ceil_div, power_above
from ggpy_cuda.kernels.source import fragment_bytes, supports_cp_async
from ggpy_cuda.runtime.launch import THREADS, Gpu


class Shape(NamedTuple):
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"


TILE_FLOPS = {
    Shape(32, 64): 1.5e14,
    Shape(32, 128): 2.2e14,
    Shape(64, 64): 2.7e14,
    Shape(64, 128): 4.2e14,
    Shape(128, 128): 5e14,
    Shape(128, 256): 6e14,
}
"""What an H100 reaches with each shape, on F16 weights."""
EXACT_SHAPES = (Shape(64, 64), Shape(64, 128))
EXACT_FLOPS = 2e13

DECODE_ROWS, PREFILL_ROWS = 32, 512
IN_FLIGHT = 32 << 10
"""The bytes of weights that a block prefetches at once while the previous kernel runs."""
MAX_SUMS = 128 * THREADS
MAX_AHEAD = 16
MAX_SPLITS = 16
COUNTERS = 1024
"""As in encodings.cuh: the most blocks that a split-K launch may have."""
LINE_BYTES = 128

BLOCK_SECONDS, SPLIT_SECONDS = 2e-6, 1.5e-6
SECONDS_PER_SUM = 1.1e-10
"""For an SM to move one accumulator to or from memory."""
SECONDS_PER_WEIGHT = 7e-9
"""For each thread of a block to convert one weight."""
F32_SECONDS_PER_K = 1.5e-8
"""For each unit of K, at any tile width: splitting F32 weights stalls every K iteration."""


class Pipeline(NamedTuple):
    """The arguments of the template in pipeline.cuh, and what they imply."""

    type: str
    passes: int
    route: str
    stages: int
    ahead: int
    throttle: int
    shared_bytes: int


def pipeline_of(matmul: Matmul, shape: Shape, gpu: Gpu) -> Pipeline:
    type = "f16" if matmul.dtype == "f16" else "bf16"
    passes = {"bf16": 2, "f32": 3}.get(matmul.dtype, 1)
    k_tile, lag = 64 if passes == 1 else 32, int(gpu.wgmma)
    stage, converted = shape.rows * LINE_BYTES, (2 + lag) * shape.columns * LINE_BYTES
    if not supports_cp_async(matmul):
        route = "FETCHED"
    elif matmul.dtype == type:
        route, stage, converted = "COPIED", stage + shape.columns * LINE_BYTES, 0
    else:
        slots = ceil_div(shape.columns * k_tile // matmul.fragment, THREADS)
        route, stage = "STAGED", stage + slots * THREADS * fragment_bytes(matmul)
    fitting = (gpu.shared_bytes - converted) // stage - 1 - lag
    ahead = min(fitting, MAX_AHEAD, max(ceil_div(matmul.dot.k, k_tile) - 1, 2))
    stages = ahead + 1 + lag
    k_tile_bytes = shape.columns * k_tile * matmul.row_bytes / matmul.dot.k
    throttle = max(min(round(IN_FLIGHT / k_tile_bytes), ahead), 1)
    return Pipeline(type, passes, route, stages, ahead, throttle, stages * stage + converted)


def staging_floats(part: RowProgram, shape: Shape) -> int:
    return len(part.find("dot")) * shape.rows * (shape.columns + 8)


class Tiling(NamedTuple):
    shapes: tuple[Shape, ...]  # of each part; their rows are the same
    splits: tuple[int, ...]
    row_tiles: int
    blocks: int
    seconds: float


class _Tiler:
    """Finds the tiling of one program. `tensor_cores` says whether it may round."""

    def __init__(self, program: Program, tensor_cores: bool, gpu: Gpu) -> None:
        self._program, self._tensor_cores, self._gpu = program, tensor_cores, gpu
        measured = dict(gpu.tile_flops)
        self._flops = {shape: measured.get(str(shape), x) for shape, x in TILE_FLOPS.items()}
        self._choices = list(TILE_FLOPS if tensor_cores else EXACT_SHAPES)

    def tiling(self, period: int, matrices: int, form: str | None, grouped: bool) -> Tiling:
        """The tiling for `period` rows of each matrix. Only the best shapes for decode and for
        prefill compete, so that a program has two kernels at most; `form` may name another."""

        def best(shapes: list[Shape], rows: int) -> tuple[Shape, Tiling]:
            cuts = {shape: self._cut(shape, rows, matrices, grouped) for shape in shapes}
            return min(cuts.items(), key=lambda item: item[1].seconds)

        shapes = [shape for shape in self._choices if str(shape) == form]
        if not shapes:
            short = [shape for shape in self._choices if shape.rows <= DECODE_ROWS]
            shapes = [
                best(short or self._choices, DECODE_ROWS)[0],
                best(self._choices, PREFILL_ROWS)[0],
            ]
        return best(shapes, period)[1]

    def _cut(self, shape: Shape, period: int, matrices: int, grouped: bool) -> Tiling:
        parts = self._program.parts
        shapes = [self._narrowed(part, shape) for part in parts]
        if not all(map(self._fits, parts, shapes)) and shape.rows > 64:
            return self._cut(Shape(64, 128), period, matrices, grouped)
        row_tiles, rows = ceil_div(period, shape.rows) * matrices, min(period, shape.rows)
        tiles = [row_tiles * ceil_div(part.width, own.columns) for part, own in zip(parts, shapes)]
        whole = list(map(self._seconds, parts, shapes))
        sums = [len(part.find("dot")) * rows * own.columns for part, own in zip(parts, shapes)]

        def with_blocks_of(seconds: float) -> Tiling:
            splits = [min(math.ceil(own / seconds - 1e-9), MAX_SPLITS) for own in whole]
            times = [
                BLOCK_SECONDS
                + own / count
                + SECONDS_PER_SUM * size
                + (count > 1) * (SPLIT_SECONDS + SECONDS_PER_SUM * size * (count + 1))
                for own, count, size in zip(whole, splits, sums)
            ]
            counts = [count * own for count, own in zip(splits, tiles)]
            mean = sum(count * time for count, time in zip(counts, times)) / sum(counts)
            total = max(*times, mean * ceil_div(sum(counts), self._gpu.sm_count))
            return Tiling(tuple(shapes), tuple(splits), row_tiles, sum(counts), total)

        unsplit = with_blocks_of(max(whole))
        if grouped or unsplit.blocks >= self._gpu.sm_count:
            return unsplit
        limits = {own / count for own in whole for count in range(1, MAX_SPLITS + 1)}
        cuts = [cut for cut in map(with_blocks_of, sorted(limits)) if cut.blocks <= COUNTERS]
        return min([unsplit, *cuts], key=lambda tiling: tiling.seconds)

    def _narrowed(self, part: RowProgram, shape: Shape) -> Shape:
        """No wider than the part, or than registers and shared memory allow."""
        shape = Shape(shape.rows, min(shape.columns, max(power_above(part.width), 64)))
        while not self._fits(part, shape) and shape.columns > (64 if self._tensor_cores else 32):
            shape = Shape(shape.rows, shape.columns // 2)
        return shape

    def _fits(self, part: RowProgram, shape: Shape) -> bool:
        matmuls = matmuls_of(self._program, part).values()
        if 4 * staging_floats(part, shape) > self._gpu.shared_bytes:
            return False
        if len(matmuls) * max(shape.rows, 64) * shape.columns > MAX_SUMS:
            return False
        pipelines = (pipeline_of(matmul, shape, self._gpu) for matmul in matmuls)
        return not self._tensor_cores or all(pipeline.ahead >= 2 for pipeline in pipelines)

    def _seconds(self, part: RowProgram, shape: Shape) -> float:
        """The time for one SM to compute a tile over all of K."""
        seconds, area = 0.0, shape.rows * shape.columns
        like = min(self._flops, key=lambda x: (abs(x.rows * x.columns - area), x != shape))
        for matmul in matmuls_of(self._program, part).values():
            work = 2 * area * matmul.dot.k * self._gpu.sm_count
            if not self._tensor_cores:
                seconds += work / EXACT_FLOPS + 2e-8 * matmul.dot.k
                continue
            pipeline = pipeline_of(matmul, shape, self._gpu)
            seconds += work * min(pipeline.passes, 2) / self._flops[like]
            if pipeline.route != "COPIED":
                columns = max(shape.columns, THREADS // 2 * (matmul.dtype in FORMATS))
                seconds += SECONDS_PER_WEIGHT * columns * matmul.dot.k / THREADS
            if matmul.dtype == "f32":
                seconds += F32_SECONDS_PER_K * matmul.dot.k
        return seconds


@functools.lru_cache(1024)
def tiling_of(
    program: Program,
    tensor_cores: bool,
    gpu: Gpu,
    period: int,
    matrices: int,
    form: str | None,
    grouped: bool,
) -> Tiling:
    return _Tiler(program, tensor_cores, gpu).tiling(period, matrices, form, grouped)
