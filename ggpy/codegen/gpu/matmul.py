"""What the GPU backends' matmul kernels share: how threads divide K, and routing to experts."""

from typing import NamedTuple

from ggpy.codegen.ir.program import Dot, Program, RowProgram
from ggpy.fusion.span import Span
from ggpy.graph.dtypes import BLOCKS
from ggpy.graph.op import Kind
from ggpy.graph.ops.matmul import mul_mat_id
from ggpy.graph.tensor import Tensor
from ggpy.quant.decoders import FORMATS, GROUP
from ggpy.rounding import ceil_div, power_above, power_below, round_up

FLOAT_FRAGMENT = 8
"""How many weights that are not quantised a thread reads at once."""
BLOCK_BYTES = 32 << 10
"""The bytes of weights that a block has in flight at once; twice this where K is large."""
MIN_BLOCK_BYTES = 8 << 10
BLOCKS_PER_SM = 1.9
MAX_COLUMNS = 16
"""The most columns that one thread computes."""


def has_aligned_fragments(dot: Dot) -> bool:
    access = dot.weights
    return not any(n % FLOAT_FRAGMENT for n in (access.alignment, access.stride, dot.k))


class Matmul(NamedTuple):
    """One matmul. A thread group reads each row of its weights, and in each K iteration every lane
    reads one fragment."""

    program: Program
    dot: Dot
    float_fragment: int = FLOAT_FRAGMENT

    @property
    def dtype(self) -> str:
        return self.program.parameters[self.dot.weights.buffer].dtype

    @property
    def fragment(self) -> int:
        return GROUP if self.dtype in FORMATS else self.float_fragment

    @property
    def fragments(self) -> int:
        return ceil_div(self.dot.k, self.fragment)

    @property
    def row_bytes(self) -> float:
        return self.dot.k * BLOCKS[self.dtype].nbytes / BLOCKS[self.dtype].values

    def lanes(self, most: int) -> int:
        """The widest thread group that leaves few lanes idle."""
        lanes = min(power_above(self.fragments), most)
        while lanes > 8 and round_up(self.fragments, lanes) > 1.15 * self.fragments:
            lanes //= 2
        return lanes

    def ahead(self, lanes: int, columns: int, held: float) -> int:
        """How many K iterations to prefetch, if a thread may keep `held` bytes of weights."""
        iterations = ceil_div(self.fragments, lanes)
        ahead = min(iterations, max(int(held * self.fragments / self.row_bytes) // columns, 1))
        return ceil_div(iterations, ceil_div(iterations, ahead))


class ExpertRouting(NamedTuple):
    """The ids that send the rows of a MUL_MAT_ID to experts. Sorted by expert, the rows of a
    tile share one matrix."""

    ids: Tensor  # [tokens, chosen]
    experts: int

    @staticmethod
    def of(span: Span) -> "ExpertRouting | None":
        """None unless all matmuls read the same ids from memory, and rows outnumber experts."""
        matmuls = span.nodes_of(Kind.MATMUL)
        if any(node.op is not mul_mat_id for node in matmuls):
            return None
        ways = {(ids.base, ids.layout, w.shape[0]) for w, _, ids in (x.inputs for x in matmuls)}
        w, _, ids = matmuls[0].inputs
        ids, experts = ids.reshape(-1, ids.shape[-1]), w.shape[0]
        in_memory = ids.base in span.inputs and ids.base.literal is None
        usable = len(ways) == 1 and in_memory and ids.size > experts
        return ExpertRouting(ids, experts) if usable else None

    def tiles(self, tile_rows: int) -> int:
        """An upper bound, as each expert's rows may end with a partial tile."""
        return self.ids.size // tile_rows + self.experts


def matmuls_of(program: Program, part: RowProgram) -> dict[int, Matmul]:
    return {at: Matmul(program, part.values[at].data) for at in part.find("dot")}


def block_columns(program: Program, sm_count: int, threads: int) -> list[int]:
    """How many results of each part a block computes, so that every SM has work."""
    matmuls = [matmuls_of(program, part).values() for part in program.parts]
    row_bytes = [sum(matmul.row_bytes for matmul in own) for own in matmuls]
    total = sum(part.width * nbytes for part, nbytes in zip(program.parts, row_bytes))
    even_share = max(total / (sm_count * BLOCKS_PER_SM), MIN_BLOCK_BYTES)
    columns = []
    for own, nbytes in zip(matmuls, row_bytes):
        long_rows = max(matmul.dot.k for matmul in own) > 4096
        wanted = power_below(min(BLOCK_BYTES * (1 + long_rows), even_share) / nbytes)
        widest = max(matmul.lanes(threads) for matmul in own)
        columns.append(min(wanted, threads, MAX_COLUMNS * threads // widest))
    return columns
