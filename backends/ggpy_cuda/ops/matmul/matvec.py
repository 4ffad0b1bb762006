"""The matvec kernel, for a matmul program with few rows. It reads each weight once a row."""

import bisect
import functools
from typing import NamedTuple

from ggpy.codegen.gpu.matmul import MIN_BLOCK_BYTES, Matmul
from ggpy.codegen.gpu.templates import branches
from ggpy.codegen.gpu.writer import ThreadGroup
from ggpy.codegen.ir.program import Program, RowProgram
from ggpy.quant.decoders import FORMATS, GROUP
from ggpy.rounding import ceil_div, power_above, power_below, round_up
from ggpy_cuda.kernels.source import CudaWriter, header, program_kernel, render
from ggpy_cuda.ops.matmul.block_matvecs import BlockMatvecs, matvec_matmuls, prefetch_weights
from ggpy_cuda.ops.rows import MAX_HELD, VEC
from ggpy_cuda.runtime.launch import Code, Gpu

THREADS = 512
MAX_COLUMNS = 256
SECTOR = 8
"""The results in an L2 sector. Blocks write whole sectors, which need no fill from memory."""
IN_FLIGHT = 13 << 10
"""The bytes of weights that a block prefetches at once under PDL. With fewer, memory idles. With
more, the running kernel's own loads queue behind them."""
STORES = {
    "float": "write_vector<VEC>({buffer} + bank_padded(k), vec)",
    "Q8Activations": "Q8Activations::write_four<{padded_width}>({buffer}, k, vec)",
}


class Generated(NamedTuple):
    code: Code
    blocks: int  # for each row
    scratch_bytes: int  # likewise


@functools.lru_cache(1024)
def matvec_kernel(program: Program, fast: bool, gpu: Gpu, rows: int) -> Generated:
    """All blocks are resident at once for up to `rows` rows. Activations that are too long for
    shared memory go to scratch memory, and so are read through L1 and L2."""
    usual = _generate(program, fast, gpu, rows, scratch=None)
    fits = usual.code.shared_bytes <= gpu.shared_bytes
    return usual if fits else _generate(program, fast, gpu, rows, scratch=0)


def _generate(program: Program, fast: bool, gpu: Gpu, rows: int, scratch: int | None) -> Generated:
    sides = [prologue for prologue in program.prologues if prologue.stores]
    bodies = [(at + 1, _side_stores(program, prologue)) for at, prologue in enumerate(sides)]
    # An SM holds two blocks. Under PDL, one of them belongs to the next kernel.
    slots = gpu.sm_count * (1 if gpu.has_pdl else 2) // rows
    blocks, shared = len(sides), 0
    for part, columns in zip(program.parts, _columns(program, max(slots - len(sides), 1))):
        matvecs = BlockMatvecs(
            gpu, THREADS, part.width, columns, IN_FLIGHT * gpu.has_pdl, 0, scratch
        )
        source = _part(program, part, columns, fast, matvecs, first_block=blocks)
        blocks += ceil_div(part.width, columns)
        bodies.append((blocks, source))
        shared, scratch = max(shared, matvecs.shared_bytes), matvecs.scratch_end
    # Rows vary fastest, so that blocks which share weights run together.
    start = "const index row = blockIdx.x % (word)rows, block = blockIdx.x / (word)rows;\n"
    code = program_kernel(
        "matvec",
        program,
        start + branches("block", bodies),
        headers=[header("matvec.cuh")],
        threads=THREADS,
        shared_bytes=shared,
        blocks_per_sm=2,
    )
    return Generated(code._replace(half_sm=True), blocks, scratch or 0)


def _columns(program: Program, slots: int) -> list[int]:
    """How many results of each part a block computes: the fewest with which the blocks fill `slots`
    in whole waves, with about the same bytes in each block."""
    widths = [part.width for part in program.parts]
    row_bytes = [
        sum(matmul.row_bytes for matmul in matvec_matmuls(program, part).values())
        for part in program.parts
    ]

    def columns(nbytes: int) -> list[int]:
        counts = (min(max(int(nbytes / own), 1), MAX_COLUMNS) for own in row_bytes)
        return [count // SECTOR * SECTOR or power_below(count) for count in counts]

    def blocks(nbytes: int) -> int:
        return sum(map(ceil_div, widths, columns(nbytes)))

    sizes = range(MIN_BLOCK_BYTES, MIN_BLOCK_BYTES + int(max(row_bytes) + 1) * MAX_COLUMNS)
    most = round_up(blocks(sizes[-1]), slots)
    least = sizes[bisect.bisect_left(sizes, True, key=lambda nbytes: blocks(nbytes) <= most)]
    return [
        min(round_up(ceil_div(width, ceil_div(width, own)), SECTOR), own)
        for width, own in zip(widths, columns(least))
    ]


def _prologue_writer(program: Program, prologue: RowProgram, prefix: str) -> CudaWriter:
    padded_width = round_up(prologue.width, GROUP)
    group = ThreadGroup.covering(
        padded_width, THREADS, VEC, 2 * MAX_HELD, f"(int)threadIdx.x * {VEC}"
    )
    return CudaWriter(prologue, program.parameters, group, prefix)


def _side_stores(program: Program, prologue: RowProgram) -> str:
    """The block that stores the prologue's outputs, for later kernels."""
    writer = _prologue_writer(program, prologue, "x")
    lines = ["const bool live = true;", writer.early(prologue.stored), "pdl_wait();"]
    return "\n".join([*lines, writer.compute_stores()])


def _part(
    program: Program,
    part: RowProgram,
    columns: int,
    fast: bool,
    matvecs: BlockMatvecs,
    first_block: int,
) -> str:
    group = ThreadGroup(columns, 1, 1, "(first_column + (int)threadIdx.x % COLUMNS)")
    epilogue, matmuls = CudaWriter(part, program.parameters, group), matvec_matmuls(program, part)
    types = {
        at: "Q8Activations" if fast and x.dtype in FORMATS else "float" for at, x in matmuls.items()
    }
    buffers: dict[int, dict[tuple[int, str], str]] = {}  # by prologue, and then by result and type
    multiply = []
    for at, matmul in matmuls.items():
        assert matmul.dot.operand
        which, result = matmul.dot.operand
        own = buffers.setdefault(which, {})
        if (result, types[at]) not in own:
            own[result, types[at]] = matvecs.activations(types[at], matmul.dot.k)
        multiply.append(f"m{at}.multiply({own[result, types[at]]});")
    groups = {at: (_lanes(matmul, columns), types[at]) for at, matmul in matmuls.items()}
    prologues = [_prologue(program, which, own) for which, own in buffers.items()]
    early = [*(before for before, _ in prologues), epilogue.early(part.stored)]
    ahead, late = prefetch_weights(epilogue, matmuls, "first_column")
    ready = epilogue.ready(part.stored)
    results = [epilogue.supply(at, f"m{at}.result(threadIdx.x % COLUMNS)") for at in matmuls]
    return render(
        "matvec.cu",
        columns=columns,
        first_block=first_block,
        matmuls=matvecs.declare(matmuls, groups),
        early="\n".join([*early, ahead]),
        ready="\n".join([late, ready]),
        prologues="\n".join(after for _, after in prologues),
        multiply="\n".join(multiply),
        epilogue="\n".join([*results, epilogue.compute_stores()]),
    )


def _lanes(matmul: Matmul, columns: int) -> int:
    """Where columns are few, wider thread groups leave fewer threads idle."""
    spread = min(power_below(THREADS / columns), power_above(matmul.fragments))
    return max(matmul.lanes(THREADS), spread)


def _prologue(program: Program, which: int, buffers: dict[tuple[int, str], str]) -> tuple[str, str]:
    """The code before and after the PDL wait that puts activations into shared memory."""
    prologue = program.prologues[which]
    writer = _prologue_writer(program, prologue, f"x{which}_")
    wanted, padded_width = (
        [prologue.results[at] for at, _ in buffers],
        round_up(prologue.width, GROUP),
    )

    def share() -> str:
        return "\n".join(
            writer.padded(
                prologue.results[at],
                padded_width,
                STORES[type].format(buffer=buffer, padded_width=padded_width),
            )
            for (at, type), buffer in buffers.items()
        )

    return writer.early(wanted), writer.compute(wanted, share)
