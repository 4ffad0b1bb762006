"""What the CUDA backend runs, and what it fuses."""

import functools

import ggpy as gg
from ggpy.codegen.gpu import conditions
from ggpy.graph.op import Kind, ops_of
from ggpy.graph.ops.recurrence import RULES
from ggpy_cuda.ops import attention, chunks, recurrence, routing, rows, scans
from ggpy_cuda.ops.matmul.launches import matmul_launches
from ggpy_patterns import NAMED, matmul_program, recurrence_program, row_program, top_k_routing

general = functools.partial(gg.Kernel, general=True)
row_kernel = general(rows.row_launches, conditions.ROW_PROGRAM, thresholds=rows.THRESHOLDS)
matmul_kernel = general(matmul_launches, conditions.MATMUL_PROGRAM)
recurrence_kernel = general(
    recurrence.recurrence_launches,
    conditions.RECURRENCE_PROGRAM,
    cost=chunks.recurrent_seconds,
    form="recurrent",
    thresholds=recurrence.THRESHOLDS,
)
chunked_kernel = general(
    chunks.chunked_launches,
    conditions.CHUNKED_PROGRAM,
    cost=chunks.chunked_seconds,
    form="chunked",
    thresholds=chunks.THRESHOLDS,
)
routing_kernel = general(
    routing.routing_launches, (routing.routing_fits,), thresholds=routing.THRESHOLDS
)

registry = gg.Registry()

registry.runs(*ops_of(Kind.ELEMENTWISE, Kind.ROW, Kind.GATHER, Kind.SCATTER), kernel=row_kernel)
registry.runs(*ops_of(Kind.MATMUL), kernel=matmul_kernel)
registry.runs(*RULES, kernel=recurrence_kernel)
registry.runs(*RULES, kernel=chunked_kernel)
registry.runs(
    gg.flash_attn_ext,
    kernel=attention.attention_launches,
    when=conditions.attention_head_fits,
    thresholds=attention.THRESHOLDS,
)
registry.runs(
    gg.ssm_scan,
    kernel=scans.ssm_scan_launches,
    when=conditions.state_fits,
    thresholds=scans.SCAN_THRESHOLDS,
)
registry.runs(gg.rwkv_wkv4, kernel=scans.wkv4_launches, thresholds=scans.WKV4_THRESHOLDS)
registry.runs(gg.cumsum, kernel=scans.cumsum_launches, thresholds=scans.ROW_THRESHOLDS)
registry.runs(gg.argsort, gg.top_k, kernel=scans.sort_launches, thresholds=scans.SORT_THRESHOLDS)
registry.runs(gg.solve_tri, kernel=scans.solve_tri_launches, thresholds=scans.ROW_THRESHOLDS)

registry.fuses(*NAMED, row_program, kernel=row_kernel)
registry.fuses(matmul_program, kernel=matmul_kernel)
registry.fuses(recurrence_program, kernel=recurrence_kernel)
registry.fuses(recurrence_program, kernel=chunked_kernel)
registry.fuses(top_k_routing, kernel=routing_kernel)
