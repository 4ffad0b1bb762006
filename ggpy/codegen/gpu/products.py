"""How a GPU's threads share the rows of weights that one row of activations meets."""

from typing import NamedTuple

from ggpy.codegen.ir.program import Dot, Program, RowProgram
from ggpy.graph.dtypes import BLOCKS
from ggpy.quant.decoders import FORMATS, GROUP
from ggpy.rounding import ceil_div, power_above, power_below, round_up

FEW_ROWS = 4
"""Up to this many rows for each matrix, reading it again from the cache beats a tile."""
FLOAT_PIECE = 8
"""How many weights that are not quantised a thread reads at once."""
BLOCK_BYTES = 32 << 10
"""The weights that a block takes, all in flight at once; twice this where rows are long."""
LEAST_BLOCK_BYTES = 8 << 10
BLOCKS_PER_PROCESSOR = 1.9
MOST_COLUMNS = 16
"""For each thread."""


def in_whole_pieces(dot: Dot) -> bool:
    access = dot.weights
    return not any(n % FLOAT_PIECE for n in (access.alignment, access.stride, dot.k))


class Product(NamedTuple):
    """One matmul. A team of lanes reads each row of its weights, a piece for each lane and trip."""

    program: Program
    dot: Dot
    float_piece: int = FLOAT_PIECE

    @property
    def dtype(self) -> str:
        return self.program.parameters[self.dot.weights.buffer].dtype

    @property
    def piece(self) -> int:
        return GROUP if self.dtype in FORMATS else self.float_piece

    @property
    def pieces(self) -> int:
        return ceil_div(self.dot.k, self.piece)

    @property
    def row_bytes(self) -> float:
        return self.dot.k * BLOCKS[self.dtype].nbytes / BLOCKS[self.dtype].values

    def lanes(self, most: int) -> int:
        """The widest team that leaves few lanes idle."""
        lanes = min(power_above(self.pieces), most)
        while lanes > 8 and round_up(self.pieces, lanes) > 1.15 * self.pieces:
            lanes //= 2
        return lanes

    def ahead(self, lanes: int, columns: int, held: float) -> int:
        """How many trips are in flight at once, if a thread may keep `held` bytes of weights."""
        trips = ceil_div(self.pieces, lanes)
        ahead = min(trips, max(int(held * self.pieces / self.row_bytes) // columns, 1))
        return ceil_div(trips, ceil_div(trips, ahead))


def products_of(program: Program, part: RowProgram) -> dict[int, Product]:
    return {at: Product(program, part.values[at].data) for at in part.find("dot")}


def block_columns(program: Program, processors: int, threads: int) -> list[int]:
    """How many results of each part a block computes, so that every processor has work."""
    products = [products_of(program, part).values() for part in program.parts]
    row_bytes = [sum(product.row_bytes for product in own) for own in products]
    total = sum(part.width * nbytes for part, nbytes in zip(program.parts, row_bytes))
    even_share = max(total / (processors * BLOCKS_PER_PROCESSOR), LEAST_BLOCK_BYTES)
    columns = []
    for own, nbytes in zip(products, row_bytes):
        long_rows = max(product.dot.k for product in own) > 4096
        wanted = power_below(min(BLOCK_BYTES * (1 + long_rows), even_share) / nbytes)
        widest = max(product.lanes(threads) for product in own)
        columns.append(min(wanted, threads, MOST_COLUMNS * threads // widest))
    return columns
