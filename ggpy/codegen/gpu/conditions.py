"""What the skeletons of a GPU do not take, with the reasons."""

from ggpy.codegen.gpu.weight_layout import weights_in_whole_groups
from ggpy.codegen.ir.lower import lower, lowers_to
from ggpy.codegen.ir.program import Form
from ggpy.fusion.span import Span
from ggpy.graph.op import Kind

MOST_PARTS = 12
MOST_PRODUCTS = 4
LARGEST_RECURRENT_HEAD = 256
LARGEST_CHUNKED_HEAD = 128
LARGEST_ATTENTION_HEAD = 1024
FEW_SEQUENCES = 8
WIDEST_STATE = 1024


def few_products(span: Span) -> str | None:
    parts = lower(span).program.parts
    if len(parts) > MOST_PARTS:
        return f"it has more than {MOST_PARTS} independent results"
    if any(len(part.find("dot")) > MOST_PRODUCTS for part in parts):
        return f"one result needs more than {MOST_PRODUCTS} matmuls, which registers cannot hold"
    return None


def head_fits(span: Span) -> str | None:
    size = span.nodes_of(Kind.RECURRENCE)[0].shape[-1]
    return f"heads larger than {LARGEST_RECURRENT_HEAD}" if size > LARGEST_RECURRENT_HEAD else None


def matmuls_pay(span: Span) -> str | None:
    sequences, tokens, *_ = span.nodes_of(Kind.RECURRENCE)[0].shape
    if span.nodes_of(Kind.MATMUL) and (tokens > 1 or sequences > FEW_SEQUENCES):
        return "its matmuls would read their weights again for every token"
    return None


def fits_in_chunks(span: Span) -> str | None:
    if span.nodes_of(Kind.MATMUL):
        return "a recurrence in chunks holds no matmuls"
    size = span.nodes_of(Kind.RECURRENCE)[0].shape[-1]
    return f"heads larger than {LARGEST_CHUNKED_HEAD}" if size > LARGEST_CHUNKED_HEAD else None


def heads_fit(span: Span) -> str | None:
    size = max(x.shape[-1] for x in span.node.inputs[:3])
    return f"heads larger than {LARGEST_ATTENTION_HEAD}" if size > LARGEST_ATTENTION_HEAD else None


def state_fits(span: Span) -> str | None:
    width = span.node.operands["state"].shape[-1]
    return None if 0 < width <= WIDEST_STATE else f"states must be 1 to {WIDEST_STATE} wide"


ROW_PROGRAM = (lowers_to(Form.ROWS),)
MATMUL_PROGRAM = (weights_in_whole_groups, lowers_to(Form.MATMUL), few_products)
RECURRENCE_PROGRAM = (lowers_to(Form.RECURRENCE), head_fits, matmuls_pay, weights_in_whole_groups)
CHUNKED_PROGRAM = (lowers_to(Form.RECURRENCE), fits_in_chunks)
