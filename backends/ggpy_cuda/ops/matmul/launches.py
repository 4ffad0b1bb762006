"""Chooses between the matvec kernel and the GEMM for a matmul program, and sizes the launches."""

import functools

from ggpy import Options, Span, Tensor
from ggpy.codegen.gpu.matmul import ExpertRouting, by_rows, matmuls_of
from ggpy.codegen.ir.lower import Lowered, lower
from ggpy.codegen.ir.program import PERIOD, ROWS, Program
from ggpy.graph.dims import smaller, upper
from ggpy.rounding import ceil_div, power_above, round_up
from ggpy_cuda.kernels.source import header, named_launch, program_launch, render
from ggpy_cuda.ops.matmul.gemm import gemm_kernels
from ggpy_cuda.ops.matmul.matvec import (
    SECTOR,
    holds_rows,
    is_sparse,
    matvec_kernel,
    shared_matvec_kernel,
)
from ggpy_cuda.ops.matmul.tiling import COUNTERS, TILE_ROWS, Problem, Tiling, tiling_of
from ggpy_cuda.runtime.launch import Gpu, Launch, Scratch

SHARED_ROWS = 4
"""Up to this many rows of one matrix share a matvec's blocks. More are quicker on tensor cores."""
FEW_ROWS = 2
"""Up to this many rows for each of several matrices, a matvec for each row beats a GEMM."""
CONCURRENT_ROWS = 16, 64
"""Such matvecs divide the SMs among up to 16 rows at once, or among 64 if there are more still."""
MAX_EXPERTS = 8192
RANGES = (1, 2, 4, 8, *range(16, 161, 16), *range(192, 321, 32), *range(384, 641, 64))
RANGES += (*range(768, 1281, 128), 1536, 1792, 2048, 3072, 4096, 8192)
"""A run-time number of rows gets the tiles that are best for the next of these."""
THRESHOLDS = {"rows": [FEW_ROWS, SHARED_ROWS, *TILE_ROWS], "experts": [MAX_EXPERTS]}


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
    fast = options.precision == "fast"
    ids = routing.ids.base if routing and _has_settled_weights(lowered.program) else None
    routing = routing if routing and _sorts(routing, matrices) else None
    tensor_cores = fast and gpu.architecture >= 80 and gpu.weights_fit_f16
    if routing is None:
        is_shared = matrices == 1 and period > 1 and not is_sparse(lowered.program)
        launch = None
        if is_shared and period <= SHARED_ROWS:
            launch = _shared_matvec(lowered, fast, gpu, period, tensor_cores)
        if not launch and period <= FEW_ROWS and not (is_shared and tensor_cores):
            launch = _matvec_for_each_row(lowered, fast, gpu, period * matrices, ids)
        if launch:
            return [launch._replace(reads_once=True, results=_results(lowered))]
    problem = Problem(period, matrices, grouped=False)
    if routing:
        problem = Problem(ceil_div(matrices, routing.experts), routing.experts, grouped=True)
    tiling = tiling_of(lowered.program, tensor_cores, gpu, problem, options.form)
    return _gemm_launches(lowered, gpu, tiling, problem, routing)


def _shared_matvec(
    lowered: Lowered, fast: bool, gpu: Gpu, most: int, tensor_cores: bool
) -> Launch | None:
    if tensor_cores and not holds_rows(lowered.program, power_above(most)):
        return None
    code, blocks, _ = shared_matvec_kernel(lowered.program, fast, gpu, power_above(most))
    fits = code.shared_bytes <= gpu.shared_bytes // (1 + gpu.has_pdl)
    return program_launch(code, lowered, blocks * smaller(lowered.sizes[ROWS], 1)) if fits else None


def _matvec_for_each_row(
    lowered: Lowered, fast: bool, gpu: Gpu, most: int, ids: Tensor | None
) -> Launch | None:
    few, many = CONCURRENT_ROWS
    concurrent_rows = many if most > many else min(power_above(most), few)
    code, blocks, scratch = matvec_kernel(
        lowered.program, fast, gpu, concurrent_rows, ids is not None
    )
    launch = program_launch(code, lowered, blocks * lowered.sizes[ROWS], scratch=scratch * most)
    return launch._replace(ids=ids) if code.shared_bytes <= gpu.shared_bytes else None


def _has_settled_weights(program: Program) -> bool:
    dots = (x.dot for part in program.parts for x in matmuls_of(program, part).values())
    return all(program.parameters[x.weights.buffer].settled for x in dots)


def _sorts(routing: ExpertRouting, rows: int) -> bool:
    """Whether the rows are too many for a matvec, and the sorting kernel can hold them."""
    few = max(CONCURRENT_ROWS[0], routing.experts)
    return few < rows < 2**28 and routing.experts <= MAX_EXPERTS


def _gemm_launches(
    lowered: Lowered, gpu: Gpu, tiling: Tiling, most: Problem, routing: ExpertRouting | None
) -> list[Launch]:
    program, rows, period = lowered.program, lowered.sizes[ROWS], lowered.sizes[PERIOD]
    gemm, tile_rows = gemm_kernels(program, gpu, tiling.tiles, most.grouped), tiling.tiles.rows
    row_tiles = ceil_div(period, tile_rows) * (rows // period)
    _, split_blocks = tiling.blocks(program, ceil_div(most.period, tile_rows) * most.matrices)
    grouping, spare_words = [], split_blocks * gemm.block_floats
    if routing:
        row_tiles = routing.tiles(tile_rows)
        grouping = [_sort_by_expert(*routing, tile_rows, row_tiles)]
        spare_words = 2 * rows + 2 * row_tiles
    activations_at = round_up(4 * (COUNTERS + spare_words), 256)
    scratch = activations_at + min(upper(rows), most.period * most.matrices) * gemm.row_bytes
    prologue_blocks = max(gemm.bodies, key=lambda body: body.row_threads).blocks(rows)
    numbers = activations_at, row_tiles, tiling.split_tiles, *tiling.splits
    (blocks, _), tall = tiling.blocks(program, row_tiles), len(gemm.bodies)
    tiles = program_launch(gemm.tiles, lowered, blocks, *numbers, scratch=scratch)
    reads_once = most.matrices == 1 and most.period <= tile_rows
    return [
        *grouping,
        program_launch(
            gemm.prologue, lowered, prologue_blocks, activations_at, tall=tall, scratch=scratch
        ),
        tiles._replace(reads_once=reads_once, results=_results(lowered)),
    ]


def _results(lowered: Lowered) -> tuple[Tensor, ...]:
    """What the epilogues write along rows of whole sectors, and nothing else touches."""
    program, written = lowered.program, set[int]()
    others = {x.access.buffer for own in program.prologues for x in own.stores}
    for own in (*program.parts, *program.prologues):
        others.update(own.values[at].data.buffer for at in own.find("load"))
    for part in program.parts:
        for access, _, value, per_row in part.stores:
            is_dense = access.stride == 1 and part.values[value].wide and not per_row
            is_aligned = access.alignment % SECTOR == part.width % SECTOR == 0
            (written if is_dense and is_aligned else others).add(access.buffer)
    tensors = (lowered.tensors[at] for at in sorted(written - others))
    return tuple(x for x in tensors if not x.op.overwrites)


def _sort_by_expert(ids: Tensor, experts: int, tile_rows: int, tiles: int) -> Launch:
    arguments = {"ids": ids, "scratch": Scratch(0), "rows": ids.size}
    arguments |= {f"ids_stride{axis}": x for axis, x in enumerate(ids.layout.strides)}
    arguments |= {"experts": experts, "tile_rows": tile_rows, "tiles": tiles}
    source, headers = render("sort_by_expert.cu", chosen=ids.shape[1]), [header("encodings.cuh")]
    return named_launch(
        "group", source, arguments, 1, headers=headers, threads=1024, shared_bytes=4 * MAX_EXPERTS
    )
