"""What the GPU backends' chunked recurrences share.

After a token, `S @ x` is `v * (k . x)` plus the earlier `S` times `w * x + a * (b . x)`. A first
kernel carries each token's `r` and `a` back to its chunk's start like that, for all chunks at once,
and leaves a record of each chunk in scratch memory. A second takes the state through the records,
with a few small matmuls for each, and a third runs the row program that follows. Nothing divides by
a decay, which may therefore be 0.
"""

from typing import NamedTuple

from ggpy.codegen.gpu.writer import RowWriter, Team
from ggpy.codegen.ir.program import Program, Recur, RowProgram

LANES = 8
"""Threads for each token of a chunk."""
RUN = 4


class Chunked(NamedTuple):
    """A recurrence program, taken apart. The numbers are those of its values."""

    part: RowProgram
    recur: int
    rule: Recur
    state: int
    length: int
    vectors: dict[str, int]

    @staticmethod
    def of(program: Program) -> "Chunked":
        (part,) = program.parts
        (recur,) = part.find("recur")
        rule, (state, length, *vectors) = part.values[recur].data, part.values[recur].args
        return Chunked(part, recur, rule, state, length, dict(zip("rwkvab", vectors)))

    @property
    def rewrites(self) -> bool:
        """Whether what a token recalls is written under other keys than its value is."""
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


def token_team(padded: int) -> Team:
    return Team(LANES, RUN, padded // (LANES * RUN), "first")
