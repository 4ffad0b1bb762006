"""What the GPU backends' recurrence kernels share.

The chunked form uses three kernels. After a token, `S @ x` is `v * (k . x)` plus the earlier `S`
times `w * x + a * (b . x)`. The first kernel uses this to carry each token's `r` and `a` back to
the start of its chunk, for all chunks in parallel, and writes a record of each chunk to scratch
memory. The second advances the state through the records, with a few small matmuls for each. The
third runs the row program that follows. Nothing divides by a decay, so a decay may be 0.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ggpy.codegen.gpu.writer import RowWriter, ThreadGroup
from ggpy.codegen.ir.lower import Lowered
from ggpy.codegen.ir.program import PERIOD, ROWS, Program, Recur, RowProgram
from ggpy.rounding import ceil_div

LANES = 8
"""Threads for each token of a chunk."""
VEC = 4


class RecurrenceParts(NamedTuple):
    """The parts of a recurrence program. Each integer is the index of one of its values."""

    part: RowProgram
    recur: int
    rule: Recur
    state: int
    length: int
    vectors: dict[str, int]

    @staticmethod
    def of(program: Program) -> "RecurrenceParts":
        (part,) = program.parts
        (recur,) = part.find("recur")
        rule, (state, length, *vectors) = part.values[recur].data, part.values[recur].args
        return RecurrenceParts(part, recur, rule, state, length, dict(zip("rwkvab", vectors)))

    @property
    def rewrites(self) -> bool:
        """Whether the delta rule's correction is written under keys `b` that differ from `k`."""
        return self.rule.delta and self.vectors["b"] != self.vectors["k"]

    @property
    def one_decay(self) -> bool:
        return not self.part.values[self.vectors["w"]].wide

    def operands(self, writer: RowWriter, prefix: str = "") -> list[str]:
        """Statements that fill an array for each vector. A token that is not `real` gets values
        that leave the state as it is, whatever its own are."""
        lines = [writer.compute(list(self.vectors.values()))]
        for name, at in self.vectors.items():
            value = f"real && {writer.inside} ? {writer.name(at)} : {float(name == 'w')}f"
            lines.append(writer.each(f"{prefix}{name}[i] = {value};"))
        return lines


class ChunkedKernels:
    """A backend's subclass generates the three kernels of one program."""

    codes: tuple[Any, Any, Any]
    chunk: int  # in tokens
    record_floats: int
    blocks_per_head: int  # of the second kernel

    def launches(self, lowered: Lowered, program_launch: Callable[..., Any]) -> list[Any]:
        heads = lowered.sizes[ROWS] // lowered.sizes[PERIOD]
        records = heads * ceil_div(lowered.sizes[PERIOD], self.chunk)
        grids = zip(self.codes, (records, heads * self.blocks_per_head, records))
        scratch = 4 * records * self.record_floats
        return [program_launch(code, lowered, blocks, scratch=scratch) for code, blocks in grids]


def token_group(padded: int) -> ThreadGroup:
    return ThreadGroup(LANES, VEC, padded // (LANES * VEC), "first")
