"""Finds the sequence and the tokens of a work item, in a ragged batch or a padded one."""

from typing import NamedTuple

from ggpy_cpu.kernels.vector.code import Index, Pointer
from ggpy_cpu.kernels.vector.values import Value


class Item(NamedTuple):
    sequence: Value
    part: Value  # such as a head
    start: Value  # its first token, counted over all sequences
    tokens: Value

    @staticmethod
    def padded(number: Value, parts: Index, tokens: Value) -> "Item":
        sequence, part = divmod(number, parts)
        return Item(sequence, part, sequence * tokens, tokens)

    @staticmethod
    def ragged(number: Value, sequences: Value, offsets: Pointer, total: Value) -> "Item":
        """Threads claim runs of items. With the sequence counting fastest, they share a long one.
        It stays within the `total` tokens, whatever the offsets hold."""
        part, sequence = divmod(number, sequences)
        start, stop = (
            offsets.at(sequence + at).load().to("i64").at_least(0).at_most(total) for at in (0, 1)
        )
        return Item(sequence, part, start, (stop - start).at_least(0))
