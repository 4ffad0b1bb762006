"""Launches a recurrence program in its recurrent or chunked form, and estimates each."""

import math

from ggpy import Span
from ggpy.codegen.ir.lower import lower
from ggpy.codegen.ir.program import ROWS
from ggpy.codegen.ir.recurrence import count_sequences
from ggpy.graph.dims import is_fixed
from ggpy.graph.dtypes import QUANTISED
from ggpy.graph.op import Kind
from ggpy.graph.ops.recurrence import rule_of
from ggpy_cpu.kernels import gemm_f32
from ggpy_cpu.kernels.chunks import FEWEST, PROBES, chunked, chunked_if_long
from ggpy_cpu.kernels.recurrence import BAND_FLOATS, BLOCK_TOKENS, recurrent
from ggpy_cpu.kernels.row_program import Slot
from ggpy_cpu.ops.rows import program_fields
from ggpy_cpu.runtime.compiler import Generator, native, routine_address
from ggpy_cpu.runtime.launch import Call, Launch
from ggpy_cpu.target import Target

THRESHOLDS = {"tokens": [FEWEST, PROBES, BLOCK_TOKENS], "size": [math.isqrt(BAND_FLOATS)]}


def plain_inner_matmuls(span: Span) -> str | None:
    for node in span.nodes_of(Kind.MATMUL):
        *_, heads, size = span.nodes_of(Kind.RECURRENCE)[0].shape
        if node.inputs[0].dtype in QUANTISED:
            return "a matmul before its recurrence has quantised weights"
        if node.shape[-1] != heads * size:
            return "a row of a matmul before its recurrence is not one token"
    return None


def launch_recurrent(span: Span, target: Target) -> Launch:
    return _launch(recurrent, span, target)


def launch_chunked(span: Span, target: Target) -> Launch:
    (node,) = span.nodes_of(Kind.RECURRENCE)
    varies = "offsets" in node.operands or not is_fixed(node.shape[1])
    return _launch(chunked_if_long if varies else chunked, span, target)


def _launch(generator: Generator, span: Span, target: Target) -> Launch:
    lowered = lower(span)
    (part,), sizes = lowered.program.parts, lowered.sizes
    slot, fields = Slot.of(lowered.program, part), dict(program_fields(lowered, target))
    for at, dot in slot.dots.items():
        dtype = slot.dtypes[dot.weights.buffer]
        fields[f"routine{at}"] = routine_address(target, gemm_f32.plain_gemm, dtype)
    work = sizes[ROWS] * part.width * (5 * part.width + sum(x.k for x in slot.dots.values()))
    rule = part.values[part.find("recur")[0]].data
    items = count_sequences(rule, sizes) * rule.heads
    return Launch([[Call(native(target, generator, slot), fields, items, work)]])


def recurrent_seconds(span: Span) -> float:
    """What two cores with AVX2 take. It is the two forms' ratio that matters."""
    delta = len(rule_of(span.node).vectors) > 4
    return span.node.size * span.node.shape[-1] * (7.5e-11 if delta else 4e-11)


def chunked_seconds(span: Span) -> float:
    _, tokens, _, size = span.node.shape
    _, _, k, _, *delta = rule_of(span.node).vectors
    products = 2 + sum(x is not k for x in delta)
    exchanges = math.ceil(tokens / BLOCK_TOKENS) / tokens
    return span.node.size * (2.7e-9 + size * (1.2e-11 * products + 1.5e-10 * exchanges))
