"""Chooses between the matvec kernel and the GEMM for a matmul program."""

from ggpy import Span
from ggpy.codegen.gpu.matmul import ExpertRouting, by_rows
from ggpy.codegen.gpu.scratch import K_TILE
from ggpy.codegen.ir.lower import lower
from ggpy_vulkan.ops.matmul.gemm import LONG_K, MIN_K_ITERATIONS, SHORT, WIDE, gemm_launches
from ggpy_vulkan.ops.matmul.matvec import matvec_launches
from ggpy_vulkan.runtime.launch import Gpu, Launch

FEW_ROWS = 4
"""Up to this many rows for each matrix, a matvec for each row is faster than a GEMM."""
RANGES = (1, FEW_ROWS, 32, SHORT, 128, 256, 512, 1024)
"""A run-time number of rows gets the tiles and the split-K of the next of these."""
THRESHOLDS = {
    "rows": [FEW_ROWS, SHORT],
    "outputs": [WIDE],
    "k": [2 * K_TILE, 2 * MIN_K_ITERATIONS * K_TILE, WIDE, LONG_K],
    "tokens": [4 * SHORT],  # with two of eight experts for each
}


def matmul_launches(span: Span, gpu: Gpu) -> list[Launch]:
    lowered, fast = lower(span), span.options.precision == "fast"
    routing = ExpertRouting.of(span)

    def up_to(period: int, matrices: int) -> list[Launch]:
        sorts = routing and matrices > max(FEW_ROWS, routing.experts)
        if sorts or period > FEW_ROWS:
            return gemm_launches(lowered, routing if sorts else None, fast, gpu, period, matrices)
        return matvec_launches(lowered, fast, gpu)

    return by_rows(lowered, routing, RANGES, up_to)
