"""Chooses among the matvec kernel and the two GEMMs for a matmul program."""

from ggpy import Span
from ggpy.codegen.gpu.matmul import ExpertRouting, by_rows, matmuls_of
from ggpy.codegen.gpu.scratch import K_TILE
from ggpy.codegen.ir.lower import lower
from ggpy.codegen.ir.program import ROWS
from ggpy.graph.dims import is_fixed
from ggpy.quant.decoders import FORMATS
from ggpy.rounding import ceil_div
from ggpy_vulkan.ops.matmul.gemm import LONG_K, MIN_K_ITERATIONS, SHORT, WIDE, gemm_launches
from ggpy_vulkan.ops.matmul.matvec import matvec_launches
from ggpy_vulkan.ops.matmul.mma_gemm import mma_launches
from ggpy_vulkan.ops.matmul.mma_tiles import best_tile, wide_tile
from ggpy_vulkan.ops.matmul.scaling import fits_f16, scales_hold
from ggpy_vulkan.runtime.launch import Gpu, Launch

FEW_ROWS = 4
"""Up to this many rows of a small matrix, or on a software device, each has blocks of its own."""
REREAD_BYTES = 128 << 10
"""A matrix is small if each SM reads no more than this again. That takes as long as a launch."""
TILE_ROWS = 8
"""The most rows that a matvec multiplies by each weight that it has decoded."""
MATVEC_ROWS = {"software": 0, "mma": 2, "matrices": 16, "plain": 24}
"""Up to so many rows, tiles of the matvec are faster than each kind of GEMM."""
MANY_MATRICES = 16
"""Past this, a range of matrices spans a factor of four, so a matvec is sized for its middle."""
LARGE = (128, 256, 512, 1024)
RANGES = {
    "software": (1, FEW_ROWS, 32, SHORT, *LARGE),
    "mma": (1, 2, FEW_ROWS, 8, 16, 24, 32, 48, 64, 96, 112, *LARGE),
    "matrices": (1, 2, FEW_ROWS, 6, TILE_ROWS, 12, 16, 32, SHORT, 96, *LARGE),
    "plain": (1, 2, FEW_ROWS, 6, TILE_ROWS, 12, 16, 18, 24, 32, 48, SHORT, 80, 96, *LARGE),
}
"""A run-time number of rows gets the tiles and the split-K of the next of these."""
THRESHOLDS = {
    "rows": [FEW_ROWS, MATVEC_ROWS["matrices"], MATVEC_ROWS["plain"], SHORT],
    "outputs": [WIDE],
    "k": [2 * K_TILE, 2 * MIN_K_ITERATIONS * K_TILE, WIDE, LONG_K],
    "tokens": [4 * SHORT],  # with two of eight experts for each
}


def matmul_launches(span: Span, gpu: Gpu) -> list[Launch]:
    lowered, fast = lower(span), span.options.precision == "fast"
    program, routing = lowered.program, ExpertRouting.of(span)
    matmuls = [
        (x, part.width) for part in program.parts for x in matmuls_of(program, part).values()
    ]
    nbytes = sum(x.row_bytes * width for x, width in matmuls)
    in_f16 = [fast and gpu.matrices and scales_hold(lowered) and fits_f16(x) for x, _ in matmuls]
    kind = "mma" if gpu.mma and all(in_f16) else "matrices" if any(in_f16) else "plain"
    kind = "software" if gpu.software else kind
    decodes = any(x.dtype in FORMATS for x, _ in matmuls)

    def up_to(period: int, matrices: int) -> list[Launch]:
        sorts = routing if routing and matrices > max(FEW_ROWS, routing.experts) else None
        small = gpu.software or (period - 1) * matrices * nbytes <= REREAD_BYTES * gpu.sm_count
        if not sorts and period <= FEW_ROWS and small:
            halved = matrices > MANY_MATRICES and not is_fixed(lowered.sizes[ROWS])
            return matvec_launches(lowered, fast, gpu, 1, period * matrices // (1 + halved))
        if not sorts and period <= MATVEC_ROWS[kind]:
            tiles = ceil_div(period, TILE_ROWS)
            return matvec_launches(lowered, fast, gpu, ceil_div(period, tiles), tiles * matrices)
        if kind == "mma" and (decodes or period <= LARGE[0]):
            return mma_launches(
                lowered, sorts, gpu, best_tile(program, gpu, period, matrices, sorts)
            )
        # Floats gain nothing from decoding in registers, but for the room that it leaves.
        if kind == "mma" and not sorts and (tile := wide_tile(program, gpu, period, matrices)):
            return mma_launches(lowered, None, gpu, tile)
        return gemm_launches(lowered, sorts, fast, any(in_f16), gpu, period, matrices)

    return by_rows(lowered, routing, RANGES[kind], up_to)
