"""The table of the ops that the cpu backend runs and the patterns that it fuses."""

from collections.abc import Callable
from dataclasses import replace

import ggpy as gg
from ggpy.codegen.ir.lower import lowers_to
from ggpy.codegen.ir.program import Form
from ggpy.fusion.registry import Condition, Thresholds
from ggpy.graph.ops.attention import EXTENDED
from ggpy.graph.ops.convolution import CONV_DW_NHWC
from ggpy_cpu.ops import attention, depthwise, matmul, recurrence, rows, scans
from ggpy_cpu.runtime.launch import Launcher
from ggpy_patterns.compiled import registry_of


def _kernel(launcher: Launcher, thresholds: Thresholds | None = None) -> gg.Kernel:
    """Code is generated when a plan is recorded, as only the backend knows its target."""
    return gg.Kernel(lambda span: launcher, thresholds=thresholds or {}, dims=True)


def _template(
    launcher: Launcher, thresholds: Thresholds, form: Form, *when: Condition
) -> gg.Kernel:
    return replace(_kernel(launcher, thresholds), when=(lowers_to(form), *when), general=True)


def _form(name: str, launcher: Launcher, cost: Callable[[gg.Span], float]) -> gg.Kernel:
    when = recurrence.plain_inner_matmuls
    kernel = _template(launcher, recurrence.THRESHOLDS, Form.RECURRENCE, when)
    return replace(kernel, cost=cost, form=name, ragged=True)


row_kernel = _template(rows.launch, rows.THRESHOLDS, Form.ROWS)
matmul_kernel = _template(
    matmul.launch, matmul.THRESHOLDS, Form.MATMUL, matmul.whole_quantised_rows
)
recurrence_kernel = _form("recurrent", recurrence.launch_recurrent, recurrence.recurrent_seconds)
chunked_kernel = _form("chunked", recurrence.launch_chunked, recurrence.chunked_seconds)
attention_kernel = replace(_kernel(attention.launch, attention.THRESHOLDS), ragged=True)

registry = registry_of(row_kernel, matmul_kernel, recurrence_kernel, chunked_kernel)
registry.runs(gg.flash_attn_ext, EXTENDED, gg.paged_attn, kernel=attention_kernel)
registry.runs(gg.ssm_scan, kernel=replace(_kernel(scans.launch_ssm_scan), ragged=True))
registry.runs(
    gg.rwkv_wkv4, kernel=replace(_kernel(scans.launch_wkv4, scans.WKV4_THRESHOLDS), ragged=True)
)
registry.runs(CONV_DW_NHWC, kernel=_kernel(depthwise.launch))
registry.runs(gg.cumsum, kernel=_kernel(scans.launch_cumsum))
registry.runs(gg.solve_tri, kernel=_kernel(scans.launch_solve_tri, scans.SOLVE_THRESHOLDS))
registry.runs(gg.argsort, gg.top_k, kernel=_kernel(scans.launch_sort, scans.SORT_THRESHOLDS))
