"""The GEMM for a GPU whose cooperative matrices have a known layout. Weights are decoded in
registers, as the M operand, so that a tile may have as few as 8 rows."""

import functools
import itertools

from ggpy.codegen.gpu.matmul import ExpertRouting, Matmul, has_aligned_fragments, matmuls_of
from ggpy.codegen.gpu.scratch import ScratchLayout
from ggpy.codegen.gpu.templates import branches
from ggpy.codegen.gpu.writer import ThreadGroup
from ggpy.codegen.ir.lower import Lowered
from ggpy.codegen.ir.program import PERIOD, ROWS, Program, RowProgram
from ggpy.quant.decoders import FORMATS
from ggpy.rounding import ceil_div, power_above, power_below, round_up
from ggpy_vulkan.kernels.formats import partner_of
from ggpy_vulkan.kernels.source import VEC, GlslWriter, Shader, render
from ggpy_vulkan.ops.matmul.experts import expert_tiles, sort_by_expert, sorted_rows
from ggpy_vulkan.ops.matmul.mma_tiles import CHUNK_BYTES, Tile
from ggpy_vulkan.ops.matmul.prologues import SCRATCH, STORED_ROWS, Prologues, Stored, pieces
from ggpy_vulkan.ops.matmul.scaling import row_scale, unscaled, weights_scale
from ggpy_vulkan.runtime.launch import Argument, Field, Gpu, Launch

FLOAT_WORDS = 32
"""The registers in which a thread prefetches weights that are not quantised."""
SHARED_SUMS = {VEC: "shared_quad(own / 4 + more / 4)", 1: "shared_float(own + more)"}
ROUND_FLOATS = 17 << 8
"""The shared memory for a round of the epilogue, unless the main loop takes more."""


def mma_launches(
    lowered: Lowered, routing: ExpertRouting | None, gpu: Gpu, tile: Tile
) -> list[Launch]:
    rows, period = lowered.sizes[ROWS], lowered.sizes[PERIOD]
    gemm = _Gemm(lowered.program, tile, bool(routing), gpu)
    # The last tile may read past its rows, and never uses what it finds.
    if not routing:
        row_tiles, matrices = ceil_div(period, tile.rows), rows // period
        stored_rows = matrices * round_up(period, 8) + tile.rows
        blocks = row_tiles * gemm.column_tiles * matrices
        return gemm.prologues.before(gemm.code, lowered, blocks, stored_rows, row_tiles=row_tiles)
    row_tiles = expert_tiles(routing, tile.rows)
    stored_rows = 8 * expert_tiles(routing, 8) + tile.rows
    start = stored_rows * gemm.layout.row_bytes
    more: dict[str, Argument] = {"row_tiles": row_tiles, **sorted_rows(routing, tile.rows, start)}
    blocks = row_tiles * gemm.column_tiles
    launches = gemm.prologues.before(gemm.code, lowered, blocks, stored_rows, **more)
    return [sort_by_expert(routing, gpu, tile.rows, start), *launches]


@functools.lru_cache(1024)
class _Gemm:
    def __init__(self, program: Program, tile: Tile, grouped: bool, gpu: Gpu) -> None:
        self._program, self._tile, self.layout = program, tile, ScratchLayout()
        shader = self._shader = Shader(gpu, tile.threads)
        shader.fields += [SCRATCH, STORED_ROWS, Field("row_tiles", "int")]
        shader.fields += [Field("order", "address"), Field("ranges", "address")] * grouped
        shader.use_matrices("mma.comp")
        shader.include(render("mma_tile.comp", **tile._asdict()))
        self._staged = 0
        self.column_tiles, bodies = 0, []
        for part in program.parts:
            matmuls = matmuls_of(program, part)
            source = self._part(part, matmuls)
            self.column_tiles += ceil_div(part.width, tile.columns(list(matmuls.values())))
            bodies.append((self.column_tiles, source))
        source = render(
            "tiles.comp",
            column_tiles=self.column_tiles,
            splits=1,
            reducing=False,
            grouped=int(grouped),
            parts=branches("tile", bodies),
        )
        self.code = shader.finish_program("mma_gemm", program, source)
        self.prologues = Prologues(program, self.layout, gpu, grouped)

    def _take(self, floats: int) -> None:
        self._shader.next_branch()
        self._shader.take(floats)

    def _part(self, part: RowProgram, matmuls: dict[int, Matmul]) -> str:
        shader, tile, every = self._shader, self._tile, list(matmuls.values())
        bands, columns = tile.bands_of(every), tile.columns(every)
        offsets = GlslWriter(shader, self._program, part, ThreadGroup(1, 1, 1, "first"), "w")
        starts = offsets.compute([part.values[at].args[0] for at in matmuls])
        loops, done = [], 0
        for _, alike in itertools.groupby(matmuls.items(), key=lambda x: _activations_of(x[1])):
            own = [(x, offsets.name(part.values[at].args[0])) for at, x in alike]
            loops.append(self._loop(own, bands, part.width, done))
            done += len(own)

        octet_floats = tile.splits * len(matmuls) * 8 * (columns + VEC)
        most = min(max(ROUND_FLOATS, self._staged) // octet_floats, tile.threads // (8 * VEC))
        round = _largest_divisor(tile.octets, most)
        self._take(round * octet_floats)
        vec = VEC if 8 * round * columns >= VEC * tile.threads else 1
        lanes = _largest_divisor(columns // vec, tile.threads // (8 * round))
        group = ThreadGroup(lanes, vec, columns // (lanes * vec), "first")
        epilogue = GlslWriter(shader, self._program, part, group)
        ready, results = [epilogue.ready(part.stored)], []
        for dot, (at, matmul) in enumerate(matmuls.items()):
            ready.append(f"const float row_scale{dot} = {row_scale(self.layout, matmul)};")
            total = f"totals[{dot}]" + ("[i / 4][i % 4]" if vec == VEC else "[i]")
            scale = weights_scale(shader, matmul)
            results.append(epilogue.supply(at, unscaled(total, f"row_scale{dot}", scale)))
        return render(
            "mma_gemm.comp",
            bands=bands,
            matmuls=len(matmuls),
            round=round,
            lanes=lanes,
            vec=vec,
            vectors=group.vectors,
            type="vec4" if vec == VEC else "float",
            shared=SHARED_SUMS[vec],
            first_tile=self.column_tiles,
            starts=starts,
            multiply="\n".join(loops),
            ready="\n".join(ready),
            epilogue="\n".join([*results, epilogue.compute_stores()]),
        )

    def _loop(self, own: list[tuple[Matmul, str]], bands: int, width: int, first_dot: int) -> str:
        shader, tile, (matmul, _) = self._shader, self._tile, own[0]
        fetch = "coming[{dot}][line][f] = {fetch}({buffer}, {place}, k, {k}, false);"
        fetches = []
        for dot, (each, offset) in enumerate(own):
            slots = shader.weights(each, paired=True)
            place = "{} + column * {stride}, further * {stride}".format(offset, **slots)
            fetches.append(fetch.format(dot=dot, place=place, **slots))
        quantised, count = matmul.dtype in FORMATS, 4
        if not quantised:
            words = 2 * bands * len(own) * (8 if slots["raw"] == "Raw_f32" else 4)
            count = min(
                power_below(FLOAT_WORDS // words), power_above(ceil_div(matmul.dot.k, 32)), 4
            )
        stage = min(tile.stage, count)
        if tile.across > 1:
            staged = 2 * tile.splits * stage * tile.octets * CHUNK_BYTES // 4
            self._staged = max(self._staged, staged)
            self._take(staged)
        encoding = pieces(partner_of(matmul.dtype) if quantised else -1)
        stored = Stored.of(self.layout, matmul.dot, encoding)
        return render(
            "mma_loop.comp",
            dots=len(own),
            first_dot=first_dot,
            pieces=count,
            stage=stage,
            array=stored.array,
            row_bytes=stored.row_bytes,
            width=width,
            fetches=" ".join(fetches),
            scales=", ".join(weights_scale(shader, each) for each, _ in own),
            direct=int(slots["raw"] == "Raw_f16"),
            **slots,
        )


def _largest_divisor(number: int, most: int) -> int:
    return max(x for x in range(1, max(most, 1) + 1) if number % x == 0)


def _activations_of(matmul: Matmul) -> object:
    """Matmuls for which this is equal share a main loop."""
    return matmul.dot.operand, matmul.dtype, has_aligned_fragments(matmul.dot)
