"""The launches of a matmul program."""

from ggpy import Span
from ggpy.codegen.lower import lower
from ggpy.codegen.products import FEW_ROWS
from ggpy.codegen.program import PERIOD, ROWS
from ggpy.rounding import ceil_div
from ggpy_cuda.gemm import gemm_kernels
from ggpy_cuda.launch import Card, Launch, Launches
from ggpy_cuda.matvec import matvec_kernel
from ggpy_cuda.source import program_launch


def matmul_launches(span: Span) -> Launches:
    lowered, fast = lower(span), span.options.precision == "fast"
    rows, period = lowered.sizes[ROWS], lowered.sizes[PERIOD]

    def launches(card: Card) -> list[Launch]:
        if period <= FEW_ROWS:
            code, blocks = matvec_kernel(lowered.program, fast, card)
            if code.shared_bytes <= card.shared_bytes:
                return [program_launch(code, lowered, blocks * rows)]
        gemm = gemm_kernels(lowered.program, fast, card)
        scratch = rows * gemm.scratch_per_row
        teams = max(body.blocks(rows) for body in gemm.bodies)
        tiles = ceil_div(period, gemm.tile_rows) * gemm.column_tiles * (rows // period)
        return [
            program_launch(gemm.prologue, lowered, teams, len(gemm.bodies), scratch),
            program_launch(gemm.tiles, lowered, tiles, scratch=scratch),
        ]

    return launches
