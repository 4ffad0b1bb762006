"""Divides one block's threads and shared memory among the matvecs that it computes."""

from collections.abc import Mapping
from typing import NamedTuple

from ggpy.codegen.gpu.matmul import Matmul, matmuls_of
from ggpy.codegen.gpu.quant_source import decoder_source
from ggpy.codegen.ir.program import Program, RowProgram
from ggpy.quant.decoders import GROUP
from ggpy.rounding import ceil_div, power_below, round_up
from ggpy_cuda.kernels.source import (
    CudaWriter,
    fragment_bytes,
    slot_bytes,
    supports_cp_async,
    weights_type,
)
from ggpy_cuda.runtime.launch import Gpu

MAX_BATCH = 4
MAX_CHUNK = 1024
"""The activations that a warp searches at once for those that are not zero."""
MIN_RING_BYTES = 32 << 10
SHALLOWEST_RING = 3
HELD_BYTES = 128
"""The weights that a thread has in registers at once."""
GROUP_BYTES = {"float": 36 * 4, "Q8Activations": 48}
"""What 32 activations take in shared memory."""


def matvec_matmuls(program: Program, part: RowProgram) -> dict[int, Matmul]:
    """The part's matmuls. An f32 fragment is one 16-byte copy; two would each use half a sector."""
    matmuls = matmuls_of(program, part).items()
    return {at: x._replace(float_fragment=4) if x.dtype == "f32" else x for at, x in matmuls}


class BlockMatvecs:
    """Declares an instance `m7` of the template `Matvec` for the matmul that is value 7.

    Until the previous kernel ends, prefetch is throttled to about `in_flight` bytes of weights,
    unless that is 0. A thread may hold `spare_bytes` more of them in registers. Activations are in
    shared memory or, given `scratch_start`, in scratch memory from that offset. The block takes so
    many `rows` of them. Its ring buffers take `ring_bytes` at most, if that leaves a few stages.
    """

    def __init__(
        self,
        gpu: Gpu,
        threads: int,
        width: int,
        columns: int,
        in_flight: int = 0,
        spare_bytes: int = 0,
        scratch_start: int | None = None,
        rows: int = 1,
        ring_bytes: int | None = None,
    ) -> None:
        self.gpu, self._threads, self._width, self._columns = gpu, threads, width, columns
        self._in_flight, self._spare_bytes = in_flight, spare_bytes
        self.rows, self._ring_bytes = rows, ring_bytes or gpu.shared_bytes
        self.shared_bytes = 0
        self.scratch_end = scratch_start  # for each row
        self.holds = False

    def activations(self, type: str, k: int) -> str:
        """A pointer to a buffer for the activations. In scratch memory, all of a row's blocks write
        the same values to it."""
        nbytes = self.rows * ceil_div(k, GROUP) * GROUP_BYTES[type]
        if self.scratch_end is None:
            return self.reserve(type, nbytes)
        start, self.scratch_end = self.scratch_end, self.scratch_end + nbytes
        return f"(({type}*)(scratch + (int64)rows * {start} + (int64)row * {nbytes}))"

    def declare(self, matmuls: Mapping[int, Matmul], groups: Mapping[int, tuple[int, str]]) -> str:
        """`groups` has the lanes and the activation type of each matmul. Call this last: the ring
        buffers get what is left of half an SM's shared memory, the rest being the next kernel's."""
        partials = {
            at: self.reserve("float", 4 * self.rows * self._columns * ceil_div(lanes, 32))
            for at, (lanes, _) in groups.items()
        }
        books = {
            matmuls[at].dtype: "nullptr" for at, (_, type) in groups.items() if type != "float"
        }
        lines = []
        for dtype in books:
            if codebook := decoder_source(dtype, can_permute=True).codebook:
                books[dtype], room = f"shared_{dtype}", self.reserve("word", codebook.words.nbytes)
                lines.append(f"const word* {books[dtype]} = {dtype}::share_codebook({room});")
        space = max(self.gpu.shared_bytes // 2 - self.shared_bytes, MIN_RING_BYTES)
        shallowest = SHALLOWEST_RING * sum(slot_bytes(x, self._threads) for x in matmuls.values())
        wanted = max(self._ring_bytes, shallowest)
        space = min(space, self.gpu.shared_bytes - self.shared_bytes, wanted)
        waiting = sorted(matmuls, key=lambda at: matmuls[at].row_bytes)
        for done, at in enumerate(waiting):
            matmul, (lanes, activations) = matmuls[at], groups[at]
            batch, stages, held = self._ring(matmul, lanes, space // (len(waiting) - done))
            nbytes = stages * batch * slot_bytes(matmul, self._threads)
            space -= nbytes
            sizes = f"{self.rows}, {self._width}, {matmul.dot.k}, {self._columns}, {lanes}"
            ring = f"{batch}, {stages}, {held}, {self._throttle(matmul)}"
            type = f"Matvec<{weights_type(matmul)}, {activations}, {sizes}, {ring}>"
            members = self.reserve("word", nbytes), partials[at], books.get(matmul.dtype, "nullptr")
            lines.append(f"{type} m{at}{{{', '.join(members)}}};")
        return "\n".join(lines)

    def declare_sparse(self, matmuls: Mapping[int, Matmul]) -> str:
        """Instances of `SparseMatvec` instead, for weights in panels."""
        warps, lines = self._threads // 32, []
        for at, matmul in matmuls.items():
            chunk = min(round_up(ceil_div(matmul.dot.k, warps), 32), MAX_CHUNK)
            lists = self.reserve("unsigned short", 2 * warps * chunk)
            partials = self.reserve("float", 4 * warps * self._columns)
            sizes = f"{self._width}, {matmul.dot.k}, {self._columns}, {chunk}"
            type = f"SparseMatvec<{weights_type(matmul)}, {sizes}, {self.gpu.weights_fit_f16:d}>"
            lines.append(f"{type} m{at}{{{lists}, {partials}}};")
        return "\n".join(lines)

    def _ring(self, matmul: Matmul, lanes: int, space: int) -> tuple[int, int, int]:
        """The weight rows in a stage, the stages in the ring buffer, and those in registers."""
        own, nbytes = ceil_div(self._columns, self._threads // lanes), fragment_bytes(matmul)
        most = power_below(min(MAX_BATCH if self.rows == 1 else MAX_BATCH // 2, own))
        unstaged = min(most, power_below(HELD_BYTES / nbytes)), 0, 0
        if not supports_cp_async(matmul, lanes) or self.gpu.architecture < 80:
            return unstaged
        batches = [most >> halvings for halvings in range(most.bit_length())]
        stages = {batch: space // (batch * slot_bytes(matmul, self._threads)) for batch in batches}
        for batch in batches:
            units = ceil_div(matmul.fragments, lanes) * ceil_div(own, batch)
            held = max(units - stages[batch], 0)
            if stages[batch] and held * batch * nbytes <= self._spare_bytes:
                self._spare_bytes -= held * batch * nbytes
                self.holds |= held > 0
                return batch, units - held, held
        return next(((x, stages[x], 0) for x in batches if stages[x] >= 2), unstaged)

    def _throttle(self, matmul: Matmul) -> int:
        if not self._in_flight:
            return 0
        round_bytes = self._threads * matmul.row_bytes / matmul.fragments
        return min(max(round(self._in_flight / round_bytes), 1), 32)

    def reserve(self, type: str, nbytes: int) -> str:
        start, self.shared_bytes = self.shared_bytes, self.shared_bytes + round_up(nbytes, 16)
        return f"(({type}*)(shared + {start}))"


class Prefetch(NamedTuple):
    """The code before and after the PDL wait that starts to prefetch the weights."""

    early: str
    late: str
    in_order: bool  # whether they all start on one side of it


def prefetch_weights(
    writer: CudaWriter,
    matmuls: Mapping[int, Matmul],
    first_column: str,
    has_waited: tuple[str, str] = ("false", "true"),
    defers: bool = False,
) -> Prefetch:
    """`has_waited` has that argument of `Matvec::start`, for each side. A block that `defers`
    weights must `resume` them."""
    starts = {at: writer.program.values[at].args[0] for at in matmuls}
    early, known = [writer.early(starts.values())], set(writer.done)
    late = [writer.compute(list(starts.values()))]
    for number, (at, matmul) in enumerate(matmuls.items()):
        buffer, stride, *_ = matmul.dot.weights
        ahead = starts[at] in known and writer.parameters[buffer].settled
        arguments = f"p{buffer}, {writer.name(starts[at])}, {stride}, {first_column}"
        first = int(number == 0) if defers else f"decltype(m{at})::UNITS"
        start = f"m{at}.start<{first}>({arguments}, {has_waited[not ahead]});"
        (early if ahead else late).append(start)
    return Prefetch("\n".join(early), "\n".join(late), min(len(early), len(late)) == 1)
