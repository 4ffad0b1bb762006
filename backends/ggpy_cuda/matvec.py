"""A matmul program for a few rows: one kernel, which reads each weight once for each row."""

import bisect
import functools
from typing import NamedTuple

from ggpy.codegen.gpu.products import LEAST_BLOCK_BYTES, Product
from ggpy.codegen.gpu.templates import branches
from ggpy.codegen.gpu.writer import Team
from ggpy.codegen.ir.program import Program, RowProgram
from ggpy.quant.decoders import FORMATS, GROUP
from ggpy.rounding import ceil_div, power_above, power_below, round_up
from ggpy_cuda.launch import Card, Code
from ggpy_cuda.rows import MOST_HELD, RUN
from ggpy_cuda.source import CudaWriter, filled, header, program_kernel
from ggpy_cuda.streams import Streams, start_streams, streamed

THREADS = 512
MOST_COLUMNS = 256
SECTOR = 8
"""The results in a sector of the cache. Blocks write whole ones, which need no fill from memory."""
IN_FLIGHT = 13 << 10
"""With less, memory idles. With more, the running kernel's own loads wait behind these."""
STORES = {
    "float": "write_run<RUN>({room} + spaced(k), run)",
    "Bytes": "Bytes::write_four<{reach}>({room}, k, run)",
}


class Generated(NamedTuple):
    code: Code
    blocks: int  # for each row
    scratch_bytes: int  # likewise


@functools.lru_cache(1024)
def matvec_kernel(program: Program, fast: bool, card: Card, rows: int) -> Generated:
    """Its blocks all run at once if there are no more than `rows` rows. Activations that are too
    long for shared memory wait in scratch memory, and so in the L1 and L2 caches."""
    usual = _generate(program, fast, card, rows, scratch=None)
    fits = usual.code.shared_bytes <= card.shared_bytes
    return usual if fits else _generate(program, fast, card, rows, scratch=0)


def _generate(
    program: Program, fast: bool, card: Card, rows: int, scratch: int | None
) -> Generated:
    sides = [prologue for prologue in program.prologues if prologue.stores]
    bodies = [(at + 1, _side_stores(program, prologue)) for at, prologue in enumerate(sides)]
    # A processor holds two blocks. Where kernels overlap, one of them is the next kernel's.
    places = card.processors * (1 if card.overlaps else 2) // rows
    blocks, shared = len(sides), 0
    for part, columns in zip(program.parts, _columns(program, max(places - len(sides), 1))):
        streams = Streams(card, THREADS, part.width, columns, IN_FLIGHT * card.overlaps, 0, scratch)
        source = _part(program, part, columns, fast, streams, first_block=blocks)
        blocks += ceil_div(part.width, columns)
        bodies.append((blocks, source))
        shared, scratch = max(shared, streams.shared_bytes), streams.scratch_end
    # Rows vary fastest, so that blocks which share weights run together.
    start = "const index row = blockIdx.x % (word)rows, block = blockIdx.x / (word)rows;\n"
    code = program_kernel(
        "matvec",
        program,
        start + branches("block", bodies),
        headers=[header("matvec.cuh")],
        threads=THREADS,
        shared_bytes=shared,
        resident=2,
    )
    return Generated(code._replace(takes_half=True), blocks, scratch or 0)


def _columns(program: Program, places: int) -> list[int]:
    """How many results of each part a block computes: as few as let the blocks fill `places` a
    whole number of times, with about as many bytes in each."""
    widths = [part.width for part in program.parts]
    row_bytes = [
        sum(product.row_bytes for product in streamed(program, part).values())
        for part in program.parts
    ]

    def columns(nbytes: int) -> list[int]:
        counts = (min(max(int(nbytes / own), 1), MOST_COLUMNS) for own in row_bytes)
        return [count // SECTOR * SECTOR or power_below(count) for count in counts]

    def blocks(nbytes: int) -> int:
        return sum(map(ceil_div, widths, columns(nbytes)))

    sizes = range(LEAST_BLOCK_BYTES, LEAST_BLOCK_BYTES + int(max(row_bytes) + 1) * MOST_COLUMNS)
    most = round_up(blocks(sizes[-1]), places)
    least = sizes[bisect.bisect_left(sizes, True, key=lambda nbytes: blocks(nbytes) <= most)]
    return [
        min(round_up(ceil_div(width, ceil_div(width, own)), SECTOR), own)
        for width, own in zip(widths, columns(least))
    ]


def _prologue_writer(program: Program, prologue: RowProgram, prefix: str) -> CudaWriter:
    reach = round_up(prologue.width, GROUP)
    team = Team.covering(reach, THREADS, RUN, 2 * MOST_HELD, f"(int)threadIdx.x * {RUN}")
    return CudaWriter(prologue, program.parameters, team, prefix)


def _side_stores(program: Program, prologue: RowProgram) -> str:
    """The block that writes out what others need of a prologue."""
    writer = _prologue_writer(program, prologue, "x")
    lines = ["const bool live = true;", writer.early(prologue.stored), "wait_for_earlier_steps();"]
    return "\n".join([*lines, writer.compute(prologue.stored, writer.stores)])


def _part(
    program: Program, part: RowProgram, columns: int, fast: bool, streams: Streams, first_block: int
) -> str:
    team = Team(columns, 1, 1, "(first_column + (int)threadIdx.x % COLUMNS)")
    epilogue, products = CudaWriter(part, program.parameters, team), streamed(program, part)
    types = {at: "Bytes" if fast and x.dtype in FORMATS else "float" for at, x in products.items()}
    rooms: dict[int, dict[tuple[int, str], str]] = {}  # by prologue, and then by result and type
    multiply = []
    for at, product in products.items():
        assert product.dot.operand
        which, result = product.dot.operand
        own = rooms.setdefault(which, {})
        if (result, types[at]) not in own:
            own[result, types[at]] = streams.activations(types[at], product.dot.k)
        multiply.append(f"m{at}.multiply({own[result, types[at]]});")
    teams = {at: (_lanes(product, columns), types[at]) for at, product in products.items()}
    prologues = [_prologue(program, which, own) for which, own in rooms.items()]
    early = [*(before for before, _ in prologues), epilogue.early(part.stored)]
    ahead, late = start_streams(epilogue, products, "first_column")
    ready = epilogue.ready(part.stored)
    results = [epilogue.supply(at, f"m{at}.result(threadIdx.x % COLUMNS)") for at in products]
    return filled(
        "matvec.cu",
        columns=columns,
        first_block=first_block,
        products=streams.declare(products, teams),
        early="\n".join([*early, ahead]),
        ready="\n".join([late, ready]),
        prologues="\n".join(after for _, after in prologues),
        multiply="\n".join(multiply),
        epilogue="\n".join([*results, epilogue.compute(part.stored, epilogue.stores)]),
    )


def _lanes(product: Product, columns: int) -> int:
    """Where columns are few, wider teams leave fewer threads idle."""
    spread = min(power_below(THREADS / columns), power_above(product.pieces))
    return max(product.lanes(THREADS), spread)


def _prologue(program: Program, which: int, rooms: dict[tuple[int, str], str]) -> tuple[str, str]:
    """The code before the wait and after it that puts activations into shared memory."""
    prologue = program.prologues[which]
    writer = _prologue_writer(program, prologue, f"x{which}_")
    wanted, reach = [prologue.results[at] for at, _ in rooms], round_up(prologue.width, GROUP)

    def share() -> str:
        return "\n".join(
            writer.padded(prologue.results[at], reach, STORES[type].format(room=room, reach=reach))
            for (at, type), room in rooms.items()
        )

    return writer.early(wanted), writer.compute(wanted, share)
