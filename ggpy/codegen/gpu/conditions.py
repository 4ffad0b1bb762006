"""The conditions under which the GPU kernel templates accept a span. Each refusal has a reason."""

from ggpy.codegen.gpu.weight_layout import weights_in_whole_blocks
from ggpy.codegen.ir.lower import lower, lowers_to
from ggpy.codegen.ir.program import Form
from ggpy.fusion.span import Span
from ggpy.graph.dims import upper
from ggpy.graph.op import Kind

MAX_PARTS = 12
MAX_MATMULS = 4
MAX_RECURRENT_HEAD = 256
MAX_CHUNKED_HEAD = 128
MAX_ATTENTION_HEAD = 1024
FEW_SEQUENCES = 8
WIDEST_STATE = 1024


def few_matmuls(span: Span) -> str | None:
    parts = lower(span).program.parts
    if len(parts) > MAX_PARTS:
        return f"it has more than {MAX_PARTS} independent results"
    if any(len(part.find("dot")) > MAX_MATMULS for part in parts):
        return f"one result needs more than {MAX_MATMULS} matmuls, which registers cannot hold"
    return None


def recurrent_head_fits(span: Span) -> str | None:
    size = span.nodes_of(Kind.RECURRENCE)[0].shape[-1]
    return f"heads larger than {MAX_RECURRENT_HEAD}" if size > MAX_RECURRENT_HEAD else None


def fused_matmuls_pay_off(span: Span) -> str | None:
    node = span.nodes_of(Kind.RECURRENCE)[0]
    one_token = node.shape[1] == 1 and "offsets" not in node.operands
    if span.nodes_of(Kind.MATMUL) and not (one_token and upper(node.shape[0]) <= FEW_SEQUENCES):
        return "its matmuls would read their weights again for every token"
    return None


def fits_in_chunks(span: Span) -> str | None:
    if span.nodes_of(Kind.MATMUL):
        return "a recurrence in chunks holds no matmuls"
    size = span.nodes_of(Kind.RECURRENCE)[0].shape[-1]
    return f"heads larger than {MAX_CHUNKED_HEAD}" if size > MAX_CHUNKED_HEAD else None


def attention_head_fits(span: Span) -> str | None:
    size = max(span.node.inputs[0].shape[-1], span.node.shape[-1])
    return f"heads larger than {MAX_ATTENTION_HEAD}" if size > MAX_ATTENTION_HEAD else None


def state_fits(span: Span) -> str | None:
    width = span.node.operands["state"].shape[-1]
    return None if 0 < width <= WIDEST_STATE else f"states must be 1 to {WIDEST_STATE} wide"


ROW_PROGRAM = (lowers_to(Form.ROWS),)
MATMUL_PROGRAM = (weights_in_whole_blocks, lowers_to(Form.MATMUL), few_matmuls)
RECURRENCE_PROGRAM = (
    lowers_to(Form.RECURRENCE),
    recurrent_head_fits,
    fused_matmuls_pay_off,
    weights_in_whole_blocks,
)
CHUNKED_PROGRAM = (lowers_to(Form.RECURRENCE), fits_in_chunks)
