"""The matvec kernel, for a matmul program with few rows. It reads each weight once a row.

Every block recomputes the prologues. They get a kernel of their own where their results would not
fit in shared memory, and on a software device, which compiles that faster.
"""

import functools

from ggpy.codegen.gpu.matmul import BLOCK_BYTES, Matmul, block_columns, matmuls_of
from ggpy.codegen.gpu.scratch import ScratchLayout
from ggpy.codegen.gpu.templates import branches
from ggpy.codegen.gpu.writer import ThreadGroup
from ggpy.codegen.ir.lower import Lowered
from ggpy.codegen.ir.program import ROWS, Program, RowProgram
from ggpy.quant.decoders import FORMATS, GROUP
from ggpy.rounding import ceil_div, round_up
from ggpy_vulkan.kernels.source import VEC, GlslWriter, Shader, program_launch, render
from ggpy_vulkan.ops.matmul.block_matvec import Activations, BlockMatvec, in_memory
from ggpy_vulkan.ops.matmul.prologues import SCRATCH, Prologues, row_address
from ggpy_vulkan.runtime.launch import Gpu, Launch

SOFTWARE_LANES = 4


def matvec_launches(lowered: Lowered, fast: bool, gpu: Gpu) -> list[Launch]:
    kernel = _Matvec(lowered.program, fast, gpu, gpu.software)
    if kernel.code.shared_bytes > gpu.shared_bytes:
        kernel = _Matvec(lowered.program, fast, gpu, True)
    blocks = kernel.tiles * lowered.sizes[ROWS]
    if kernel.prologues:
        return kernel.prologues.before(kernel.code, lowered, blocks)
    return [program_launch(kernel.code, lowered, blocks)]


@functools.lru_cache(1024)
class _Matvec:
    def __init__(self, program: Program, fast: bool, gpu: Gpu, apart: bool) -> None:
        self.program, self.shader = program, Shader(gpu)
        self.layout = ScratchLayout() if apart else None
        self.rounds = fast and not apart and gpu.integer_dot and gpu.subgroup * VEC >= GROUP
        self.shader.fields += [SCRATCH] * apart
        self.tiles, bodies = 0, []  # a tile is a block's work, for one row
        for prologue in program.prologues:
            if prologue.stores and not apart:  # one block writes out what others need of it
                self.shader.next_branch()
                writer, self.tiles = self.prologue_writer(prologue, "x"), self.tiles + 1
                stores = writer.compute_stores()
                bodies.append((self.tiles, f"const bool live = true;\n{stores}"))
        for part, wanted in zip(program.parts, block_columns(program, gpu.sm_count, gpu.threads)):
            self.shader.next_branch()
            columns = gpu.threads // SOFTWARE_LANES if gpu.software else wanted
            source = self._part(part, columns)
            self.tiles += ceil_div(part.width, columns)
            bodies.append((self.tiles, source))
        source = render("matvecs.comp", parts=branches("tile", bodies))
        self.code = self.shader.finish_program("matvec", program, source)
        self.prologues = Prologues(program, self.layout, gpu) if self.layout else None

    def prologue_writer(self, prologue: RowProgram, prefix: str) -> GlslWriter:
        width, most = round_up(prologue.width, GROUP), 2 * self.shader.gpu.max_held
        group = ThreadGroup.covering(width, self.shader.threads, VEC, most, f"thread * {VEC}")
        return GlslWriter(self.shader, self.program, prologue, group, prefix)

    def _part(self, part: RowProgram, columns: int) -> str:
        shader, threads = self.shader, self.shader.threads
        matmuls = matmuls_of(self.program, part)
        group = ThreadGroup(columns, 1, 1, f"(first_column + thread % {columns})")
        epilogue, operands = GlslWriter(shader, self.program, part, group), _Operands(self)
        starts = [epilogue.compute([part.values[at].args[0] for at in matmuls])]
        multiply, sums = [], {}
        for at, matmul in matmuls.items():
            lanes = max(1 if shader.gpu.software else matmul.lanes(threads), threads // columns)
            matvec = BlockMatvec(
                shader,
                matmul,
                f"weights{at}",
                epilogue.name(part.values[at].args[0]),
                width=part.width,
                lanes=lanes,
                columns=columns * lanes // threads,
                held=2 * BLOCK_BYTES / threads / len(matmuls),
            )
            starts.append(matvec.start())
            multiply.append(matvec.multiply(operands.activations(matmul)))
            sums[at] = matvec.result(f"thread % {columns}")
        starts.append(epilogue.ready(part.stored))
        results = [epilogue.supply(at, total) for at, total in sums.items()]
        return render(
            "matvec.comp",
            columns=columns,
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
        self.shared: dict[int, dict[tuple[int, str], int]] = {}  # the quad, by value and form

    def activations(self, matmul: Matmul) -> Activations:
        assert matmul.dot.operand
        (which, result), kernel = matmul.dot.operand, self.kernel
        prologue = kernel.program.prologues[which]
        if which not in self.writers:
            self.writers[which] = kernel.prologue_writer(prologue, f"x{which}_")
            self.offsets[which], self.shared[which] = [], {}
        at = prologue.results[result]
        value, is_q8 = prologue.values[at], kernel.rounds and matmul.dtype in FORMATS
        stored = value.op == "load" and kernel.program.parameters[value.data.buffer].dtype == "f32"
        if stored and value.data.stride == 1 and not is_q8:
            self.offsets[which].append(value.args[0])
            return in_memory(matmul, value.data, self.writers[which].name(value.args[0]))
        if kernel.layout:
            line = row_address(kernel.layout.start(matmul.dot, "f32", 4), prologue.width, 4)
            return Activations(f"read_quad_f32({line}, k + 4 * j)")
        key = (at, "q8" if is_q8 else "floats")
        if key not in self.shared[which]:
            quads = ceil_div(prologue.width, GROUP) * (3 if is_q8 else 9)
            self.shared[which][key] = kernel.shader.take(quads * VEC)
        start = self.shared[which][key]
        if is_q8:
            return Activations(f"shared_q8({start}, k)", is_q8=True)
        return Activations(f"shared_quad({start} + bank_padded(k) + j)")

    def source(self) -> str:
        lines = []
        for which, writer in self.writers.items():
            lines.append(writer.compute(self.offsets[which]))
            if shared := self.shared[which]:
                targets = [at for at, _ in shared]
                lines.append(writer.compute(targets, functools.partial(_to_shared, writer, shared)))
        return "\n".join([*lines, "barrier();" * any(self.shared.values())])


def _to_shared(writer: GlslWriter, shared: dict[tuple[int, str], int]) -> str:
    inside = f"k < {round_up(writer.program.width, GROUP)}"
    return "\n".join(
        writer.each_vector(at, f"share_{form}({start}, k, vec, {inside});")
        for (at, form), start in shared.items()
    )
