"""The launches of a matmul program."""

from ggpy import Span, Tensor
from ggpy.codegen.ir.lower import Lowered, lower
from ggpy.codegen.ir.program import PERIOD, ROWS
from ggpy.graph.op import Kind
from ggpy.graph.ops.matmul import mul_mat_id
from ggpy.rounding import ceil_div, power_above, round_up
from ggpy_cuda.gemm import gemm_kernels
from ggpy_cuda.launch import Card, Launch, Launches, Scratch
from ggpy_cuda.matvec import matvec_kernel
from ggpy_cuda.source import filled, header, named_launch, program_launch
from ggpy_cuda.tiling import COUNTERS, tiling_of

FEW_ROWS = 2
"""Up to this many rows for each matrix, reading it again from the cache beats a tile."""
MOST_SHARES = 16
"""The rows of a matvec share the processors, in up to this many parts."""
MOST_EXPERTS = 8192


def matmul_launches(span: Span) -> Launches:
    lowered, fast = lower(span), span.options.precision == "fast"
    rows, period = lowered.sizes[ROWS], lowered.sizes[PERIOD]
    routing = _routing(span)

    def launches(card: Card) -> list[Launch]:
        if period <= FEW_ROWS and routing is None:
            shares = min(power_above(rows), MOST_SHARES)
            code, blocks, scratch = matvec_kernel(lowered.program, fast, card, shares)
            if code.shared_bytes <= card.shared_bytes:
                launch = program_launch(code, lowered, blocks * rows, scratch=scratch * rows)
                return [launch._replace(reads_once=True)]
        tensor_cores = fast and card.architecture >= 80
        return _in_tiles(lowered, tensor_cores, card, span.options.form, routing)

    return launches


def _routing(span: Span) -> tuple[Tensor, int] | None:
    """The ids that send rows to experts, as a matrix, and the number of experts: if all matmuls
    agree on them, and there are rows enough that sorting them saves reading weights."""
    matmuls = span.nodes_of(Kind.MATMUL)
    if any(node.op is not mul_mat_id for node in matmuls):
        return None
    ways = {(ids.base, ids.layout, w.shape[0]) for w, _, ids in (x.inputs for x in matmuls)}
    w, _, ids = matmuls[0].inputs
    ids, experts = ids.reshape(-1, ids.shape[-1]), w.shape[0]
    in_memory = ids.base in span.inputs and ids.base.literal is None
    worthwhile = max(experts, MOST_SHARES) < ids.size < 2**30 and experts <= MOST_EXPERTS
    return (ids, experts) if len(ways) == 1 and in_memory and worthwhile else None


def _in_tiles(
    lowered: Lowered,
    tensor_cores: bool,
    card: Card,
    form: str | None,
    routing: tuple[Tensor, int] | None,
) -> list[Launch]:
    program, rows, grouped = lowered.program, lowered.sizes[ROWS], routing is not None
    period = ceil_div(rows, routing[1]) if routing else lowered.sizes[PERIOD]
    matrices = routing[1] if routing else rows // period
    tiling = tiling_of(program, tensor_cores, card, period, matrices, form, grouped)
    gemm = gemm_kernels(program, tensor_cores, card, tiling.shapes, grouped)
    row_tiles, grouping = tiling.row_tiles, []
    spare_words = tiling.blocks * gemm.block_floats if max(tiling.splits) > 1 else 0
    if routing:
        row_tiles = rows // tiling.shapes[0].rows + routing[1]  # each may end with a short tile
        grouping = _grouping(*routing, tiling.shapes[0].rows, row_tiles)(card)
        spare_words = rows + 2 * row_tiles
    planes_at = round_up(4 * (COUNTERS + spare_words), 256)
    scratch = planes_at + rows * gemm.row_bytes
    teams, tall = max(body.blocks(rows) for body in gemm.bodies), len(gemm.bodies)
    blocks, numbers = tiling.blocks // tiling.row_tiles * row_tiles, (row_tiles, *tiling.splits)
    tiles = program_launch(gemm.tiles, lowered, blocks, planes_at, *numbers, scratch=scratch)
    return [
        *grouping,
        program_launch(gemm.prologue, lowered, teams, planes_at, tall=tall, scratch=scratch),
        tiles._replace(reads_once=row_tiles == 1),
    ]


def _grouping(ids: Tensor, experts: int, tile_rows: int, tiles: int) -> Launches:
    arguments = {"ids": ids, "scratch": Scratch(0), "rows": ids.size, "chosen": ids.shape[1]}
    arguments |= {f"ids_stride{axis}": x for axis, x in enumerate(ids.layout.strides)}
    arguments |= {"experts": experts, "tile_rows": tile_rows, "tiles": tiles}
    source, headers = filled("group.cu"), [header("encodings.cuh")]
    return named_launch(
        "group", source, arguments, 1, headers=headers, threads=1024, shared_bytes=4 * MOST_EXPERTS
    )
