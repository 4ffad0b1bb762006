"""What the GPU backends' recurrence kernels share.

The chunked form uses three kernels. After a token, `S @ x` is `v * (k . x)` plus the earlier `S`
times `w * x + a * (b . x)`. The first kernel uses this to carry each token's `r` and `a` back to
the start of its chunk, for all chunks in parallel, and writes a record of each chunk to scratch
memory. The second advances the state through the records, with a few small matmuls for each. The
third runs the row program that follows. Nothing divides by a decay, so a decay may be 0.
"""

from typing import NamedTuple

from ggpy.codegen.gpu.writer import RowWriter, ThreadGroup
from ggpy.codegen.ir.program import Program, Recur, RowProgram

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


def token_group(padded: int) -> ThreadGroup:
    return ThreadGroup(LANES, VEC, padded // (LANES * VEC), "first")
