"""GEMM and matvec routines for quantised weights and Q8 activations.

A group of 32 inputs becomes a record: their scale, their sums, what the weights' zero takes away
from a product, and the bytes. The sums and offsets are given for the whole group, and then for
each half.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ggpy.graph.dtypes import QUANTISED
from ggpy.quant.decoders import FORMATS, GROUP, Group
from ggpy_cpu.kernels.gemm import PANEL_FLOATS, PREFETCH_BYTES, Gemm
from ggpy_cpu.kernels.gemm_f32 import from_panel_start
from ggpy_cpu.kernels.packed import Panel
from ggpy_cpu.kernels.vector import bytewise, shuffles
from ggpy_cpu.kernels.vector.bytewise import LARGEST_INPUT, DotAccumulator
from ggpy_cpu.kernels.vector.code import CACHE_LINE, Code, Pointer, Variable
from ggpy_cpu.kernels.vector.functions import nearest_integer
from ggpy_cpu.kernels.vector.values import Value
from ggpy_cpu.target import Target

_SCALE, _SUMS, _OFFSETS, _QUANTS = 0, 1, 4, 8  # where they start in a record, in words

K_GROUPS = 24
FEW_ROWS = 3
"""Up to here, decoding the weights again for each row costs less than staging them."""
STREAMS = 4


class Q8Layout(NamedTuple):
    """The Q8 records that a weight format needs. Formats with one layout share activations."""

    zero: int  # of the weights as they are multiplied
    widened: bool  # whether the bytes go as 16 bits

    @staticmethod
    def of(dtype: str, target: Target) -> "Q8Layout":
        form = FORMATS[dtype]
        zero = form.zero - bytewise.zero_shift(target, form.levels)
        return Q8Layout(zero, bytewise.widens(target, form.levels))

    @property
    def words(self) -> int:
        """How many a group's quants take."""
        return GROUP // (2 if self.widened else 4)

    @property
    def record(self) -> int:
        return _QUANTS + self.words


def quantise_activations(
    code: Code, source: Pointer, records: Pointer, k_size: int, q8: Q8Layout
) -> None:
    """A NaN or an infinity makes its group's scale NaN, and so the results of its row."""
    for group in code.loop(0, k_size // GROUP):
        starts = range(0, GROUP, code.lanes)
        values = [source.at(group * GROUP + start).load(code.lanes) for start in starts]
        sizes = functools.reduce(Value.at_least, [abs(x).view("i32") for x in values])
        scale = shuffles.reduced(sizes, Value.at_least).view("float") / LARGEST_INPUT
        divisor = (scale > 0.0).select(scale, 1.0)
        rounded = [(x / divisor).at_most(LARGEST_INPUT).at_least(-LARGEST_INPUT) for x in values]
        quants = [nearest_integer(x) for x in rounded]
        record = records.at(group * q8.record)
        for start, vector in zip(starts, quants):
            if q8.widened:  # in the order of `bytewise.widened`
                order = [at + lane for at in range(0, code.lanes, 4) for lane in (0, 2, 1, 3)]
                vector = vector.shuffle(order)
            element = "i16" if q8.widened else "i8"
            record.at(_QUANTS).cast(element).at(start).store(vector.to(element))
        record.at(_SCALE).store(scale.fma(0.0, scale))
        middle = len(quants) // 2
        halves = shuffles.sums([sum(q[1:], q[0]) for q in (quants[:middle], quants[middle:])])
        for at, total in enumerate([halves[0] + halves[1], halves[0], halves[1]]):
            record.at(_SUMS + at).store(total.to("float"))
            record.at(_OFFSETS + at).store(total * -q8.zero)


def _multiply(
    dtype: str,
    groups: Sequence[Group],
    records: Sequence[Pointer],
    totals: Sequence[Sequence[Variable]],
) -> None:
    """Add one group's products to the totals, which have a row for each record."""
    code = records[0].address.code
    lanes, levels, parts = code.lanes, FORMATS[dtype].levels, len(groups[0].scales)
    words, q8 = [record.cast("i32") for record in records], Q8Layout.of(dtype, code.target)
    for part in range(parts):
        slot = part + parts - 1
        starts = [x.at(_OFFSETS + slot) if q8.zero else None for x in words]
        sums = [[DotAccumulator(code, start, levels) for _ in groups] for start in starts]
        for word in range(part * q8.words // parts, (part + 1) * q8.words // parts):
            weights = [group.words[word] for group in groups]
            for record, row in zip(words, sums):
                inputs = record.at(_QUANTS + word).load().spread(lanes)
                for vector, accumulator in zip(weights, row):
                    accumulator.add(vector, inputs)
        for record, row, row_totals in zip(records, sums, totals):
            for group, accumulator, total in zip(groups, row, row_totals):
                whole, scale = accumulator.total().to("float"), record.at(_SCALE).load()
                new = whole.fma(group.scales[part] * scale, total.value)
                if group.biases:
                    new = (group.biases[part] * scale).fma(record.at(_SUMS + slot).load(), new)
                total.value = new


def _in_factors(group: Group, dtype: str) -> Group:
    levels = FORMATS[dtype].levels
    return group._replace(words=[x for word in group.words for x in bytewise.factors(word, levels)])


def integer_gemm(code: Code, dtype: str) -> None:
    """`x` holds records, and its pitch counts their words."""
    args, first_panel = from_panel_start(Gemm.declare(code, "i8"))
    with code.when(args.rows <= FEW_ROWS):
        _matvec(code, dtype, args, first_panel)
    with code.when(args.rows > FEW_ROWS):
        _by_panels(code, dtype, args, first_panel)


def _matvec(code: Code, dtype: str, args: Gemm, first_panel: Value) -> None:
    form, lanes, record = FORMATS[dtype], code.lanes, Q8Layout.of(dtype, code.target).record
    panels = (args.columns + (lanes - 1)) // lanes
    apart = (panels + (STREAMS - 1)) // STREAMS
    for lowest in code.loop(0, apart):
        for row in code.loop(0, args.rows):
            for block in code.loop(0, args.k_size // QUANTISED[dtype].values):
                records = args.x.at(row * args.x_pitch + block * (form.groups * record))
                for number in code.loop(lowest, panels, apart):
                    panel = Panel(args.weights, dtype, args.k_size, first_panel + number)
                    panel.seek(block)
                    out = args.out.at(row * args.out_pitch + number * lanes)
                    total = Variable(block.equals(0).select(0, out.load(lanes)))
                    _multiply_block(dtype, panel, records, total)
                    out.store(total.value)


def _multiply_block(dtype: str, panel: Panel, records: Pointer, total: Variable) -> None:
    form, ahead = FORMATS[dtype], max(PREFETCH_BYTES, panel.block_bytes)
    record = Q8Layout.of(dtype, records.address.code.target).record
    lines = range(ahead, ahead + panel.block_bytes, CACHE_LINE)
    for at in range(form.groups):
        for line in lines[len(lines) * at // form.groups : len(lines) * (at + 1) // form.groups]:
            panel.block.at(line).prefetch()
        group = _in_factors(form.decode(panel, at), dtype)
        _multiply(dtype, [group], [records.at(at * record)], [[total]])


def _by_panels(code: Code, dtype: str, args: Gemm, first_panel: Value) -> None:
    """Weights are decoded to bytes a panel at a time, and stay in the L1 cache for all rows."""
    tile, lanes, q8 = code.target.integer_tile, code.lanes, Q8Layout.of(dtype, code.target)
    staged = q8.words + 4  # the vectors that a group may take, with its scales and biases
    pitch = tile.vectors * staged * lanes
    for first, count in code.blocks(args.k_size // GROUP, min(K_GROUPS, PANEL_FLOATS // pitch)):
        for column, columns in code.blocks(args.columns, tile.vectors * lanes):
            for offset in code.loop(0, columns, lanes):
                number = first_panel + (column + offset) // lanes
                panel = Panel(args.weights, dtype, args.k_size, number)
                for at in code.loop(0, count):
                    group = _in_factors(panel.group(first + at), dtype)
                    panel.prefetch(first + at, panels_ahead=tile.vectors)
                    place = args.panel.at(at * pitch + offset * staged)
                    for slot, vector in enumerate(x for field in group for x in field):
                        place.at(slot * lanes).store(vector)
            for inputs, totals in args.tiles(tile, column, first.equals(0)):
                for at in code.loop(0, count):
                    places = (at * pitch + v * staged * lanes for v in range(tile.vectors))
                    groups = [_staged(args.panel.at(place), group) for place in places]
                    records = [x.at((first + at) * q8.record) for x in inputs]
                    _multiply(dtype, groups, records, totals)


class _Stored(Sequence[Value]):
    """Vectors that are loaded only where they are used, as there are not registers for all."""

    def __init__(self, place: Pointer, count: int) -> None:
        self._place = place
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, at: Any) -> Any:
        lanes = self._place.address.code.lanes
        return self._place.at(range(self._count)[at] * lanes).load(lanes)


def _staged(place: Pointer, like: Group) -> Group:
    fields = []
    for field, dtype in zip(like, ("i32", "f32", "f32")):
        fields.append(_Stored(place.cast(dtype), len(field)))
        place = place.at(len(field) * place.address.code.lanes)
    return Group(*fields)
