"""A GEMM's prologue kernel, which leaves the activations in scratch memory in the encodings that
the tiles read. The layouts are in encodings.cuh."""

from typing import NamedTuple

from ggpy.codegen.gpu.launch import RowBody
from ggpy.codegen.gpu.scratch import SCALES, ScratchLayout, with_magnitudes
from ggpy.codegen.gpu.templates import branches
from ggpy.codegen.ir.program import Dot, Program
from ggpy.rounding import ceil_div, power_above, round_up
from ggpy_cuda.kernels.source import CudaWriter, header, program_kernel, render
from ggpy_cuda.ops.rows import MAX_HELD, VEC, row_body
from ggpy_cuda.runtime.launch import THREADS, Code


class Encoding(NamedTuple):
    type: str
    value_bytes: int
    k_tile: int  # rows are padded with zeros to a multiple of this
    store: str  # writes the vector `vec`, from column `k`, into an array


ENCODINGS = {
    "f32": Encoding("f32", 4, 64, "write_vector<VEC>({array} + (int64)row * {width} + k, vec)"),
    "f16": Encoding("f16", 2, 64, "line.write({array}, k, vec)"),
    "split": Encoding("bf16", 4, 64, "line.write_split({array}, k, vec)"),
    "permuted f16": Encoding("f16", 2, 256, "line.write_permuted({array}, k, vec)"),
    "permuted bf16": Encoding("bf16", 2, 256, "line.write_permuted({array}, k, vec)"),
    SCALES: Encoding("f32", 0, 1, ""),
}
"""Rows in f16 are scaled by a power of two, which SCALES undoes."""


class Activations:
    """The arrays that a program's tiles have asked for, from the offset `activations_at`."""

    def __init__(self, program: Program, grouped: bool) -> None:
        self._program, self._grouped = program, grouped
        self.layout = ScratchLayout()

    def pointer(self, dot: Dot, encoding: str) -> str:
        _, value_bytes, k_tile, _ = ENCODINGS[encoding]
        return _pointer(encoding, self.layout.start(dot, encoding, value_bytes, k_tile))

    def kernel(self) -> tuple[Code, list[RowBody]]:
        """It has a row of blocks for each prologue. Blocks are larger if rows are too long for
        the registers of a usual block."""
        widest = max(prologue.width for prologue in self._program.prologues)
        threads = min(max(power_above(ceil_div(widest, MAX_HELD)), THREADS), 1024)
        bodies = [self._body(which, threads) for which in range(len(self._program.prologues))]
        sources = [(at + 1, body.source) for at, body in enumerate(bodies)]
        code = program_kernel(
            "gemm_prologue",
            self._program,
            render("gemm_prologue.cu", prologues=branches("blockIdx.y", sources)),
            headers=[header("encodings.cuh")],
            threads=threads,
            blocks_per_sm=2 if threads > THREADS else 1,
            own=["activations_at"],
        )
        return code, bodies

    def _body(self, which: int, threads: int) -> RowBody:
        arrays = self.layout.of_prologue(which)
        prologue, largest = with_magnitudes(self._program.prologues[which], arrays)
        k_tile = max((ENCODINGS[encoding].k_tile for _, encoding in arrays), default=VEC)
        line = "sorted(row, rows, scratch)" if self._grouped else "in_place(row, rows, period)"

        def use(writer: CudaWriter) -> str:
            lines = [f"const Line line = Line::{line};"]
            for (result, name), start in arrays.items():
                array, encoding = _pointer(name, start), ENCODINGS[name]
                scaled = encoding.type == "f16" or name == SCALES
                scale = f"f16_scale({writer.name(largest[result])})" if scaled else "1"
                if name == SCALES:
                    lines.append(f"if (live && {writer.first} == 0) {array}[row] = 1.0f / {scale};")
                else:
                    width = round_up(prologue.width, encoding.k_tile)
                    store = encoding.store.format(array=array, width=width)
                    statements = writer.padded(prologue.results[result], width, store, "{} * scale")
                    lines.append(f"if (live) {{ const float scale = {scale}; {statements} }}")
            return "\n".join(lines)

        lane = "permuted_lane(threadIdx.x % LANES)" if k_tile == 256 else "threadIdx.x % LANES"
        targets, width = [*prologue.results, *largest.values()], round_up(prologue.width, k_tile)
        return row_body(self._program, prologue, width, targets, use, threads, lane)


def _pointer(encoding: str, start: int) -> str:
    return f"(({ENCODINGS[encoding].type}*)(scratch + activations_at + (int64)rows * {start}))"
