"""A matmul program's prologues as a kernel of their own, which leaves its results in scratch."""

from ggpy.codegen.gpu.scratch import SCALES, STEP, Planes, with_magnitudes
from ggpy.codegen.gpu.templates import branches
from ggpy.codegen.ir.lower import Lowered
from ggpy.codegen.ir.program import ROWS, Program
from ggpy.rounding import round_up
from ggpy_vulkan.launch import Argument, Card, Code, Field, Launch
from ggpy_vulkan.rows import RowBody, row_body
from ggpy_vulkan.source import RUN, GlslWriter, Shader, program_launch

SCRATCH = Field("scratch", "address")


def plane_address(start: int) -> str:
    return f"scratch + address(rows) * {start}"


def row_address(start: int, width: int, value_bytes: int) -> str:
    return f"{plane_address(start)} + address(row) * {round_up(width, STEP) * value_bytes}"


class Prologues:
    """Make this once the kernel that follows has named all the planes that it reads."""

    def __init__(self, program: Program, planes: Planes, card: Card) -> None:
        self._program, self._planes, self._shader = program, planes, Shader(card)
        self._bodies = [
            self._body(which)
            for which, prologue in enumerate(program.prologues)
            if prologue.stores or planes.of_prologue(which)
        ]
        count = len(self._bodies)
        source = f"const int which = block % {count};\nblock /= {count};\n"
        source += branches("which", [(at + 1, x.source) for at, x in enumerate(self._bodies)])
        self._shader.fields.append(SCRATCH)
        self._code = self._shader.finish_program("prologues", program, source)

    def before(self, code: Code, lowered: Lowered, blocks: int, **more: Argument) -> list[Launch]:
        """This kernel's launch, if it has work, and then that of the other."""
        rows = lowered.sizes[ROWS]
        scratch = rows * self._planes.row_bytes
        own = max((body.blocks(rows) for body in self._bodies), default=0) * len(self._bodies)
        first = program_launch(self._code, lowered, own, scratch, **more)._replace(light=True)
        return [first] * bool(own) + [program_launch(code, lowered, blocks, scratch, **more)]

    def _body(self, which: int) -> RowBody:
        planes = self._planes.of_prologue(which)
        prologue, largest = with_magnitudes(self._program.prologues[which], planes)
        reach = round_up(prologue.width, STEP)

        def statement(writer: GlslWriter, result: int, encoding: str) -> str:
            start = planes[result, encoding]
            scale = "1.0" if encoding == "f32" else f"f16_scale({writer.name(largest[result])})"
            if encoding == SCALES:
                write = f"write_f32({plane_address(start)}, row, inverse_power({scale}));"
                return f"if (live && {writer.first} == 0) {write}"
            line = row_address(start, reach, 4 if encoding == "f32" else 2)
            verb = "write_quad" if writer.team.run == RUN else "write"
            write = f"if (live && k < {reach}) {verb}_{encoding}({line}, k, run * {scale});"
            return writer.each_run(prologue.results[result], write)

        def use(writer: GlslWriter) -> str:
            return "\n".join(statement(writer, *key) for key in planes)

        self._shader.next_branch()
        targets = [*prologue.results, *largest.values()]
        return row_body(self._shader, self._program, prologue, reach, targets, use)
