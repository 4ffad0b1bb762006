"""A matmul program's prologues as a kernel of their own, which leaves its results in scratch."""

from ggpy.codegen.gpu.launch import RowBody
from ggpy.codegen.gpu.scratch import K_TILE, SCALES, ScratchLayout, with_magnitudes
from ggpy.codegen.gpu.templates import branches
from ggpy.codegen.ir.lower import Lowered
from ggpy.codegen.ir.program import ROWS, Program
from ggpy.rounding import round_up
from ggpy_vulkan.kernels.source import VEC, GlslWriter, Shader, program_launch
from ggpy_vulkan.ops.rows import row_body
from ggpy_vulkan.runtime.launch import Argument, Code, Field, Gpu, Launch

SCRATCH = Field("scratch", "address")


def array_address(start: int) -> str:
    return f"scratch + address(rows) * {start}"


def row_address(start: int, width: int, value_bytes: int) -> str:
    return f"{array_address(start)} + address(row) * {round_up(width, K_TILE) * value_bytes}"


class Prologues:
    """Construct this after the following kernel has added all its arrays to the layout."""

    def __init__(self, program: Program, layout: ScratchLayout, gpu: Gpu) -> None:
        self._program, self._layout, self._shader = program, layout, Shader(gpu)
        self._bodies = [
            self._body(which)
            for which, prologue in enumerate(program.prologues)
            if prologue.stores or layout.of_prologue(which)
        ]
        count = len(self._bodies)
        source = f"const int which = block % {count};\nblock /= {count};\n"
        source += branches("which", [(at + 1, x.source) for at, x in enumerate(self._bodies)])
        self._shader.fields.append(SCRATCH)
        self._code = self._shader.finish_program("prologues", program, source)

    def before(self, code: Code, lowered: Lowered, blocks: int, **more: Argument) -> list[Launch]:
        """This kernel's launch, if it has work, and then that of the other."""
        rows = lowered.sizes[ROWS]
        scratch = rows * self._layout.row_bytes
        widest = max(self._bodies, key=lambda body: body.row_threads, default=None)
        own = widest.blocks(rows) * len(self._bodies) if widest else 0
        first = program_launch(self._code, lowered, own, scratch, **more)._replace(light=True)
        return [first] * bool(own) + [program_launch(code, lowered, blocks, scratch, **more)]

    def _body(self, which: int) -> RowBody:
        layout = self._layout.of_prologue(which)
        prologue, largest = with_magnitudes(self._program.prologues[which], layout)
        padded_width = round_up(prologue.width, K_TILE)

        def statement(writer: GlslWriter, result: int, encoding: str) -> str:
            start = layout[result, encoding]
            scale = "1.0" if encoding == "f32" else f"f16_scale({writer.name(largest[result])})"
            if encoding == SCALES:
                write = f"write_f32({array_address(start)}, row, inverse_power({scale}));"
                return f"if (live && {writer.first} == 0) {write}"
            line = row_address(start, padded_width, 4 if encoding == "f32" else 2)
            verb = "write_quad" if writer.group.vec == VEC else "write"
            write = f"if (live && k < {padded_width}) {verb}_{encoding}({line}, k, vec * {scale});"
            return writer.each_vector(prologue.results[result], write)

        def use(writer: GlslWriter) -> str:
            return "\n".join(statement(writer, *key) for key in layout)

        self._shader.next_branch()
        targets = [*prologue.results, *largest.values()]
        return row_body(self._shader, self._program, prologue, padded_width, targets, use)
