"""What a span is expected to take: a launch, and then its bytes or its flops."""

from collections import defaultdict

from ggpy.backend import Rates
from ggpy.fusion.registry import Kernel
from ggpy.graph.op import Kind, Work
from ggpy.graph.tensor import Tensor
from ggpy.span import Span, extent


def seconds(span: Span, kernel: Kernel | None, rates: Rates) -> float:
    if kernel and kernel.cost:
        return kernel.cost(span)
    plain, matmul = flops(span)
    computing = plain / rates.flops + matmul / rates.matmul_flops
    return rates.launch + max(traffic(span) / rates.bandwidth, computing)


def of_work(work: Work, rates: Rates) -> float:
    """Some of its steps wait for memory, and others for arithmetic."""
    computing = work.flops / rates.flops + work.matmul_flops / rates.matmul_flops
    return work.steps * rates.launch + work.nbytes / rates.bandwidth + computing


def traffic(span: Span) -> float:
    """The bytes that the span reads and writes, each counted once."""
    read: dict[Tensor, int] = defaultdict(int)
    for node in span.nodes:
        for x in node.inputs[node.op.overwrites :]:
            read[x.base] += min(x.size, _most_read(node, x))
    moved = [(x, min(read[x], x.size)) for x in span.inputs if x.size and x.literal is None]
    moved += [(x, extent(x) if x.kind is Kind.SCATTER else x.size) for x in span.outputs]
    return sum(count * x.nbytes / x.size for x, count in moved)


def _most_read(node: Tensor, x: Tensor) -> int:
    """A gather reads just the rows that it picks, and a matmul just the chosen experts."""
    if node.kind is Kind.MATMUL:
        return node.size * node.inputs[0].shape[-1]
    return node.size if node.kind is Kind.GATHER else x.size


def flops(span: Span) -> tuple[float, float]:
    """Flops outside matmuls, and in them. A broadcast value is computed wherever it is read."""
    computed: dict[Tensor, int] = defaultdict(int)
    plain = matmul = 0.0
    for node in reversed(span.nodes):
        count = extent(node)
        if node.kind in (Kind.ELEMENTWISE, Kind.GATHER) and node.shape[-1:] != (1,):
            count = max(count, computed[node])
        if node.kind in (Kind.ELEMENTWISE, Kind.GATHER, Kind.ROW):
            for x in node.inputs:
                computed[x.base] = max(computed[x.base], count)
        if node.kind is not Kind.NEW_STATE:
            work = node.op.flops(node) if callable(node.op.flops) else node.op.flops * count
            matmul += work * (node.kind is Kind.MATMUL)
            plain += work * (node.kind is not Kind.MATMUL)
    return plain, matmul
