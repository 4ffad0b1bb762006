"""Cuts the tokens of several sequences into chunks, each of which is one step."""

from collections.abc import Iterator
from typing import NamedTuple

MOST_DECODED, MOST_RAGGED = 512, 128
"""The sequences in one step of each kind."""
MOST_LOGIT_ROWS = MOST_DECODED
"""The rows that a step can be asked for one by one."""
MOST_VERIFIED = 256
"""The tokens in a verify step."""


class Chunk(NamedTuple):
    sequences: slice
    tokens: slice  # of all the sequences' tokens, one after another
    counts: list[int]  # for each of its sequences
    finished: int  # its sequences that have no tokens left; only the last may have some
    rows: list[int] | None = None  # the tokens that get logits, if not those sequences' last

    @property
    def logit_rows(self) -> int:
        return self.finished if self.rows is None else len(self.rows)


def decode_chunks(sequences: int, most: int) -> Iterator[Chunk]:
    for start in range(0, sequences, most):
        count = min(most, sequences - start)
        yield Chunk(slice(start, start + count), slice(start, start + count), [1] * count, count)


def ragged_chunks(counts: list[int], most_tokens: int, most_sequences: int) -> Iterator[Chunk]:
    first, start, end, taken = 0, 0, 0, list[int]()
    for at, left in enumerate(counts):
        while left:
            taken.append(min(left, most_tokens - (end - start)))
            left, end = left - taken[-1], end + taken[-1]
            if end - start == most_tokens or len(taken) == most_sequences or at == len(counts) - 1:
                yield Chunk(slice(first, at + 1), slice(start, end), taken, len(taken) - bool(left))
                first, start, taken = at + (not left), end, []
