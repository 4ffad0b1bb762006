"""A matmul program for many rows: a kernel for the prologues, and one for tiles of the rest."""

import functools
from typing import NamedTuple

from ggpy.codegen.products import in_whole_pieces
from ggpy.codegen.program import Dot, Program, RowProgram
from ggpy.codegen.quants import FORMATS
from ggpy.codegen.scratch import SCALES, STEP, Planes, with_magnitudes
from ggpy.codegen.skeletons import branches
from ggpy.codegen.writer import Team
from ggpy.rounding import ceil_div, round_up
from ggpy_cuda.launch import Card, Code
from ggpy_cuda.rows import RowBody, row_body
from ggpy_cuda.source import CudaWriter, filled, program_kernel, weights_type

TILE_COLUMNS = 128
STAGES = 3
WIDE = 4096
"""From this many columns on, tiles of 128 rows still give every processor work."""

ENCODINGS = {
    "f32": ("f32", 4, "{}"),
    "f16": ("f16", 2, "{} * scale"),
    "bf16": ("bf16", 2, "{}"),
    "lead": ("bf16", 2, "bf16_lead({})"),
    "rest": ("bf16", 2, "bf16_rest({})"),
}
"""The forms in which activations wait in scratch memory: the type, its bytes, and the rounding."""


class Generated(NamedTuple):
    prologue: Code
    bodies: tuple[RowBody, ...]
    tiles: Code
    tile_rows: int
    column_tiles: int
    scratch_per_row: int


@functools.lru_cache(1024)
def gemm_kernels(program: Program, fast: bool, card: Card) -> Generated:
    generator = _Generator(program, tensor_cores=fast and card.architecture >= 80)
    most_dots = max(len(part.find("dot")) for part in program.parts)
    tall = generator.tensor_cores and most_dots == 1 and sum(p.width for p in program.parts) >= WIDE
    rows = 128 if tall else 64
    bodies, blocks = [], 0
    for part in program.parts:
        source = generator.part(part, first_block=blocks)
        blocks += ceil_div(part.width, TILE_COLUMNS)
        bodies.append((blocks, source))
    source = filled("tiles.cu", rows=rows, column_tiles=blocks, parts=branches("block", bodies))
    line_bytes = STAGES * STEP * 2 if generator.tensor_cores else 36 * 4
    shared = (rows + TILE_COLUMNS) * line_bytes
    tiles = program_kernel("gemm", program, source, headers=["gemm.cuh"], shared_bytes=shared)
    prologues = tuple(map(generator.prologue, range(len(program.prologues))))
    source = branches("blockIdx.y", [(at + 1, body.source) for at, body in enumerate(prologues)])
    prologue = program_kernel("gemm_prologue", program, source, headers=["gemm.cuh"])
    return Generated(
        prologue,
        prologues,
        tiles._replace(starts_early=False),
        rows,
        blocks,
        generator.planes.row_bytes,
    )


def _stored_as(encoding: str) -> tuple[str, int]:
    return ENCODINGS.get(encoding, ENCODINGS["f32"])[:2]


def _pointer(encoding: str, start: int) -> str:
    """To a matmul's activations in one encoding, or to their scales."""
    return f"(({_stored_as(encoding)[0]}*)(scratch + (int64)rows * {start}))"


class _Generator:
    def __init__(self, program: Program, tensor_cores: bool) -> None:
        self.program = program
        self.tensor_cores = tensor_cores
        self.planes = Planes()

    def _plane(self, dot: Dot, encoding: str) -> str:
        return _pointer(encoding, self.planes.start(dot, encoding, _stored_as(encoding)[1]))

    def part(self, part: RowProgram, first_block: int) -> str:
        team = Team(4, 2, 4, "first")
        offsets, epilogue = (CudaWriter(part, self.program.parameters, team) for _ in range(2))
        dots = part.find("dot")
        multiply, results = [offsets.compute([part.values[at].args[0] for at in dots])], []
        for at in dots:
            dot = part.values[at].data
            start = offsets.name(part.values[at].args[0])
            call, scaled = self._product(dot, part.width)
            weights = f"p{dot.weights.buffer}, {start}, {dot.weights.stride}"
            multiply.append(f"{call.format(f'sums{at}')}, {weights});")
            scale = f" * {self._plane(dot, SCALES)}[row]" if scaled else ""
            results.append(epilogue.supply(at, f"sums{at}[r][i]{scale}"))
        return filled(
            "gemm.cu",
            first_block=first_block,
            sums="\n".join(f"Tile<ROWS>::Sums sums{at} = {{}};" for at in dots),
            multiply="\n".join(multiply),
            epilogue="\n".join([*results, epilogue.compute(part.stored, epilogue.stores)]),
        )

    def _product(self, dot: Dot, width: int) -> tuple[str, bool]:
        """The start of the call that multiplies, and whether its rows were scaled."""
        dtype = self.program.parameters[dot.weights.buffer].dtype
        shape = f"{weights_type(self.program, dot)}, {width}, {dot.depth}"
        if not self.tensor_cores:
            return f"tile.multiply_exactly<{shape}>({{}}, {self._plane(dot, 'f32')}", False
        if dtype == "f16" or dtype in FORMATS:
            type, passes = "f16" if dtype == "f16" else "bf16", 1
            planes = [self._plane(dot, type)] * 2
        else:
            type, passes = "bf16", 2 if dtype == "bf16" else 3
            planes = [self._plane(dot, "lead"), self._plane(dot, "rest")]
        flags = f"{type == 'bf16'}, {dtype == type and in_whole_pieces(dot)}, {passes}".lower()
        return f"tile.multiply<{type}, {shape}, {flags}>({{}}, {', '.join(planes)}", type == "f16"

    def prologue(self, which: int) -> RowBody:
        planes = self.planes.of_prologue(which)
        prologue, largest = with_magnitudes(self.program.prologues[which], planes)
        reach = round_up(prologue.width, STEP)

        def use(writer: CudaWriter) -> str:
            lines = []
            for (result, encoding), start in planes.items():
                plane = _pointer(encoding, start)
                scale = f"f16_scale({writer.name(largest[result])})" if result in largest else "1"
                if encoding == SCALES:
                    lines.append(f"if (live && {writer.first} == 0) {plane}[row] = 1.0f / {scale};")
                else:
                    place, form = f"{plane} + (int64)row * {reach} + k", ENCODINGS[encoding][2]
                    statements = writer.padded(prologue.results[result], reach, place, form)
                    lines.append(f"if (live) {{ const float scale = {scale}; {statements} }}")
            return "\n".join(lines)

        targets = [*prologue.results, *largest.values()]
        return row_body(self.program, prologue, reach, targets, use)
