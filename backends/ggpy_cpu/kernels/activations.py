"""Q8 activations: the inputs of a quantised matmul, rounded to bytes in groups of 32.

A group becomes a record of words. First comes its scale. Then, for each part of the group that has
its own weight scale, come the number that the integer sum starts from and, if the weights have
biases, the mean of the inputs. Last come the bytes. For AMX, a row's records are followed by its
values in BF16.
"""

import functools
from typing import Any, NamedTuple

from ggpy.quant.decoders import FORMATS, GROUP
from ggpy_cpu.kernels.packed import Panel
from ggpy_cpu.kernels.vector import bytewise, halves, shuffles
from ggpy_cpu.kernels.vector.bytewise import LARGEST_INPUT
from ggpy_cpu.kernels.vector.code import CACHE_LINE, Code, Pointer
from ggpy_cpu.kernels.vector.functions import nearest_integer
from ggpy_cpu.kernels.vector.values import Value
from ggpy_cpu.target import Target

_TOGETHER = 4
"""So many groups share the shuffles that find their largest values and their sums."""


class Q8Layout(NamedTuple):
    """The records that a weight format needs. Formats with one layout share activations."""

    zero: int  # of the weights as they are multiplied
    widened: bool  # whether the bytes go as 16 bits
    parts: int
    biased: bool
    bf16: bool

    @staticmethod
    @functools.cache
    def of(dtype: str, target: Target) -> "Q8Layout":
        form, unused = FORMATS[dtype], Code(target)
        nowhere, zero = Pointer(unused.parameter("ptr"), "i8"), unused.index(0)
        group = form.decode(Panel(nowhere, dtype, zero, zero), 0)
        return Q8Layout(
            form.zero - bytewise.zero_shift(target, form.levels),
            bytewise.widens(target, form.levels),
            len(group.scales),
            bool(group.biases),
            target.has_amx,
        )

    @property
    def words(self) -> int:
        """How many a group's quants take."""
        return GROUP // (2 if self.widened else 4)

    @property
    def record(self) -> int:
        return 1 + self.parts * (1 + self.biased) + self.words

    def bf16_start(self, groups: Any) -> Any:
        """In words from the start of a row, for a number or a value."""
        line = CACHE_LINE // 4
        return (groups * self.record + (line - 1)) // line * line

    def row_words(self, groups: int) -> int:
        return self.bf16_start(groups) + groups * GROUP // 2 if self.bf16 else groups * self.record

    def start(self, record: Pointer, part: int) -> Pointer:
        return record.cast("i32").at(1 + part)

    def mean(self, record: Pointer, part: int) -> Pointer:
        return record.at(1 + self.parts + part)

    def quants(self, record: Pointer) -> Pointer:
        return record.cast("i32").at(self.record - self.words)


def quantise(code: Code, q8: Q8Layout) -> None:
    """`quantise(source, records, groups)` rounds a row.

    A NaN or an infinity makes its group's scale NaN, and so the results of its row.
    """
    source, out = (Pointer(code.parameter("ptr"), "f32") for _ in range(2))
    count, starts = code.parameter(), range(0, GROUP, code.lanes)

    def values(group: Value) -> list[Value]:
        return [source.at(group * GROUP + start).load(code.lanes) for start in starts]

    for first in code.loop(0, count, _TOGETHER):
        groups = [(first + at).at_most(count - 1) for at in range(_TOGETHER)]
        records = [out.at(group * q8.record) for group in groups]
        sizes = ([abs(x).view("i32") for x in values(group)] for group in groups)
        largest = [functools.reduce(Value.at_least, each) for each in sizes]
        scales = shuffles.sums(largest, Value.at_least).view("float") / LARGEST_INPUT
        divisors, marked = (scales > 0.0).select(scales, 1.0), scales.fma(0.0, scales)
        quants = [[_rounded(x / divisors[at]) for x in values(y)] for at, y in enumerate(groups)]
        for at, record in enumerate(records):
            record.store(marked[at])
            for start, vector in zip(starts, quants[at]):
                if q8.widened:  # in the order of `bytewise.widened`
                    order = [x + lane for x in range(0, code.lanes, 4) for lane in (0, 2, 1, 3)]
                    vector = vector.shuffle(order)
                element = "i16" if q8.widened else "i8"
                q8.quants(record).cast(element).at(start).store(vector.to(element))
        for group in groups if q8.bf16 else ():
            place = out.at(q8.bf16_start(count) + group * (GROUP // 2))
            place.store(halves.both_to_bf16(*values(group)))
        each = len(starts) // q8.parts
        for part in range(q8.parts):
            own = (vectors[part * each : (part + 1) * each] for vectors in quants)
            totals = shuffles.sums([sum(x[1:], x[0]) for x in own])
            origins = totals * -q8.zero + bytewise.origin(code.target)
            means = totals.to("float") * (q8.parts / GROUP) * scales
            for at, record in enumerate(records):
                q8.start(record, part).store(origins[at])
                if q8.biased:
                    q8.mean(record, part).store(means[at])


def _rounded(x: Value) -> Value:
    return nearest_integer(x.at_most(LARGEST_INPUT).at_least(-LARGEST_INPUT))
