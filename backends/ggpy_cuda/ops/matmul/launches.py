"""Chooses between the matvec kernel and the GEMM for a matmul program, and sizes the launches."""

import functools

from ggpy import Options, Span, Tensor
from ggpy.codegen.gpu.matmul import ExpertRouting, by_rows, matmuls_of
from ggpy.codegen.gpu.quant_source import decoder_source
from ggpy.codegen.ir.lower import Lowered, lower
from ggpy.codegen.ir.program import PERIOD, ROWS, Program
from ggpy.graph.dims import upper
from ggpy.quant.decoders import FORMATS
from ggpy.rounding import ceil_div, power_above, round_up
from ggpy_cuda.kernels.source import header, named_launch, program_launch, render
from ggpy_cuda.ops.matmul.gemm import gemm_kernels
from ggpy_cuda.ops.matmul.matvec import matvec_kernel
from ggpy_cuda.ops.matmul.tiling import COUNTERS, TILE_ROWS, Problem, Tiling, tiling_of
from ggpy_cuda.runtime.launch import Gpu, Launch, Scratch

FEW_ROWS = 2
"""Up to this many rows for each matrix, a matvec for each row is faster than a GEMM."""
CHEAP_OPERATIONS, MOST_COSTLY_WEIGHTS = 48, 32e6
"""A format is costly to decode past the first, and two rows take the GEMM past the second."""
MAX_CONCURRENT_ROWS = 16
"""A matvec divides the SMs among up to this many rows."""
MAX_EXPERTS = 8192
RANGES = (1, 2, 4, 8, *range(16, 161, 16), *range(192, 321, 32), *range(384, 641, 64))
RANGES += (*range(768, 1281, 128), 1536, 1792, 2048, 3072, 4096, 8192)
"""A run-time number of rows gets the tiles that are best for the next of these."""
THRESHOLDS = {"rows": [FEW_ROWS, *TILE_ROWS], "experts": [MAX_EXPERTS]}


def matmul_launches(span: Span, gpu: Gpu) -> list[Launch]:
    lowered, routing = lower(span), ExpertRouting.of(span)
    build = functools.partial(_up_to, lowered, routing, span.options, gpu)
    return by_rows(lowered, routing, RANGES, build)


def _up_to(
    lowered: Lowered,
    routing: ExpertRouting | None,
    options: Options,
    gpu: Gpu,
    period: int,
    matrices: int,
) -> list[Launch]:
    rows, fast = lowered.sizes[ROWS], options.precision == "fast"
    routing = routing if routing and _sorts(routing, matrices) else None
    tensor_cores = fast and gpu.architecture >= 80 and gpu.weights_fit_f16
    most = 1 if tensor_cores and _slow_to_decode(lowered.program) else FEW_ROWS
    if period <= most and routing is None:
        concurrent_rows = min(power_above(period * matrices), MAX_CONCURRENT_ROWS)
        code, blocks, scratch = matvec_kernel(lowered.program, fast, gpu, concurrent_rows)
        if code.shared_bytes <= gpu.shared_bytes:
            scratch *= period * matrices
            launch = program_launch(code, lowered, blocks * rows, scratch=scratch)
            return [launch._replace(reads_once=True)]
    problem = Problem(period, matrices, grouped=False)
    if routing:
        problem = Problem(ceil_div(matrices, routing.experts), routing.experts, grouped=True)
    tiling = tiling_of(lowered.program, tensor_cores, gpu, problem, options.form)
    return _gemm_launches(lowered, gpu, tiling, problem, routing)


@functools.lru_cache(1024)
def _slow_to_decode(program: Program) -> bool:
    """Whether decoding the weights again for a second row costs more than a GEMM's extra kernel."""
    costly = (
        part.width * x.dot.k
        for part in program.parts
        for x in matmuls_of(program, part).values()
        if x.dtype in FORMATS and decoder_source(x.dtype).operations > CHEAP_OPERATIONS
    )
    return sum(costly) > MOST_COSTLY_WEIGHTS


def _sorts(routing: ExpertRouting, rows: int) -> bool:
    """Whether the rows are too many for a matvec, and the sorting kernel can hold them."""
    few = max(MAX_CONCURRENT_ROWS, routing.experts)
    return few < rows < 2**28 and routing.experts <= MAX_EXPERTS


def _gemm_launches(
    lowered: Lowered, gpu: Gpu, tiling: Tiling, most: Problem, routing: ExpertRouting | None
) -> list[Launch]:
    program, rows, period = lowered.program, lowered.sizes[ROWS], lowered.sizes[PERIOD]
    gemm, tile_rows = gemm_kernels(program, gpu, tiling.tiles, most.grouped), tiling.tiles.rows
    row_tiles = ceil_div(period, tile_rows) * (rows // period)
    across, grouping, spare_words = tiling.blocks_per_row_tile(program), [], 0
    if routing:
        row_tiles = routing.tiles(tile_rows)
        grouping = [_sort_by_expert(*routing, tile_rows, row_tiles)]
        spare_words = 2 * rows + 2 * row_tiles
    elif max(tiling.splits) > 1:
        spare_words = ceil_div(most.period, tile_rows) * most.matrices * across * gemm.block_floats
    activations_at = round_up(4 * (COUNTERS + spare_words), 256)
    scratch = activations_at + min(upper(rows), most.period * most.matrices) * gemm.row_bytes
    prologue_blocks = max(gemm.bodies, key=lambda body: body.row_threads).blocks(rows)
    numbers, tall = (activations_at, row_tiles, *tiling.splits), len(gemm.bodies)
    tiles = program_launch(gemm.tiles, lowered, row_tiles * across, *numbers, scratch=scratch)
    return [
        *grouping,
        program_launch(
            gemm.prologue, lowered, prologue_blocks, activations_at, tall=tall, scratch=scratch
        ),
        tiles._replace(reads_once=most.matrices == 1 and most.period <= tile_rows),
    ]


def _sort_by_expert(ids: Tensor, experts: int, tile_rows: int, tiles: int) -> Launch:
    arguments = {"ids": ids, "scratch": Scratch(0), "rows": ids.size}
    arguments |= {f"ids_stride{axis}": x for axis, x in enumerate(ids.layout.strides)}
    arguments |= {"experts": experts, "tile_rows": tile_rows, "tiles": tiles}
    source, headers = render("sort_by_expert.cu", chosen=ids.shape[1]), [header("encodings.cuh")]
    return named_launch(
        "group", source, arguments, 1, headers=headers, threads=1024, shared_bytes=4 * MAX_EXPERTS
    )
