"""The matvec kernel, for a matmul program with few rows. It reads each weight once a block."""

import bisect
import functools
from typing import NamedTuple

from ggpy.codegen.gpu.matmul import MIN_BLOCK_BYTES, Matmul
from ggpy.codegen.gpu.templates import branches
from ggpy.codegen.gpu.writer import ThreadGroup
from ggpy.codegen.ir.program import Program, RowProgram
from ggpy.quant.decoders import GROUP, INTEGER_FORMATS
from ggpy.rounding import ceil_div, power_above, power_below, round_up
from ggpy_cuda.kernels.source import CudaWriter, header, program_kernel, render
from ggpy_cuda.ops.matmul.block_matvecs import BlockMatvecs, matvec_matmuls, prefetch_weights
from ggpy_cuda.ops.rows import MAX_HELD, VEC
from ggpy_cuda.runtime.launch import Code, Gpu
from ggpy_cuda.runtime.occupancy import MATVEC_FILLER_CYCLES

THREADS = 512
MAX_COLUMNS = 256
PROLOGUE_REGISTERS = 48
SPARSE_COLUMNS = (16, 128)
"""The fewest and the most that a block takes of weights in panels."""
SECTOR = 8
"""The results in an L2 sector. Blocks write whole sectors, which need no fill from memory."""
IN_FLIGHT = 13 << 10
"""The bytes of weights that a block prefetches at once under PDL. With fewer, memory idles. With
more, the running kernel's own loads queue behind them."""
SHORT_BYTES = 160 << 10
"""A block with no more weights than this loads its activations before most of them. Otherwise all
would arrive before it could multiply any."""
ROUTED_RING_BYTES, ROUTED_RING_ROWS = 56 << 10, 16
"""Experts are known too late to prefetch. For so many rows at once, a shallower ring is quicker."""
STORES = {
    "float": "write_vector<VEC>({buffer} + bank_padded(k), vec)",
    "Q8Activations": "Q8Activations::write_four<{padded_width}>({buffer}, k, vec)",
}


class Generated(NamedTuple):
    code: Code
    blocks: int  # for each row, or for all if a block takes several
    scratch_bytes: int  # for each row


@functools.lru_cache(1024)
def matvec_kernel(program: Program, fast: bool, gpu: Gpu, rows: int, routed: bool) -> Generated:
    """All blocks are resident at once for up to `rows` rows. Activations that are too long for
    shared memory go to scratch memory, and so are read through L1 and L2. A `routed` kernel
    is for a launch with `ids`."""
    usual = _generate(program, fast, gpu, rows, 1, None, routed)
    fits = usual.code.shared_bytes <= gpu.shared_bytes
    return usual if fits else _generate(program, fast, gpu, rows, 1, 0, routed)


@functools.lru_cache(1024)
def shared_matvec_kernel(program: Program, fast: bool, gpu: Gpu, rows: int) -> Generated:
    """Each block takes all rows, of which there are up to `rows`, and decodes its weights once."""
    return _generate(program, fast, gpu, 1, together=rows, scratch=None, routed=False)


def is_sparse(program: Program) -> bool:
    return any(x.dot.panel for x in matvec_matmuls(program, program.parts[0]).values())


def _generate(
    program: Program,
    fast: bool,
    gpu: Gpu,
    rows: int,
    together: int,
    scratch: int | None,
    routed: bool,
) -> Generated:
    sides = [prologue for prologue in program.prologues if prologue.stores]
    bodies = [(at + 1, _side_stores(program, x, together)) for at, x in enumerate(sides)]
    # An SM holds two blocks. Under PDL, one of them belongs to the next kernel.
    slots = gpu.sm_count * (1 if gpu.has_pdl else 2) // rows
    blocks, shared, in_flight = len(sides), 0, IN_FLIGHT * gpu.has_pdl
    ring_bytes = ROUTED_RING_BYTES if routed and rows <= ROUTED_RING_ROWS else None
    counts = _columns(program, max(slots - len(sides), 1), min(MAX_COLUMNS, THREADS // together))
    for part, columns in zip(program.parts, counts):
        matvecs = BlockMatvecs(
            gpu, THREADS, part.width, columns, in_flight, 0, scratch, together, ring_bytes
        )
        source = _part(program, part, columns, fast, matvecs, blocks, routed)
        blocks += ceil_div(part.width, columns)
        bodies.append((blocks, source))
        shared, scratch = max(shared, matvecs.shared_bytes), matvecs.scratch_end
    # Rows vary fastest, so that blocks which share weights run together.
    start = "const index row = blockIdx.x % (word)rows, block = blockIdx.x / (word)rows;\n"
    start = start if together == 1 else "const index block = blockIdx.x;\nindex row;\n"
    code = program_kernel(
        "matvec",
        program,
        start + branches("block", bodies),
        headers=[header("matvec.cuh"), *[header("sparse_matvec.cuh")] * is_sparse(program)],
        threads=THREADS,
        shared_bytes=shared,
        blocks_per_sm=2,
        own=["ids_are_settled"] * routed,
        launches_next="ids_are_settled" if routed else "true",
        filler_cycles=MATVEC_FILLER_CYCLES,
    )
    return Generated(code._replace(half_sm=True), blocks, scratch or 0)


def _columns(program: Program, slots: int, widest: int) -> list[int]:
    """How many results of each part a block computes: the fewest with which the blocks fill `slots`
    in whole waves, with about the same bytes in each block."""
    widths = [part.width for part in program.parts]
    row_bytes = [
        sum(matmul.row_bytes for matmul in matvec_matmuls(program, part).values())
        for part in program.parts
    ]

    def columns(nbytes: int) -> list[int]:
        counts = (min(max(int(nbytes / own), 1), widest) for own in row_bytes)
        return [count // SECTOR * SECTOR or power_below(count) for count in counts]

    def blocks(nbytes: int) -> int:
        return sum(map(ceil_div, widths, columns(nbytes)))

    sizes = range(MIN_BLOCK_BYTES, MIN_BLOCK_BYTES + int(max(row_bytes) + 1) * widest)
    most = round_up(blocks(sizes[-1]), slots)
    least = sizes[bisect.bisect_left(sizes, True, key=lambda nbytes: blocks(nbytes) <= most)]
    if is_sparse(program):
        fewest, widest = SPARSE_COLUMNS
        return [min(max(power_above(own), fewest), widest) for own in columns(least)]
    return [
        min(round_up(ceil_div(width, ceil_div(width, own)), SECTOR), own)
        for width, own in zip(widths, columns(least))
    ]


def _held(prologue: RowProgram) -> int:
    """How many columns of everything that a result is made from fit in a thread's registers."""
    needed = (map(prologue.values.__getitem__, prologue.needed([at])) for at in prologue.results)
    loads = max(sum(x.wide and x.op == "load" for x in values) for values in needed)
    return min(PROLOGUE_REGISTERS // max(loads, 1), 2 * MAX_HELD)


def holds_rows(program: Program, rows: int) -> bool:
    """Whether a block has so many rows in registers. If not, it waits for each part of them in
    turn, which takes longer than a GEMM's prologue kernel."""
    return all(x.width * rows <= _held(x) // VEC * VEC * THREADS for x in program.prologues)


def _prologue_writer(program: Program, prologue: RowProgram, prefix: str, rows: int) -> CudaWriter:
    """Each row has a thread group."""
    padded_width, lanes = round_up(prologue.width, GROUP), THREADS // rows
    held = _held(prologue) if rows > 1 else 2 * MAX_HELD
    first = f"(int)(threadIdx.x % {lanes}) * {VEC}"
    group = ThreadGroup.covering(padded_width, lanes, VEC, held, first)
    return CudaWriter(prologue, program.parameters, group, prefix)


def _in_own_row(statements: str, rows: int, lanes: int) -> str:
    """Where a block takes several rows, a thread's row differs between prologue and epilogue."""
    return f"row = min(index(threadIdx.x / {lanes}), rows - 1);\n" * (rows > 1) + statements


def _side_stores(program: Program, prologue: RowProgram, rows: int) -> str:
    """The block that stores the prologue's outputs, for later kernels."""
    writer, lanes = _prologue_writer(program, prologue, "x", rows), THREADS // rows
    live = f"const bool live = {'true' if rows == 1 else f'threadIdx.x / {lanes} < rows'};"
    lines = [live, writer.early(prologue.stored), "pdl_wait();", writer.compute_stores()]
    return _in_own_row("\n".join(lines), rows, lanes)


def _part(
    program: Program,
    part: RowProgram,
    columns: int,
    fast: bool,
    matvecs: BlockMatvecs,
    first_block: int,
    routed: bool,
) -> str:
    group = ThreadGroup(columns, 1, 1, "(first_column + (int)threadIdx.x % COLUMNS)")
    epilogue, matmuls = CudaWriter(part, program.parameters, group), matvec_matmuls(program, part)
    types = {
        at: "Q8Activations" if fast and x.dtype in INTEGER_FORMATS else "float"
        for at, x in matmuls.items()
    }
    buffers: dict[int, dict[tuple[int, str], str]] = {}  # by prologue, and then by result and type
    operands = {}
    for at, matmul in matmuls.items():
        assert matmul.dot.operand
        which, result = matmul.dot.operand
        own = buffers.setdefault(which, {})
        if (result, types[at]) not in own:
            own[result, types[at]] = matvecs.activations(types[at], matmul.dot.k)
        operands[at] = own[result, types[at]]
    groups = {at: (_lanes(matmul, columns), types[at]) for at, matmul in matmuls.items()}
    rows, declare = matvecs.rows, functools.partial(matvecs.declare, groups=groups)
    in_epilogue = functools.partial(_in_own_row, rows=rows, lanes=columns)
    prologues = [_prologue(program, which, own, rows) for which, own in buffers.items()]
    early = [*(before for before, _ in prologues), in_epilogue(epilogue.early(part.stored))]
    waits = "is_late", "is_late || !ids_are_settled" if routed else "true"
    defers = columns * sum(x.row_bytes for x in matmuls.values()) <= SHORT_BYTES
    ahead, late, in_order = prefetch_weights(epilogue, matmuls, "first_column", waits, defers)
    multiply = []
    for at, operand in operands.items():
        others = (f"decltype(m{x})::COPY_GROUPS" for x in matmuls if x > at and in_order)
        multiply.append(f"m{at}.multiply<{' + '.join(others) or 0}>({operand});")
    ready = epilogue.ready(part.stored)
    results = [epilogue.supply(x, f"m{x}.result(threadIdx.x % (ROWS * COLUMNS))") for x in matmuls]
    return render(
        "matvec.cu",
        columns=columns,
        first_block=first_block,
        rows=rows,
        matmuls=(matvecs.declare_sparse if is_sparse(program) else declare)(matmuls),
        early="\n".join([*early, ahead]),
        routed=routed,
        first_wave=2 * matvecs.gpu.sm_count,
        resume=" ".join(f"m{at}.resume();" for at in matmuls),
        late=late,
        ready=ready,
        prologues="\n".join(after for _, after in prologues),
        multiply="\n".join(multiply),
        epilogue=in_epilogue("\n".join([*results, epilogue.compute_stores()])),
    )


def _lanes(matmul: Matmul, columns: int) -> int:
    """Where columns are few, wider thread groups leave fewer threads idle."""
    spread = min(power_below(THREADS / columns), power_above(matmul.fragments))
    return max(matmul.lanes(THREADS), spread)


def _prologue(
    program: Program, which: int, buffers: dict[tuple[int, str], str], rows: int
) -> tuple[str, str]:
    """The code before and after the PDL wait that puts activations into shared memory."""
    prologue = program.prologues[which]
    writer = _prologue_writer(program, prologue, f"x{which}_", rows)
    lanes = writer.group.lanes
    if rows > 1:
        own = "row_of<{}>({}, threadIdx.x / {})".format
        buffers = {key: own(prologue.width, x, lanes) for key, x in buffers.items()}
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

    early, late = writer.early(wanted), writer.compute(wanted, share)
    return _in_own_row(early, rows, lanes), _in_own_row(late, rows, lanes)
