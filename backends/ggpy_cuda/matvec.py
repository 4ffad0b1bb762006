"""A matmul program for a few rows: one kernel, which reads each weight once for each row."""

import functools
from typing import NamedTuple

from ggpy.codegen.products import BLOCK_BYTES, Product, block_columns
from ggpy.codegen.program import Dot, Program, RowProgram
from ggpy.codegen.quants import FORMATS, GROUP
from ggpy.codegen.skeletons import branches
from ggpy.codegen.writer import Team
from ggpy.rounding import ceil_div, round_up
from ggpy_cuda.launch import THREADS, Card, Code
from ggpy_cuda.rows import MOST_HELD, RUN
from ggpy_cuda.source import CudaWriter, filled, program_kernel, weights_type


def matvec_type(
    product: Product, width: int, lanes: int, columns: int, held: float, in_bytes: bool
) -> str:
    """An instance of the template `Matvec`, whose threads each keep `held` bytes of weights."""
    ahead = product.ahead(lanes, columns, held)
    numbers = ", ".join(map(str, (width, product.dot.depth, lanes, columns, ahead)))
    rounded = str(in_bytes and product.dtype in FORMATS).lower()
    return f"Matvec<{weights_type(product.program, product.dot)}, {numbers}, {rounded}>"


class Generated(NamedTuple):
    code: Code
    blocks: int  # for each row


@functools.lru_cache(1024)
def matvec_kernel(program: Program, fast: bool, card: Card) -> Generated:
    bodies, blocks, floats = [], 0, 0
    for prologue in program.prologues:
        if prologue.stores:
            blocks += 1
            bodies.append((blocks, _side_stores(program, prologue)))
    for part, columns in zip(program.parts, block_columns(program, card.processors, THREADS)):
        body = _Part(program, part, columns, fast)
        source = body.source(first_block=blocks)
        blocks += ceil_div(part.width, body.columns)
        bodies.append((blocks, source))
        floats = max(floats, body.floats)
    # Rows vary fastest, so that blocks which share weights run together.
    start = "const index row = blockIdx.x % (word)rows, block = blockIdx.x / (word)rows;\n"
    source = start + branches("block", bodies)
    code = program_kernel(
        "matvec", program, source, headers=["matvec.cuh"], shared_bytes=4 * floats
    )
    return Generated(code, blocks)


def _prologue_writer(program: Program, prologue: RowProgram, prefix: str) -> CudaWriter:
    reach = round_up(prologue.width, GROUP)
    team = Team.covering(reach, THREADS, RUN, 2 * MOST_HELD, f"(int)threadIdx.x * {RUN}")
    return CudaWriter(prologue, program.parameters, team, prefix)


def _side_stores(program: Program, prologue: RowProgram) -> str:
    """The block that writes out what others need of a prologue."""
    writer = _prologue_writer(program, prologue, "x")
    lines = ["const bool live = true;", writer.early(prologue.stored), "wait_for_earlier_steps();"]
    return "\n".join([*lines, writer.compute(prologue.stored, writer.stores)])


class _Part:
    def __init__(self, program: Program, part: RowProgram, columns: int, fast: bool) -> None:
        self.program, self.part, self.columns, self.fast = program, part, columns, fast
        self.floats = 0  # of shared memory
        team = Team(columns, 1, 1, "(first_column + (int)threadIdx.x % COLUMNS)")
        self.epilogue = CudaWriter(part, program.parameters, team)
        self.dots: dict[int, Dot] = {at: part.values[at].data for at in part.find("dot")}
        self.activations: dict[tuple[int, int], str] = {}
        for dot in self.dots.values():
            assert dot.operand
            if dot.operand not in self.activations:
                self.activations[dot.operand] = self._shared(ceil_div(dot.depth, GROUP) * 36)

    def _shared(self, floats: int) -> str:
        self.floats += round_up(floats, 4)
        return f"((float*)shared + {self.floats - round_up(floats, 4)})"

    def source(self, first_block: int) -> str:
        starts = [self.part.values[at].args[0] for at in self.dots]
        early, ready = [self.epilogue.early(starts)], [""]
        known = set(self.epilogue.done)
        declared, multiply, results = [], [], []
        for (at, dot), start in zip(self.dots.items(), starts):
            product = Product(self.program, dot)
            lanes = max(product.lanes(THREADS), THREADS // self.columns)
            held = 2 * BLOCK_BYTES / THREADS / len(self.dots)
            own = self.columns * lanes // THREADS
            type = matvec_type(product, self.part.width, lanes, own, held, self.fast)
            declared.append(f"{type} m{at};")
            access, offset = dot.weights, self.epilogue.name(start)
            ahead = start in known and self.program.parameters[access.buffer].constant
            fetch = f"m{at}.start(p{access.buffer}, {offset}, {access.stride}, first_column);"
            (early if ahead else ready).append(fetch)
            partials = self._shared(self.columns * ceil_div(lanes, 32))
            multiply.append(f"m{at}.multiply_shared({partials}, {self.activations[dot.operand]});")  # type: ignore[index]
            results.append((at, f"m{at}.result({partials}, threadIdx.x % COLUMNS)"))
        ready[0] = self.epilogue.compute(starts)
        prologues = []
        for which in dict.fromkeys(which for which, _ in self.activations):
            ahead_of_time, rest = self._prologue(which)
            early.append(ahead_of_time)
            prologues.append(rest)
        prologues.append(self.epilogue.ready(self.part.stored))
        supplied = [self.epilogue.supply(at, result) for at, result in results]
        last = [*supplied, self.epilogue.compute(self.part.stored, self.epilogue.stores)]
        slots = {"products": declared, "early": early, "ready": ready, "prologues": prologues}
        slots |= {"multiply": multiply, "epilogue": last}
        joined = {name: "\n".join(lines) for name, lines in slots.items()}
        return filled("matvec.cu", columns=self.columns, first_block=first_block, **joined)

    def _prologue(self, which: int) -> tuple[str, str]:
        """The code before the wait and after it that puts activations into shared memory."""
        prologue = self.program.prologues[which]
        writer = _prologue_writer(self.program, prologue, f"x{which}_")
        wanted = {prologue.results[r]: x for (w, r), x in self.activations.items() if w == which}
        reach = round_up(prologue.width, GROUP)

        def share() -> str:
            return "\n".join(
                writer.padded(at, reach, f"{x} + spaced(k)") for at, x in wanted.items()
            )

        return writer.early(wanted), writer.compute(wanted, share)
