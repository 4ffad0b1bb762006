"""The matvec kernel, for a matmul program with few rows. A block decodes each of its weights once,
for up to eight rows.

With one row, every block recomputes the prologues. They get a kernel of their own with more rows,
where their results would not fit in shared memory, and on a software device, which compiles that
faster.
"""

import functools

from ggpy.codegen.gpu.matmul import Matmul, matmuls_of
from ggpy.codegen.gpu.scratch import ScratchLayout
from ggpy.codegen.gpu.templates import branches
from ggpy.codegen.gpu.writer import ThreadGroup
from ggpy.codegen.ir.lower import Lowered
from ggpy.codegen.ir.program import PERIOD, ROWS, Program, RowProgram
from ggpy.quant.decoders import GROUP, INTEGER_FORMATS
from ggpy.rounding import ceil_div, round_up
from ggpy_vulkan.kernels.formats import partner_of
from ggpy_vulkan.kernels.source import VEC, GlslWriter, Shader, program_launch, render
from ggpy_vulkan.ops.matmul.block_matvec import Activations, BlockMatvec, in_memory
from ggpy_vulkan.ops.matmul.matvec_blocks import Blocks, PartBlocks, blocks_of, in_flight
from ggpy_vulkan.ops.matmul.prologues import F32, SCRATCH, STORED_ROWS, Prologues, Stored, q8
from ggpy_vulkan.runtime.launch import Gpu, Launch


def matvec_launches(
    lowered: Lowered, fast: bool, gpu: Gpu, tile_rows: int, row_tiles: int
) -> list[Launch]:
    """Sized for about `row_tiles` tiles of `tile_rows` rows that share their weights."""
    rows, period = lowered.sizes[ROWS], lowered.sizes[PERIOD]
    blocks = blocks_of(lowered.program, gpu, tile_rows, row_tiles)
    kernel = _Matvec(lowered.program, fast, gpu, blocks, gpu.software or tile_rows > 1)
    if kernel.code.shared_bytes > gpu.shared_bytes:
        kernel = _Matvec(lowered.program, fast, gpu, blocks, True)
    tiles = rows if tile_rows == 1 else rows // period * ceil_div(period, tile_rows)
    if kernel.prologues:
        return kernel.prologues.before(kernel.code, lowered, kernel.tiles * tiles)
    return [program_launch(kernel.code, lowered, kernel.tiles * tiles)]


@functools.lru_cache(1024)
class _Matvec:
    def __init__(self, program: Program, fast: bool, gpu: Gpu, blocks: Blocks, apart: bool) -> None:
        self.program, self.blocks, self.shader = program, blocks, Shader(gpu, blocks.threads)
        self.layout = ScratchLayout() if apart else None
        self._fast = fast
        self.shader.fields += [SCRATCH, STORED_ROWS] * apart
        self.tiles, bodies = 0, []  # a tile is a block's work, for one tile of rows
        for prologue in program.prologues:
            if prologue.stores and not apart:  # one block writes out what others need of it
                self.shader.next_branch()
                writer, self.tiles = self.prologue_writer(prologue, "x"), self.tiles + 1
                ready = "const bool live = true;\nconst index row = first_row;"
                bodies.append((self.tiles, f"{ready}\n{writer.compute_stores()}"))
        for part, own in zip(program.parts, blocks.parts):
            self.shader.next_branch()
            source = self._part(part, own)
            self.tiles += ceil_div(part.width, own.columns)
            bodies.append((self.tiles, source))
        parts = branches("tile", bodies)
        source = render("matvecs.comp", rows=blocks.rows, tiles=self.tiles, parts=parts)
        self.code = self.shader.finish_program("matvec", program, source)
        self.prologues = Prologues(program, self.layout, gpu) if self.layout else None

    def rounds(self, matmul: Matmul) -> bool:
        """Whether its activations are Q8."""
        return self._fast and self.shader.gpu.rounds_to_q8 and matmul.dtype in INTEGER_FORMATS

    def prologue_writer(self, prologue: RowProgram, prefix: str) -> GlslWriter:
        width, most = round_up(prologue.width, GROUP), 2 * self.shader.gpu.max_held
        group = ThreadGroup.covering(width, self.shader.threads, VEC, most, f"thread * {VEC}")
        return GlslWriter(self.shader, self.program, prologue, group, prefix)

    def _part(self, part: RowProgram, own: PartBlocks) -> str:
        shader, columns, rows = self.shader, own.columns, self.blocks.rows
        matmuls = matmuls_of(self.program, part)
        group = ThreadGroup(columns, 1, 1, f"(first_column + thread % {columns})")
        epilogue, operands = GlslWriter(shader, self.program, part, group), _Operands(self)
        starts = [epilogue.compute([part.values[at].args[0] for at in matmuls])]
        multiply: list[str] = []
        sums = {}
        for at, matmul in matmuls.items():
            fragment_bytes = matmul.row_bytes / matmul.fragments
            matvec = BlockMatvec(
                shader,
                matmul,
                f"weights{at}",
                epilogue.name(part.values[at].args[0]),
                width=part.width,
                walk=self.blocks.walk(own, matmul, shader.gpu),
                held=(in_flight(matmul, rows) + 0.5) * fragment_bytes,
                paired=self.rounds(matmul),
            )
            if not multiply or own.rounds == 1:
                starts.append(matvec.start())
            multiply.append(matvec.multiply(operands.activations(matmul)))
            sums[at] = matvec.result(f"own_row * {columns} + thread % {columns}")
        starts = [operands.ready(), *starts, epilogue.ready(part.stored)]
        results = [epilogue.supply(at, total) for at, total in sums.items()]
        return render(
            "matvec.comp",
            columns=columns,
            rows=rows,
            first_tile=self.tiles,
            starts="\n".join(starts),
            prologues=operands.source(),
            multiply="\n".join(multiply),
            epilogue="\n".join([*results, epilogue.compute_stores()]),
        )


class _Operands:
    """The prologue results that one part needs, and where its matmuls read them."""

    def __init__(self, kernel: _Matvec) -> None:
        self.kernel = kernel
        self.writers: dict[int, GlslWriter] = {}
        self.offsets: dict[int, list[int]] = {}
        self.shared: dict[int, dict[tuple[int, int | None], int]] = {}
        """The first quad, by value and by the partner of its Q8 fragments."""

    def activations(self, matmul: Matmul) -> Activations:
        assert matmul.dot.operand
        (which, result), kernel = matmul.dot.operand, self.kernel
        prologue = kernel.program.prologues[which]
        if which not in self.writers:
            self.writers[which] = kernel.prologue_writer(prologue, f"x{which}_")
            self.offsets[which], self.shared[which] = [], {}
        at = prologue.results[result]
        value, is_q8 = prologue.values[at], kernel.rounds(matmul)
        partner = partner_of(matmul.dtype) if is_q8 else None
        if is_q8:
            kernel.shader.include(render("q8.comp"))
        stored = value.op == "load" and kernel.program.parameters[value.data.buffer].dtype == "f32"
        if stored and value.data.stride == 1 and not is_q8 and kernel.blocks.rows == 1:
            self.offsets[which].append(value.args[0])
            return in_memory(matmul, value.data, self.writers[which].name(value.args[0]))
        if kernel.layout:
            encoding = F32 if partner is None else q8(partner)
            line = Stored.of(kernel.layout, matmul.dot, encoding).line("ROW_AT(r)")
            if is_q8:
                return Activations(f"read_q8({line}, {matmul.fragments}, k / 32)", is_q8=True)
            return Activations(f"read_quad_f32({line}, k + 4 * j)")
        if (at, partner) not in self.shared[which]:
            quads = ceil_div(prologue.width, GROUP) * (3 if is_q8 else 9)
            self.shared[which][at, partner] = kernel.shader.take(quads * VEC)
        start = self.shared[which][at, partner]
        if is_q8:
            return Activations(f"shared_bytes({start} + k / 32, {matmul.fragments})", is_q8=True)
        return Activations(f"shared_quad({start} + bank_padded(k) + j)")

    def ready(self) -> str:
        """Their loads, which would otherwise come back only after the weights."""
        return "\n".join(x.ready(at for at, _ in self.shared[n]) for n, x in self.writers.items())

    def source(self) -> str:
        lines = []
        for which, writer in self.writers.items():
            lines.append(writer.compute(self.offsets[which]))
            if shared := self.shared[which]:
                targets = [at for at, _ in shared]
                lines.append(writer.compute(targets, functools.partial(_to_shared, writer, shared)))
        return "\n".join([*lines, "barrier();" * any(self.shared.values())])


def _to_shared(writer: GlslWriter, shared: dict[tuple[int, int | None], int]) -> str:
    groups = ceil_div(writer.program.width, GROUP)

    def statement(partner: int | None, start: int) -> str:
        if partner is None:
            return f"share_floats({start}, k, vec, k < {groups * GROUP});"
        return f"share_q8({start}, {groups}, {partner}, k, vec);"

    return "\n".join(
        writer.each_vector(at, statement(partner, start)) for (at, partner), start in shared.items()
    )
