"""Chooses between the matvec kernel and the GEMM for a matmul program, and sizes the launches."""

from ggpy import Span, Tensor
from ggpy.codegen.gpu.matmul import ExpertRouting, matmuls_of
from ggpy.codegen.gpu.quant_source import decoder_source
from ggpy.codegen.ir.lower import Lowered, lower
from ggpy.codegen.ir.program import PERIOD, ROWS, Program
from ggpy.quant.decoders import FORMATS
from ggpy.rounding import ceil_div, power_above, round_up
from ggpy_cuda.kernels.source import header, named_launch, program_launch, render
from ggpy_cuda.ops.matmul.gemm import gemm_kernels
from ggpy_cuda.ops.matmul.matvec import matvec_kernel
from ggpy_cuda.ops.matmul.tiling import COUNTERS, TILE_ROWS, Problem, tiling_of
from ggpy_cuda.runtime.launch import Gpu, Launch, Scratch

FEW_ROWS = 2
"""Up to this many rows for each matrix, a matvec for each row is faster than a GEMM."""
CHEAP_OPERATIONS, MOST_COSTLY_WEIGHTS = 48, 32e6
"""A format is costly to decode past the first, and two rows take the GEMM past the second."""
MAX_CONCURRENT_ROWS = 16
"""A matvec divides the SMs among up to this many rows."""
MAX_EXPERTS = 8192
THRESHOLDS = {"rows": [FEW_ROWS, *TILE_ROWS], "experts": [MAX_EXPERTS]}


def matmul_launches(span: Span, gpu: Gpu) -> list[Launch]:
    lowered, fast = lower(span), span.options.precision == "fast"
    rows, period = lowered.sizes[ROWS], lowered.sizes[PERIOD]
    routing = _routing(span)
    tensor_cores = fast and gpu.architecture >= 80 and gpu.weights_fit_f16
    most = 1 if tensor_cores and _slow_to_decode(lowered.program) else FEW_ROWS
    if period <= most and routing is None:
        concurrent_rows = min(power_above(rows), MAX_CONCURRENT_ROWS)
        code, blocks, scratch = matvec_kernel(lowered.program, fast, gpu, concurrent_rows)
        if code.shared_bytes <= gpu.shared_bytes:
            launch = program_launch(code, lowered, blocks * rows, scratch=scratch * rows)
            return [launch._replace(reads_once=True)]
    return _gemm_launches(lowered, tensor_cores, gpu, span.options.form, routing)


def _slow_to_decode(program: Program) -> bool:
    """Whether decoding the weights again for a second row costs more than a GEMM's extra kernel."""
    costly = (
        part.width * x.dot.k
        for part in program.parts
        for x in matmuls_of(program, part).values()
        if x.dtype in FORMATS and decoder_source(x.dtype).operations > CHEAP_OPERATIONS
    )
    return sum(costly) > MOST_COSTLY_WEIGHTS


def _routing(span: Span) -> ExpertRouting | None:
    """The routing, if its rows are too many for a matvec and the sorting kernel can hold it."""
    found = ExpertRouting.of(span)
    if found and MAX_CONCURRENT_ROWS < found.ids.size < 2**28 and found.experts <= MAX_EXPERTS:
        return found
    return None


def _gemm_launches(
    lowered: Lowered,
    tensor_cores: bool,
    gpu: Gpu,
    form: str | None,
    routing: ExpertRouting | None,
) -> list[Launch]:
    program, rows, grouped = lowered.program, lowered.sizes[ROWS], routing is not None
    period = ceil_div(rows, routing.experts) if routing else lowered.sizes[PERIOD]
    matrices = routing.experts if routing else rows // period
    tiling = tiling_of(program, tensor_cores, gpu, Problem(period, matrices, grouped), form)
    gemm, tile_rows = gemm_kernels(program, gpu, tiling.tiles, grouped), tiling.tiles.rows
    row_tiles = routing.tiles(tile_rows) if routing else ceil_div(period, tile_rows) * matrices
    blocks, numbers = row_tiles * tiling.blocks_per_row_tile(program), (row_tiles, *tiling.splits)
    grouping, spare_words = [], blocks * gemm.block_floats if max(tiling.splits) > 1 else 0
    if routing:
        grouping = [_sort_by_expert(*routing, tile_rows, row_tiles)]
        spare_words = 2 * rows + 2 * row_tiles
    activations_at = round_up(4 * (COUNTERS + spare_words), 256)
    scratch = activations_at + rows * gemm.row_bytes
    prologue_blocks, tall = max(body.blocks(rows) for body in gemm.bodies), len(gemm.bodies)
    tiles = program_launch(gemm.tiles, lowered, blocks, activations_at, *numbers, scratch=scratch)
    return [
        *grouping,
        program_launch(
            gemm.prologue, lowered, prologue_blocks, activations_at, tall=tall, scratch=scratch
        ),
        tiles._replace(reads_once=row_tiles == 1),
    ]


def _sort_by_expert(ids: Tensor, experts: int, tile_rows: int, tiles: int) -> Launch:
    arguments = {"ids": ids, "scratch": Scratch(0), "rows": ids.size}
    arguments |= {f"ids_stride{axis}": x for axis, x in enumerate(ids.layout.strides)}
    arguments |= {"experts": experts, "tile_rows": tile_rows, "tiles": tiles}
    source, headers = render("sort_by_expert.cu", chosen=ids.shape[1]), [header("encodings.cuh")]
    return named_launch(
        "group", source, arguments, 1, headers=headers, threads=1024, shared_bytes=4 * MAX_EXPERTS
    )
