"""A matmul program for a few rows, which reads each weight once for each row.

It is one kernel, in which every block computes the prologues again. They run apart where their
results would not fit in shared memory, and on a software device, which compiles that sooner.
"""

import functools

from ggpy.codegen.gpu.products import BLOCK_BYTES, Product, block_columns, products_of
from ggpy.codegen.gpu.scratch import Planes
from ggpy.codegen.gpu.templates import branches
from ggpy.codegen.gpu.writer import Team
from ggpy.codegen.ir.lower import Lowered
from ggpy.codegen.ir.program import ROWS, Program, RowProgram
from ggpy.quant.decoders import FORMATS, GROUP
from ggpy.rounding import ceil_div, round_up
from ggpy_vulkan.launch import Card, Launch
from ggpy_vulkan.product import Activations, Multiplier, in_memory
from ggpy_vulkan.prologues import SCRATCH, Prologues, row_address
from ggpy_vulkan.source import RUN, GlslWriter, Shader, filled, program_launch

SOFTWARE_LANES = 4


def matvec_launches(lowered: Lowered, fast: bool, card: Card) -> list[Launch]:
    kernel = _generated(lowered.program, fast, card, card.software)
    if kernel.code.shared_bytes > card.shared_bytes:
        kernel = _generated(lowered.program, fast, card, True)
    blocks = kernel.tiles * lowered.sizes[ROWS]
    if kernel.prologues:
        return kernel.prologues.before(kernel.code, lowered, blocks)
    return [program_launch(kernel.code, lowered, blocks)]


class _Matvec:
    def __init__(self, program: Program, fast: bool, card: Card, apart: bool) -> None:
        self.program, self.shader = program, Shader(card)
        self.planes = Planes() if apart else None
        self.rounds = fast and not apart and card.byte_dots and card.subgroup * RUN >= GROUP
        self.shader.fields += [SCRATCH] * apart
        self.tiles, bodies = 0, []  # a tile is a block's work, for one row
        for prologue in program.prologues:
            if prologue.stores and not apart:  # one block writes out what others need of it
                self.shader.next_branch()
                writer, self.tiles = self.prologue_writer(prologue, "x"), self.tiles + 1
                stores = writer.compute(prologue.stored, writer.stores)
                bodies.append((self.tiles, f"const bool live = true;\n{stores}"))
        for part, wanted in zip(
            program.parts, block_columns(program, card.processors, card.threads)
        ):
            self.shader.next_branch()
            columns = card.threads // SOFTWARE_LANES if card.software else wanted
            source = self._part(part, columns)
            self.tiles += ceil_div(part.width, columns)
            bodies.append((self.tiles, source))
        source = filled("matvecs.comp", parts=branches("tile", bodies))
        self.code = self.shader.finish_program("matvec", program, source)
        self.prologues = Prologues(program, self.planes, card) if self.planes else None

    def prologue_writer(self, prologue: RowProgram, prefix: str) -> GlslWriter:
        reach, most = round_up(prologue.width, GROUP), 2 * self.shader.card.most_held
        team = Team.covering(reach, self.shader.threads, RUN, most, f"thread * {RUN}")
        return GlslWriter(self.shader, self.program, prologue, team, prefix)

    def _part(self, part: RowProgram, columns: int) -> str:
        shader, threads, products = (
            self.shader,
            self.shader.threads,
            products_of(self.program, part),
        )
        team = Team(columns, 1, 1, f"(first_column + thread % {columns})")
        epilogue, operands = GlslWriter(shader, self.program, part, team), _Operands(self)
        starts = [epilogue.compute([part.values[at].args[0] for at in products])]
        multiply, sums = [], {}
        for at, product in products.items():
            lanes = max(1 if shader.card.software else product.lanes(threads), threads // columns)
            multiplier = Multiplier(
                shader,
                product,
                f"weights{at}",
                epilogue.name(part.values[at].args[0]),
                width=part.width,
                lanes=lanes,
                columns=columns * lanes // threads,
                held=2 * BLOCK_BYTES / threads / len(products),
            )
            starts.append(multiplier.start())
            multiply.append(multiplier.multiply(operands.activations(product)))
            sums[at] = multiplier.result(f"thread % {columns}")
        starts.append(epilogue.ready(part.stored))
        results = [epilogue.supply(at, total) for at, total in sums.items()]
        return filled(
            "matvec.comp",
            columns=columns,
            first_tile=self.tiles,
            starts="\n".join(starts),
            prologues=operands.source(),
            multiply="\n".join(multiply),
            epilogue="\n".join([*results, epilogue.compute(part.stored, epilogue.stores)]),
        )


_generated = functools.lru_cache(1024)(_Matvec)


class _Operands:
    """What one part needs of the prologues, and where that waits for its matmuls."""

    def __init__(self, kernel: _Matvec) -> None:
        self.kernel = kernel
        self.writers: dict[int, GlslWriter] = {}
        self.offsets: dict[int, list[int]] = {}
        self.shared: dict[int, dict[tuple[int, str], int]] = {}  # the quad, by value and form

    def activations(self, product: Product) -> Activations:
        assert product.dot.operand
        (which, result), kernel = product.dot.operand, self.kernel
        prologue = kernel.program.prologues[which]
        if which not in self.writers:
            self.writers[which] = kernel.prologue_writer(prologue, f"x{which}_")
            self.offsets[which], self.shared[which] = [], {}
        at = prologue.results[result]
        value, in_bytes = prologue.values[at], kernel.rounds and product.dtype in FORMATS
        stored = value.op == "load" and kernel.program.parameters[value.data.buffer].dtype == "f32"
        if stored and value.data.stride == 1 and not in_bytes:
            self.offsets[which].append(value.args[0])
            return in_memory(product, value.data, self.writers[which].name(value.args[0]))
        if kernel.planes:
            line = row_address(kernel.planes.start(product.dot, "f32", 4), prologue.width, 4)
            return Activations(f"read_quad_f32({line}, k + 4 * j)")
        key = (at, "bytes" if in_bytes else "floats")
        if key not in self.shared[which]:
            quads = ceil_div(prologue.width, GROUP) * (3 if in_bytes else 9)
            self.shared[which][key] = kernel.shader.take(quads * RUN)
        start = self.shared[which][key]
        if in_bytes:
            return Activations(f"shared_bytes({start}, k)", in_bytes=True)
        return Activations(f"shared_quad({start} + spaced(k) + j)")

    def source(self) -> str:
        lines = []
        for which, writer in self.writers.items():
            lines.append(writer.compute(self.offsets[which]))
            if shared := self.shared[which]:
                targets = [at for at, _ in shared]
                lines.append(writer.compute(targets, functools.partial(_shares, writer, shared)))
        return "\n".join([*lines, "barrier();" * any(self.shared.values())])


def _shares(writer: GlslWriter, shared: dict[tuple[int, str], int]) -> str:
    inside = f"k < {round_up(writer.program.width, GROUP)}"
    return "\n".join(
        writer.each_run(at, f"share_{form}({start}, k, run, {inside});")
        for (at, form), start in shared.items()
    )
