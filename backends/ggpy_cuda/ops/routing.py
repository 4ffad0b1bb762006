"""The kernel of `top_k_routing`: TOP_K and then a row program, in one warp for each row."""

from dataclasses import replace

from ggpy import Span
from ggpy.codegen.gpu.writer import ThreadGroup
from ggpy.codegen.ir.lower import lower, lowers_to
from ggpy.codegen.ir.program import Form
from ggpy.graph.dims import is_fixed
from ggpy.graph.op import Kind
from ggpy.rounding import ceil_div
from ggpy_cuda.kernels.source import CudaWriter, header, program_kernel, program_launch, render
from ggpy_cuda.runtime.launch import Gpu, Launch

MAX_KEPT, MAX_WIDTH = 128, 2048
THRESHOLDS = {"width": [MAX_WIDTH], "k": [32, MAX_KEPT]}


def _after_the_sort(span: Span) -> Span:
    """The rest of the span, which reads the ids from memory as it would unfused."""
    (ids,) = span.nodes_of(Kind.OTHER)
    nodes, outputs = (tuple(x for x in xs if x is not ids) for xs in (span.nodes, span.outputs))
    return replace(span, nodes=nodes, outputs=outputs)


def routing_fits(span: Span) -> str | None:
    (ids,), rest = span.nodes_of(Kind.OTHER), _after_the_sort(span)
    if not is_fixed(width := ids.inputs[0].shape[-1]):
        return "its rows' width depends on a dim"
    if width > MAX_WIDTH or ids.shape[-1] > MAX_KEPT:
        return f"it takes the best {MAX_KEPT} of {MAX_WIDTH:,} at most"
    if ids not in span.outputs or not rest.outputs:
        return "its ids and its weights are not both needed"
    if refusal := lowers_to(Form.ROWS)(rest):
        return refusal
    (part,) = lower(rest).program.parts
    return (
        None
        if (part.width, part.columns) == (ids.shape[-1], None)
        else "its weights are not made row by row"
    )


def routing_launches(span: Span, gpu: Gpu) -> list[Launch]:
    (ids,), lowered = span.nodes_of(Kind.OTHER), lower(_after_the_sort(span))
    (x,), (part,) = ids.inputs, lowered.program.parts
    group = ThreadGroup(32, 1, ceil_div(part.width, 32), "(int)threadIdx.x")
    body = CudaWriter(part, lowered.program.parameters, group).compute_stores()
    code = program_kernel(
        "routing",
        lowered.program,
        render("routing.cu", width=x.shape[-1], kept=part.width, body=body),
        headers=[header("sort.cuh")],
        threads=32,
        own=["x_address", "ids_address"],
    )
    return [program_launch(code, lowered, ids.size // part.width, x, ids)]
