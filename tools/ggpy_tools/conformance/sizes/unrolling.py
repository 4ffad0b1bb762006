"""Sizes at which an op without a kernel would become a graph too large to test."""

import ggpy as gg
from ggpy.fusion.span import Options, Span
from ggpy.graph.op import Kind
from ggpy.graph.walk import topological
from ggpy.schedule.place import unit_of
from ggpy_tools.conformance.case import Case, Graph

MOST_STEPS = 130


def too_long_to_unroll(case: Case, graph: Graph, registry: gg.Registry) -> str | None:
    """A recurrence decomposes into ops for each token, and `solve_tri` for each row."""
    for node in topological(graph.results):
        if node.kind is Kind.RECURRENCE or node.op is gg.solve_tri:
            span = Span.unfused(unit_of(node), Options(case.precision))
            steps = node.shape[-2 if node.op is gg.solve_tri else 1]
            if steps > MOST_STEPS and all(x.refusal(span) for x in registry.ops.get(node.op, ())):
                return f"without a kernel it unrolls, and is tested up to {MOST_STEPS} steps"
    return None
