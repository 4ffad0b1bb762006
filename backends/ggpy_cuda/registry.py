"""What the CUDA backend runs, and what it fuses."""

import functools

import ggpy as gg
from ggpy.codegen.gpu import conditions
from ggpy.codegen.gpu.conditions import attention_head_fits, state_fits
from ggpy.codegen.gpu.launch import gpu_kernel
from ggpy.graph.ops.attention import EXTENDED
from ggpy_cuda.ops import chunks, scans
from ggpy_cuda.ops.attention import attention_launches
from ggpy_cuda.ops.matmul.launches import matmul_launches
from ggpy_cuda.ops.recurrence import recurrence_launches
from ggpy_cuda.ops.routing import routing_fits, routing_launches
from ggpy_cuda.ops.rows import row_launches
from ggpy_patterns import top_k_routing
from ggpy_patterns.compiled import registry_of

general = functools.partial(gpu_kernel, general=True)
row_kernel = general(row_launches, conditions.ROW_PROGRAM)
matmul_kernel = general(matmul_launches, conditions.MATMUL_PROGRAM)
recurrence_kernel = general(
    recurrence_launches,
    conditions.RECURRENCE_PROGRAM,
    cost=chunks.recurrent_seconds,
    form="recurrent",
)
chunked_kernel = general(
    chunks.chunked_launches, conditions.CHUNKED_PROGRAM, cost=chunks.chunked_seconds, form="chunked"
)
routing_kernel = general(routing_launches, (routing_fits,))

registry = registry_of(row_kernel, matmul_kernel, recurrence_kernel, chunked_kernel)
registry.runs(
    gg.flash_attn_ext, EXTENDED, kernel=gpu_kernel(attention_launches), when=attention_head_fits
)
registry.runs(gg.ssm_scan, kernel=gpu_kernel(scans.ssm_scan_launches), when=state_fits)
registry.runs(gg.rwkv_wkv4, kernel=gpu_kernel(scans.wkv4_launches))
registry.runs(gg.cumsum, kernel=gpu_kernel(scans.cumsum_launches))
registry.runs(gg.argsort, gg.top_k, kernel=gpu_kernel(scans.sort_launches))
registry.runs(gg.solve_tri, kernel=gpu_kernel(scans.solve_tri_launches))
registry.fuses(top_k_routing, kernel=routing_kernel)
