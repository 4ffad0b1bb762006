"""The matvecs of one block: how its threads and its shared memory are divided among them."""

from collections.abc import Mapping

from ggpy.codegen.gpu.products import Product, products_of
from ggpy.codegen.ir.program import Program, RowProgram
from ggpy.quant.decoders import GROUP
from ggpy.rounding import ceil_div, power_below, round_up
from ggpy_cuda.launch import Card
from ggpy_cuda.source import CudaWriter, piece_bytes, stages_well, weights_type

MOST_BATCH = 4
MOST_STAGED_BYTES = 40
"""Larger pieces are mostly words that neighbours share, and are better read through the cache."""
LEAST_RING_BYTES = 32 << 10
HELD_BYTES = 128
"""The weights that a thread has in registers at once."""
GROUP_BYTES = {"float": 36 * 4, "Bytes": 48}
"""What 32 activations take in shared memory."""


def streamed(program: Program, part: RowProgram) -> dict[int, Product]:
    """A piece of floats is one copy of 16 bytes. Of two, each would use half of what it brings."""
    products = products_of(program, part).items()
    return {at: x._replace(float_piece=4) if x.dtype == "f32" else x for at, x in products}


class Streams:
    """Declares an instance `m7` of the template `Matvec` for the product that is value 7.

    Until the kernel before has finished, about `in_flight` bytes of weights are on their way, or
    all that there is room for. A thread may hold `spare_bytes` more of them in registers.
    Activations lie in shared memory or, given `scratch_start`, from there on in scratch memory.
    """

    def __init__(
        self,
        card: Card,
        threads: int,
        width: int,
        columns: int,
        in_flight: int = 0,
        spare_bytes: int = 0,
        scratch_start: int | None = None,
    ) -> None:
        self._card, self._threads, self._width, self._columns = card, threads, width, columns
        self._in_flight, self._spare_bytes = in_flight, spare_bytes
        self.shared_bytes = 0
        self.scratch_end = scratch_start  # for each row
        self.holds = False

    def activations(self, type: str, depth: int) -> str:
        """A pointer to room for a row of them. In scratch memory, all of a row's blocks write
        the same values to it."""
        nbytes = ceil_div(depth, GROUP) * GROUP_BYTES[type]
        if self.scratch_end is None:
            return self.reserve(type, nbytes)
        start, self.scratch_end = self.scratch_end, self.scratch_end + nbytes
        return f"(({type}*)(scratch + (int64)rows * {start} + (int64)row * {nbytes}))"

    def declare(self, products: Mapping[int, Product], teams: Mapping[int, tuple[int, str]]) -> str:
        """`teams` has the lanes and the type of activations for each product. Call this last: the
        weights get what is left of half a processor, and the next kernel the other half."""
        partials = {
            at: self.reserve("float", 4 * self._columns * ceil_div(lanes, 32))
            for at, (lanes, _) in teams.items()
        }
        room = max(self._card.shared_bytes // 2 - self.shared_bytes, LEAST_RING_BYTES)
        room = min(room, self._card.shared_bytes - self.shared_bytes)
        lines, waiting = [], sorted(products, key=lambda at: products[at].row_bytes)
        for done, at in enumerate(waiting):
            product, (lanes, activations) = products[at], teams[at]
            batch, stages, held = self._ring(product, lanes, room // (len(waiting) - done))
            nbytes = stages * batch * self._threads * piece_bytes(product)
            room -= nbytes
            sizes = f"{self._width}, {product.dot.k}, {self._columns}, {lanes}"
            ring = f"{batch}, {stages}, {held}, {self._pace(product)}"
            type = f"Matvec<{weights_type(product)}, {activations}, {sizes}, {ring}>"
            lines.append(f"{type} m{at}{{{self.reserve('word', nbytes)}, {partials[at]}}};")
        return "\n".join(lines)

    def _ring(self, product: Product, lanes: int, room: int) -> tuple[int, int, int]:
        """The rows in a unit, the units in shared memory, and those held in registers."""
        own, nbytes = ceil_div(self._columns, self._threads // lanes), piece_bytes(product)
        most = power_below(min(MOST_BATCH, own, HELD_BYTES / nbytes))
        if not stages_well(product) or nbytes > MOST_STAGED_BYTES or self._card.architecture < 80:
            return most, 0, 0
        batches = [most >> halvings for halvings in range(most.bit_length())]
        stages = {batch: room // (batch * self._threads * nbytes) for batch in batches}
        for batch in batches:
            units = ceil_div(product.pieces, lanes) * ceil_div(own, batch)
            held = max(units - stages[batch], 0)
            if stages[batch] and held * batch * nbytes <= self._spare_bytes:
                self._spare_bytes -= held * batch * nbytes
                self.holds |= held > 0
                return batch, units - held, held
        return next(((x, stages[x], 0) for x in batches if stages[x] >= 2), (most, 0, 0))

    def _pace(self, product: Product) -> int:
        if not self._in_flight:
            return 0
        round_bytes = self._threads * product.row_bytes / product.pieces
        return min(max(round(self._in_flight / round_bytes), 1), 32)

    def reserve(self, type: str, nbytes: int) -> str:
        start, self.shared_bytes = self.shared_bytes, self.shared_bytes + round_up(nbytes, 16)
        return f"(({type}*)(shared + {start}))"


def start_streams(
    writer: CudaWriter, products: Mapping[int, Product], first_column: str
) -> tuple[str, str]:
    """The code before the wait and after it that sets the weights on their way."""
    starts = {at: writer.program.values[at].args[0] for at in products}
    early, known = [writer.early(starts.values())], set(writer.done)
    late = [writer.compute(list(starts.values()))]
    for at, product in products.items():
        buffer, stride, _ = product.dot.weights
        ahead = starts[at] in known and writer.parameters[buffer].settled
        arguments = f"p{buffer}, {writer.name(starts[at])}, {stride}, {first_column}"
        (early if ahead else late).append(f"m{at}.start<{str(ahead).lower()}>({arguments});")
    return "\n".join(early), "\n".join(late)
