"""The launches of a matmul program."""

from ggpy import Span
from ggpy.codegen.lower import lower
from ggpy.codegen.products import FEW_ROWS
from ggpy.codegen.program import PERIOD
from ggpy_vulkan.gemm import gemm_launches
from ggpy_vulkan.launch import Launches
from ggpy_vulkan.matvec import matvec_launches


def matmul_launches(span: Span) -> Launches:
    lowered, fast = lower(span), span.options.precision == "fast"
    launches = matvec_launches if lowered.sizes[PERIOD] <= FEW_ROWS else gemm_launches
    return lambda card: launches(lowered, fast, card)
