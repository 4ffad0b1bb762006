"""The pattern of an MoE router: each row's top-k scores, and the weights made from them."""

from collections.abc import Iterator

from ggpy.fusion.pattern import Match
from ggpy.fusion.region import Region, open_pattern
from ggpy.fusion.span import extent
from ggpy.graph.op import Kind
from ggpy.graph.ops.movement import get_rows
from ggpy.graph.ops.sorting import top_k
from ggpy.graph.tensor import Tensor


@open_pattern(Kind.OTHER)
def top_k_routing(region: Region) -> Iterator[Match]:
    """TOP_K, gathers of one value for each id, and a row program over those. No row of it reads
    what another computes."""
    seed = region.seed
    if seed.op is not top_k or not seed.size:
        return
    kept = seed.shape[-1]

    def in_its_row(x: Tensor) -> bool:
        if x.base not in region or x.whole:
            return True
        repeated = x.shape[-1:] == (kept,) and x.layout.strides[-1] == 0 and x[..., 0].whole
        return repeated and x.size == seed.size

    def fits(node: Tensor) -> bool:
        if node.op is get_rows:
            table, ids = node.inputs
            by_the_ids = ids.base is seed and ids.whole and table.base not in region
            return by_the_ids and node.size == seed.size
        if node.kind is Kind.ROW:
            shaped = extent(node) == seed.size and node.op.rows(node)[1] == kept
        else:
            shaped = node.kind is Kind.ELEMENTWISE and node.size in (seed.size, seed.size // kept)
        return shaped and all(map(in_its_row, node.inputs))

    region.grow([seed], region.flow.users.__getitem__, fits)
    # A node may have joined before one of its inputs did.
    if all(map(fits, region.nodes.keys() - {seed})):
        yield region.snapshot()
