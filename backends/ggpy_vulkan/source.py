"""Putting a shader together: the headers, a skeleton, and the statements in its slots."""

import functools
from collections.abc import Callable, Mapping, Sequence

from ggpy import Tensor
from ggpy.codegen.gpu.products import Product, in_whole_pieces
from ggpy.codegen.gpu.quant_source import decoder_source, format_slots
from ggpy.codegen.gpu.templates import filled_file, float_literal, kernel_file
from ggpy.codegen.gpu.weight_layout import plane_blocks, plane_starts
from ggpy.codegen.gpu.writer import RowWriter, Team
from ggpy.codegen.ir.lower import Lowered
from ggpy.codegen.ir.program import PERIOD, ROWS, Parameter, Program, RowProgram, Value
from ggpy.quant.decoders import FORMATS
from ggpy.rounding import ceil_div
from ggpy.runtime.backend import Buffer
from ggpy_vulkan import fields
from ggpy_vulkan.launch import Argument, Card, Code, Field, Launch, Scale, Scratch

RUN = 4
"""The values in a quad, which is what one access to memory moves."""

filled = functools.partial(filled_file, "ggpy_vulkan")


class Shader:
    """A shader under construction, and its shared memory: the one array `quads`."""

    def __init__(self, card: Card, threads: int | None = None) -> None:
        self.card = card
        self.threads = threads or card.threads
        self.headers: list[str] = []
        self.fields: list[Field] = []
        self._matrices = False
        self._taken = self._most = 0

    def take(self, floats: int) -> int:
        """The first quad of some shared memory."""
        start = self._taken
        self._taken += ceil_div(floats, RUN)
        self._most = max(self._most, self._taken)
        return start

    def use_matrices(self) -> None:
        self._matrices = True
        self.headers.append(filled("matrices.comp"))

    def next_branch(self) -> None:
        """What follows runs in other blocks, and so may take the same memory again."""
        self._taken = 0

    def fold(self, op: str, partial: str, lanes: int) -> str:
        """The expression of a "sum" or the "largest" over each `lanes` neighbouring threads."""
        if lanes <= self.card.subgroup:
            return f"subgroup_{op}({partial}, {lanes})"
        memory = self.take(self.threads // self.card.subgroup)
        return f"block_{op}({partial}, {lanes}, {memory * RUN})"

    def finish(self, name: str, body: str, large: bool) -> Code:
        card = self.card
        alarm = [Field("alarm", "address")] if card.limits_loops else []
        pushed, tabled = fields.divided([*self.fields, *alarm], card.push_bytes)
        prelude = filled(
            "prelude.comp",
            index="int64_t" if large else "int",
            natural="uint64_t" if large else "uint",
            threads=self.threads,
            subgroup=card.subgroup,
            quads=max(self._most, 1),
            short_stores=int(card.short_stores),
            byte_dots=int(card.byte_dots),
            matrices=int(self._matrices),
        )
        libraries = ("memory.comp", "subgroups.comp", "functions.comp", "weights.comp")
        source = [
            prelude,
            *(kernel_file("ggpy_vulkan", library) for library in libraries),
            *self.headers,
            fields.declarations(pushed, tabled),
            filled("main.comp", body=body, limits_loops=int(card.limits_loops)),
        ]
        return Code(name, "\n".join(source), pushed, tabled, 16 * self._most)

    def finish_program(self, name: str, program: Program, body: str) -> Code:
        """A kernel that takes a program's sizes `s0...` and buffers `p0...`."""
        products = (part.values[at].data for part in program.parts for at in part.find("dot"))
        weights = {dot.weights.buffer for dot in products}
        buffers = list(enumerate(program.parameters))
        # What the first loads need comes first, where it is most likely to be pushed.
        index = "int64_t" if program.large else "int"
        self.fields += (Field(f"s{at}", index) for at in range(program.sizes))
        self.fields += (Field(f"p{at}_room", "uint") for at, x in buffers if x.dtype in FORMATS)
        buffers.sort(key=lambda buffer: (buffer[0] not in weights, buffer[1].written))
        self.fields += (Field(f"p{at}", "address") for at, _ in buffers)
        self.headers += map(_decoder, sorted({x.dtype for _, x in buffers} & FORMATS.keys()))
        body = f"const index rows = s{ROWS}, period = s{PERIOD};\n{body}"
        return self.finish(name, body, program.large)

    def launch(self, name: str, body: str, given: Mapping[str, Argument], blocks: int) -> Launch:
        """The launch of a kernel that knows its arguments by name."""
        arguments = {"result" if key == "out" else key: x for key, x in given.items()}  # a keyword
        whole = (x.base if isinstance(x, Tensor) else x for x in arguments.values())
        sizes = (x.nbytes for x in whole if isinstance(x, Tensor | Buffer | Scratch))
        large = max(sizes) >= 2**31 - 2**20
        numbers = [key for key, x in arguments.items() if isinstance(x, int)]
        self.fields += (Field(key, "address") for key in arguments if key not in numbers)
        self.fields += (Field(key, "int64_t" if large else "int") for key in numbers)
        return Launch(self.finish(name, body, large), blocks, arguments)


def program_launch(
    code: Code, lowered: Lowered, blocks: int, scratch: int = 0, **more: Argument
) -> Launch:
    arguments: dict[str, Argument] = {f"s{at}": size for at, size in enumerate(lowered.sizes)}
    arguments |= {"scratch": Scratch(scratch), **more}
    for at, tensor in enumerate(lowered.tensors):
        arguments |= {f"p{at}": tensor, f"p{at}_scale": Scale(tensor)}
        if tensor.dtype in FORMATS:
            arguments[f"p{at}_room"] = plane_blocks(tensor)
    wanted = {field.name for field in code.pushed + code.tabled}
    return Launch(code, blocks, {name: x for name, x in arguments.items() if name in wanted})


@functools.cache
def _decoder(dtype: str) -> str:
    form, decoder, starts = FORMATS[dtype], decoder_source(dtype), plane_starts(dtype)
    reads = []
    for read in decoder.reads:
        size = form.fields[read.field]
        place = f"planes + address(room) * {starts[read.field]} + address(block) * {size}"
        if size < 4:
            reads.append(f"raw[{read.to}] = read_bits({place}, {8 * size});")
        else:
            place += f" + address({read.start} * 4u)"
            reads.append(f"READ_WORDS(raw, {read.to}, {read.words}, {place})")
    return filled("format.comp", reads="\n".join(reads), **format_slots(dtype))


def _buffer(parameters: Sequence[Parameter], at: int) -> str:
    return f"p{at}, p{at}_room" if parameters[at].dtype in FORMATS else f"p{at}"


def weights_slots(product: Product) -> dict[str, object]:
    """How a skeleton reads the weights of a matmul: `$raw piece = $fetch($buffer, at, left)`."""
    dot, dtype = product.dot, product.dtype
    loose = dtype not in FORMATS and not in_whole_pieces(dot)
    return {
        "raw": "Raw_f32" if loose else f"Raw_{dtype}",
        "fetch": f"fetch_loose_{dtype}" if loose else f"fetch_{dtype}",
        "buffer": _buffer(product.program.parameters, dot.weights.buffer),
        "stride": dot.weights.stride,
        "depth": dot.k,
        "piece": product.piece,
    }


class GlslWriter(RowWriter):
    def __init__(
        self, shader: Shader, program: Program, part: RowProgram, team: Team, prefix: str = "v"
    ) -> None:
        super().__init__(part, program.parameters, team, prefix)
        self.shader = shader

    def literal(self, value: Value) -> str:
        if value.type == "f32":
            return float_literal(value.data)
        return f"int({value.data % 2**32}u)" if value.type == "i32" else f"index({value.data}l)"

    def size(self, number: int) -> str:
        return f"s{number}"

    def expression(self, value: Value, operands: list[str]) -> str:
        if value.type == "index" and value.op in ("div", "mod"):
            return f"index({super().expression(value, [f'natural({x})' for x in operands])})"
        if value.op == "div":
            return f"divide({operands[0]}, {operands[1]})"
        return super().expression(value, operands)

    def _call(self, verb: str, buffer: int, *arguments: str) -> str:
        dtype = self.parameters[buffer].dtype
        return f"{verb}_{dtype}({_buffer(self.parameters, buffer)}, {', '.join(arguments)})"

    def read(self, buffer: int, at: str) -> str:
        return self._call("read", buffer, at)

    def write(self, buffer: int, at: str, value: str) -> str:
        return f"{self._call('write', buffer, at, value)};"

    def read_run(self, buffer: int, at: str, array: str) -> str:
        quad = f"{self._quad(buffer)} quad = {self._call('read_quad', buffer, at)}"
        return f"{{ {quad}; EACH(j, {RUN}) {array}[c * {RUN} + j] = quad[j]; }}"

    def write_run(self, buffer: int, at: str, array: str) -> str:
        values = ", ".join(f"{array}[c * {RUN} + {j}]" for j in range(RUN))
        return f"{self._call('write_quad', buffer, at, f'{self._quad(buffer)}({values})')};"

    def _quad(self, buffer: int) -> str:
        return "ivec4" if self.parameters[buffer].dtype == "i32" else "vec4"

    def fold(self, at: int, partial: str) -> str:
        return self.shader.fold(self.program.values[at].op, partial, self.team.lanes)

    def each_run(self, at: int, statement: str) -> str:
        """A statement for each `run` of a value, from column `k`, with zeros past the width."""
        run = self.team.run
        values = f"const int i = c * {run} + j; run{'[j]' * (run > 1)} = "
        return (
            f"EACH(c, {self.team.chunks}) {{ const int k = int({self.start}); "
            f"{'vec4' if run > 1 else 'float'} run; "
            f"EACH(j, {run}) {{ {values}{self.inside} ? {self.name(at)} : 0.0; }} {statement} }}"
        )


Use = Callable[[GlslWriter], str]
"""Gives the statements that use a row program's results."""
