"""Assembles a kernel's source from headers, a template and generated statements."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ggpy import Tensor
from ggpy.codegen.gpu.matmul import Matmul, has_aligned_fragments
from ggpy.codegen.gpu.quant_source import decoder_source, format_slots
from ggpy.codegen.gpu.templates import float_literal, kernel_file, render_file
from ggpy.codegen.gpu.weight_layout import array_bytes, array_starts, offsets
from ggpy.codegen.gpu.writer import RowWriter
from ggpy.codegen.ir.lower import Lowered
from ggpy.codegen.ir.program import PERIOD, ROWS, Program, Value
from ggpy.graph import dtypes
from ggpy.quant.decoders import FORMATS
from ggpy.rounding import ceil_div
from ggpy_cuda.runtime.launch import THREADS, Code, Launch, Scratch
from ggpy_cuda.runtime.occupancy import FILLER_CYCLES
from ggpy_cuda.runtime.weights import halved_arrays

ONE = Value("const", "f32", data=1.0)

header = functools.partial(kernel_file, "ggpy_cuda")
render = functools.partial(render_file, "ggpy_cuda")


def kernel(
    name: str,
    parameters: Iterable[str],
    body: str,
    *,
    headers: Sequence[str] = (),
    large: bool = True,
    threads: int = THREADS,
    shared_bytes: int = 0,
    blocks_per_sm: int = 1,
    launches_next: str = "true",
    filler_cycles: int = FILLER_CYCLES,
) -> Code:
    """Registers are limited so that `blocks_per_sm` blocks fit on one SM. The next kernel may
    start at once if the condition `launches_next` holds, and otherwise when the body says so."""
    bounds = f"__launch_bounds__(THREADS, {blocks_per_sm})"
    declared = ", ".join([*parameters, "int64 working_blocks"])
    source = [
        f"typedef {'long long' if large else 'int'} index;",
        f"constexpr int THREADS = {threads};",
        header("intrinsics.cuh"),
        header("prelude.cuh"),
        *headers,
        f'extern "C" __global__ void {bounds} {name}({declared}) {{',
        f"if ({launches_next}) pdl_launch_dependents();",
        "if ((int64)blockIdx.y * gridDim.x + blockIdx.x >= working_blocks)",
        f"    return hold_sm_slot({filler_cycles});",
        body,
        "}\n",
    ]
    return Code(name, "\n".join(source), threads, shared_bytes)


def program_kernel(
    name: str,
    program: Program,
    body: str,
    *,
    headers: Sequence[str] = (),
    own: Sequence[str] = (),
    **options: Any,
) -> Code:
    """A kernel that takes a program's buffers `p0...`, its sizes `s0...`, `scratch`, and some
    numbers or addresses of its `own`. The options are those of `kernel`."""
    parameters = [
        f"Blocks<{x.dtype}> p{at}" if x.dtype in FORMATS else f"{x.dtype}* p{at}"
        for at, x in enumerate(program.parameters)
    ]
    parameters += [f"int64 s{at}" for at in range(program.sizes)]
    formats = sorted({x.dtype for x in program.parameters} & FORMATS.keys())
    return kernel(
        name,
        [*parameters, "unsigned char* scratch", *(f"int64 {x}" for x in own)],
        f"const index rows = s{ROWS}, period = s{PERIOD};\n{body}",
        headers=[header("weights.cuh"), *map(_decoder, formats), *headers],
        large=program.large,
        **options,
    )


def program_launch(
    code: Code, lowered: Lowered, blocks: int, *own: Tensor | int, tall: int = 1, scratch: int = 0
) -> Launch:
    common: tuple[Tensor | int, ...] = (*lowered.tensors, *lowered.sizes)
    return Launch(code, (blocks, tall), (*common, Scratch(scratch), *own))


def named_launch(
    name: str, body: str, arguments: Mapping[str, Any], blocks: int, tall: int = 1, **options: Any
) -> Launch:
    """The launch of a kernel that knows its tensors, numbers and `Scratch` by name."""

    def type_of(argument: Tensor | Scratch | int) -> str:
        if isinstance(argument, Tensor):
            return f"{argument.dtype}*"
        return "void*" if isinstance(argument, Scratch) else "int64"

    parameters = [f"{type_of(argument)} {key}" for key, argument in arguments.items()]
    code = kernel(name, parameters, body, **options)
    return Launch(code, (blocks, tall), tuple(arguments.values()))


def _block_words(dtype: str) -> dict[str, int]:
    """The words that each of a block's arrays takes in shared memory."""
    return {name: ceil_div(size, 4) for name, size in array_bytes(dtype).items()}


@functools.cache
def _decoder(dtype: str) -> str:
    sizes, starts, words = array_bytes(dtype), array_starts(dtype), _block_words(dtype)
    slots = {name: f"slot + {at} * THREADS / GROUPS" for name, at in offsets(words).items()}
    arrays = {name: f"{starts[name]}, {sizes[name]}" for name in sizes}
    lines = [
        f"buffer.move<MOVE, {arrays[x.array]}, {x.words}, {x.array in halved_arrays(dtype):d}>"
        f"(raw + {x.to}, {slots[x.array]}, block, further, {x.start});"
        for x in decoder_source(dtype).reads
    ]
    lines += [
        f"if (MOVE == STAGE) buffer.stage_together<{arrays[x]}>({slots[x]}, block, further);"
        for x in sizes
        if FORMATS[dtype].groups > 1
    ]
    reads, block_words = "\n".join(lines), sum(words.values())
    codebook = decoder_source(dtype, can_permute=True).codebook
    table = ",".join(map(hex, codebook.words.flat)) if codebook else "0"
    own = format_slots(dtype, can_permute=True)
    return render("format.cu", reads=reads, block_words=block_words, codebook=table, **own)


def weights_type(matmul: Matmul) -> str:
    if matmul.dtype in FORMATS:
        return f"Quants<{matmul.dtype}>"
    if matmul.dot.panel:
        return f"Panels<{matmul.dtype}, {matmul.dot.panel}, {matmul.dot.k}>"
    aligned = str(has_aligned_fragments(matmul.dot)).lower()
    return f"Floats<{matmul.dtype}, {matmul.fragment}, {aligned}>"


def fragment_bytes(matmul: Matmul) -> int:
    """What a thread holds of one fragment of the weights, before it is decoded."""
    if matmul.dtype in FORMATS:
        return 4 * decoder_source(matmul.dtype).raw_words
    return dtypes.nbytes((matmul.fragment,), matmul.dtype)


def slot_bytes(matmul: Matmul, threads: int) -> int:
    """The shared memory that stages one fragment for each thread."""
    if matmul.dtype in FORMATS:
        return (
            4 * sum(_block_words(matmul.dtype).values()) * threads // FORMATS[matmul.dtype].groups
        )
    return threads * fragment_bytes(matmul)


def supports_cp_async(matmul: Matmul, lanes: int) -> bool:
    """Whether the weights are aligned as `cp.async` needs, and a thread group has whole blocks."""
    if matmul.dtype in FORMATS:
        return lanes >= FORMATS[matmul.dtype].groups
    return has_aligned_fragments(matmul.dot)


class CudaWriter(RowWriter):
    def literal(self, value: Value) -> str:
        return float_literal(value.data) if value.type == "f32" else f"{value.data}ll"

    def expression(self, value: Value, operands: list[str]) -> str:
        if value.type == "i32" and value.op in ("add", "sub", "mul", "neg"):
            operands = [f"word({x})" for x in operands]  # signed overflow is undefined
        elif value.type == "index" and value.op in ("div", "mod"):
            operands = [f"natural({x})" for x in operands]
        elif value.op == "div" and self.program.values[value.args[0]] == ONE:
            return f"reciprocal({operands[1]})"
        return super().expression(value, operands)

    def read(self, buffer: int, at: str) -> str:
        return f"element(p{buffer}, {at})"

    def write(self, buffer: int, at: str, value: str) -> str:
        return f"assign(p{buffer}[{at}], {value});"

    def read_vector(self, buffer: int, at: str, array: str) -> str:
        quantised = self.parameters[buffer].dtype in FORMATS
        place = f"p{buffer}, {at}" if quantised else f"p{buffer} + {at}"
        return f"read_vector<{self.group.vec}>({array} + c * {self.group.vec}, {place});"

    def write_vector(self, buffer: int, at: str, array: str) -> str:
        return f"write_vector<{self.group.vec}>(p{buffer} + {at}, {array} + c * {self.group.vec});"

    def reduce(self, at: int, partial: str) -> str:
        op, lanes = self.program.values[at].op.capitalize(), self.group.lanes
        # The width tells apart the prologues that one block runs.
        return f"reduce<{op}, {lanes}, {at}, {self.program.width % 2**31}>({partial})"

    def padded(self, at: int, padded_width: int, store: str, form: str = "{}") -> str:
        """Statements that `store` each vector `vec` of a value, whose first column is `k`, with
        zeros from the width up to `padded_width`. `form` wraps the value."""
        vec, value = self.group.vec, form.format(self.name(at))
        return (
            f"{{ constexpr int VEC = {vec}; float padded[{self.group.count}]; "
            f"{self.each(f'padded[i] = {self.inside} ? {value} : 0.0f;')}\n"
            f"EACH(c, {self.group.vectors}) {{ const index k = {self.start}; "
            f"const float* vec = padded + c * VEC; if (k < {padded_width}) {store}; }} }}"
        )
