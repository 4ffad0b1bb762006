"""What the GPU backends' recurrence kernels share.

The chunked form uses three kernels. After a token, `S @ x` is `v * (k . x)` plus the earlier `S`
times `w * x + a * (b . x)`. The first kernel uses this to carry each token's `r` and `a` back to
the start of its chunk, for all chunks in parallel, and writes a record of each chunk to scratch
memory. The second advances the state through the records, with a few small matmuls for each. The
third runs the row program that follows. Nothing divides by a decay, so a decay may be 0.

In a ragged batch, those three take only the sequences of at least `FEWEST` tokens, and the
recurrent kernel takes the others. The records of sequence `s` start at number
`offsets[s] // chunk + min(s, offsets[s] // FEWEST)`. That leaves room for each long sequence's
last chunk, needs no prefix sum, and lets a block find its sequence by bisection.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ggpy.codegen.gpu.ranges import by_range
from ggpy.codegen.gpu.writer import RowWriter, ThreadGroup
from ggpy.codegen.ir.lower import Lowered
from ggpy.codegen.ir.program import PERIOD, Program, Recur, RowProgram
from ggpy.codegen.ir.recurrence import count_sequences
from ggpy.graph.dims import computed, is_fixed, smaller, upper
from ggpy.graph.ops.ragged import sequences_of
from ggpy.graph.tensor import Tensor
from ggpy.rounding import ceil_div

LANES = 8
"""Threads for each token of a chunk."""
VEC = 4
FEWEST = 8
"""The fewest tokens that are worth a chunk, where lengths are known only at run time."""
PASS_BLOCKS = 1024
"""Enough blocks to fill a GPU. Most sequences of a ragged batch may be short, so the second kernel
has only about so many, and each takes a share of the sequences."""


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

    @property
    def ragged(self) -> bool:
        return self.rule.offsets is not None

    def slots(self, writer: RowWriter) -> dict[str, object]:
        """What a template needs to find a sequence. It defines `tokens`, the sequence's own."""
        rule = self.rule
        return {
            "ragged": int(self.ragged),
            "offsets": f"p{rule.offsets}" * self.ragged,
            "sequences": f"s{rule.sequences}" * self.ragged,
            "fewest": FEWEST,
            "length": "tokens" if self.ragged else writer.name(self.length),
        }

    def operands(self, writer: RowWriter, prefix: str = "") -> list[str]:
        """Statements that fill an array for each vector. A token that is not `real` gets values
        that leave the state as it is, whatever its own are."""
        lines = [writer.compute(list(self.vectors.values()))]
        for name, at in self.vectors.items():
            value = f"real && {writer.inside} ? {writer.name(at)} : {float(name == 'w')}f"
            lines.append(writer.each(f"{prefix}{name}[i] = {value};"))
        return lines


class ChunkedKernels:
    """A backend's subclass generates the kernels of one program."""

    parts: RecurrenceParts
    codes: tuple[Any, Any, Any]
    chunk: int  # in tokens
    record_floats: int
    blocks_per_head: int  # of the second kernel

    def recurrent(self) -> Any:
        """The recurrent kernel. In a ragged batch it takes only the short sequences."""
        raise NotImplementedError

    @property
    def most_shares(self) -> int:
        return max(ceil_div(PASS_BLOCKS, self.parts.rule.heads * self.blocks_per_head), 4)

    def launches(self, lowered: Lowered, program_launch: Callable[..., Any]) -> list[Any]:
        tokens, heads = lowered.sizes[PERIOD], self.parts.rule.heads
        sequences = count_sequences(self.parts.rule, lowered.sizes)

        def in_chunks(records: int, shares: int) -> list[Any]:
            grids = zip(self.codes, (records, shares * self.blocks_per_head, records))
            scratch = 4 * upper(records) * heads * self.record_floats
            return [program_launch(x, lowered, n * heads, scratch=scratch) for x, n in grids if n]

        def one_by_one(count: int) -> list[Any]:
            return [program_launch(self.recurrent(), lowered, count * heads)] if count else []

        if self.parts.ragged:
            short = computed(_may_be_short, sequences, tokens, high=upper(sequences))
            long = smaller(sequences, tokens // FEWEST)
            records, shares = tokens // self.chunk + long, smaller(long, self.most_shares)
            return one_by_one(short) + (in_chunks(records, shares) if long else [])

        def up_to(most: int) -> list[Any]:
            if most < FEWEST and not is_fixed(tokens):
                return one_by_one(sequences)
            return in_chunks(sequences * ceil_div(tokens, self.chunk), sequences)

        return by_range(tokens, [FEWEST - 1], up_to)


def _may_be_short(sequences: int, tokens: int) -> int:
    return 0 if sequences == 1 and tokens >= FEWEST else sequences


def other_states_seconds(node: Tensor) -> float:
    """The estimates take a ragged batch for one long sequence. In either form, an H100 takes this
    long to read and write the states of the others."""
    _, _, heads, size = node.shape
    return (sequences_of(node) - node.shape[0]) * 8 * heads * size * size / 2.5e12


def token_group(padded: int) -> ThreadGroup:
    return ThreadGroup(LANES, VEC, padded // (LANES * VEC), "first")
