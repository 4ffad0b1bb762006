"""The launches of a matmul program."""

from ggpy import Span
from ggpy.codegen.gpu.products import FEW_ROWS
from ggpy.codegen.ir.lower import lower
from ggpy.codegen.ir.program import PERIOD, ROWS
from ggpy_vulkan.gemm import gemm_launches
from ggpy_vulkan.groups import Groups
from ggpy_vulkan.launch import Launches
from ggpy_vulkan.matvec import matvec_launches


def matmul_launches(span: Span) -> Launches:
    lowered, fast = lower(span), span.options.precision == "fast"
    groups = Groups.of(span) if lowered.sizes[ROWS] > FEW_ROWS else None
    if groups or lowered.sizes[PERIOD] > FEW_ROWS:
        return lambda card: gemm_launches(lowered, groups, fast, card)
    return lambda card: matvec_launches(lowered, fast, card)
