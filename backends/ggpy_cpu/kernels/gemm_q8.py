"""GEMM and matvec routines for quantised weights of any format, and Q8 activations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ggpy.graph.dtypes import QUANTISED
from ggpy.quant.decoders import FORMATS, GROUP, Group
from ggpy_cpu.kernels.activations import Q8Layout
from ggpy_cpu.kernels.gemm import PANEL_FLOATS, Gemm, Prefetcher
from ggpy_cpu.kernels.gemm_f32 import from_panel_start
from ggpy_cpu.kernels.packed import Panel
from ggpy_cpu.kernels.vector import bytewise
from ggpy_cpu.kernels.vector.code import CACHE_LINE, Code, Pointer, Variable
from ggpy_cpu.kernels.vector.values import Value
from ggpy_cpu.target import DotInstruction

K_GROUPS = 16
FEW_ROWS = 8
"""Up to here, decoding the weights in registers for each tile of rows costs less than staging."""
_MATVEC_ROWS = 4
STREAMS = 2
PREFETCH_BYTES = 4608
"""A matvec reads distant streams at once, which is faster than one, each so far ahead."""
_TURN_GROUPS = 8  # that it takes from one stream before the next


class _Factors(NamedTuple):
    """A group of weights as it is multiplied, with a column in each lane."""

    words: Sequence[Value]
    scales: Sequence[Value]
    offsets: Sequence[Value]  # for `bytewise.scaled`
    biases: Sequence[Value]  # times the number of weights that have each

    @staticmethod
    def of(group: Group, dtype: str, in_pairs: bool) -> "_Factors":
        words = [x for word in group.words for x in bytewise.factors(word, FORMATS[dtype].levels)]
        return _Factors(
            bytewise.paired(words) if in_pairs else words,
            group.scales,
            bytewise.offsets(group.scales),
            [bias * (GROUP / len(group.biases)) for bias in group.biases],
        )


def _multiply(
    dtype: str,
    groups: Sequence[_Factors],
    records: Sequence[Pointer],
    totals: Sequence[Sequence[Variable]],
    in_pairs: bool,
) -> None:
    """Add one group's products to the totals, which have a row for each record."""
    q8 = Q8Layout.of(dtype, records[0].address.code.target)
    weights, inputs = [x.words for x in groups], [q8.quants(record) for record in records]
    for part in range(q8.parts):
        words = range(part * q8.words // q8.parts, (part + 1) * q8.words // q8.parts)
        starts = [q8.start(record, part) for record in records]
        if in_pairs:
            sums = bytewise.matrix_products(weights, inputs, starts, words)
        else:
            sums = bytewise.dot_products(weights, inputs, starts, words, FORMATS[dtype].levels)
        for record, row, row_totals in zip(records, sums, totals):
            for group, whole, total in zip(groups, row, row_totals):
                scaled = bytewise.scaled(whole, group.scales, group.offsets, part)
                total.value = scaled.fma(record.load(), total.value)
        for record, row_totals in zip(records, totals) if q8.biased else ():
            for group, total in zip(groups, row_totals):
                total.value = group.biases[part].fma(q8.mean(record, part).load(), total.value)


def integer_gemm(code: Code, dtype: str) -> None:
    """`x` holds records, and its pitch counts their words."""
    multiply(code, dtype, *from_panel_start(Gemm.declare(code, "i8")))


def multiply(code: Code, dtype: str, args: Gemm, first_panel: Value) -> None:
    with code.when(args.rows <= FEW_ROWS):
        _matvec(code, dtype, args, first_panel)
    with code.when(args.rows > FEW_ROWS):
        _by_panels(code, dtype, args, first_panel)


def _matvec(code: Code, dtype: str, args: Gemm, first_panel: Value) -> None:
    form, lanes, record = FORMATS[dtype], code.lanes, Q8Layout.of(dtype, code.target).record
    panels = (args.columns + (lanes - 1)) // lanes
    apart, blocks = (panels + (STREAMS - 1)) // STREAMS, args.k_size // QUANTISED[dtype].values
    for lowest in code.loop(0, apart):
        for first, count in code.blocks(blocks, _TURN_GROUPS // form.groups):
            for number in code.loop(lowest, panels, apart):
                panel = Panel(args.weights, dtype, args.k_size, first_panel + number)
                for rows in args.row_tiles(_MATVEC_ROWS):
                    outs = [args.out.at(row * args.out_pitch + number * lanes) for row in rows]
                    totals = [Variable(first.equals(0).select(0, y.load(lanes))) for y in outs]
                    for block in code.loop(first, first + count):
                        panel.seek(block)
                        x = args.x.at(block * (form.groups * record))
                        _multiply_block(
                            dtype, panel, [x.at(y * args.x_pitch) for y in rows], totals
                        )
                    for out, total in zip(outs, totals):
                        out.store(total.value)


def _multiply_block(
    dtype: str, panel: Panel, inputs: list[Pointer], totals: list[Variable]
) -> None:
    form, record = FORMATS[dtype], Q8Layout.of(dtype, panel.block.address.code.target).record
    lines = range(PREFETCH_BYTES, PREFETCH_BYTES + panel.block_bytes, CACHE_LINE)
    for at in range(form.groups):
        for line in lines[len(lines) * at // form.groups : len(lines) * (at + 1) // form.groups]:
            panel.block.at(line).prefetch()
        group = _Factors.of(form.decode(panel, at), dtype, in_pairs=False)
        records = [x.at(at * record) for x in inputs]
        _multiply(dtype, [group], records, [[total] for total in totals], in_pairs=False)


def next_panels(
    dtype: str,
    args: Gemm,
    first_panel: Value,
    first: Value,
    groups: int,
    column: Value,
    count: int,
    steps: Value,
) -> Prefetcher:
    """For what follows so many groups of so many panels."""
    lanes, all_groups = column.code.lanes, args.k_size // GROUP
    group, column = args.following(first, groups, all_groups, column, count * lanes)
    numbers = (first_panel + column // lanes + at for at in range(count))
    panels = [Panel(args.weights, dtype, args.k_size, number) for number in numbers]
    nbytes = (all_groups - group).at_most(groups) * panels[0].group_bytes
    return Prefetcher.of_ranges([panel.bytes_of(group) for panel in panels], nbytes, steps)


def _by_panels(code: Code, dtype: str, args: Gemm, first_panel: Value) -> None:
    """Weights are decoded to bytes a panel at a time, and stay in the L1 cache for all rows.

    Meanwhile the next panel is fetched, so memory and arithmetic overlap even for a few rows.
    """
    tile, lanes, q8 = code.target.integer_tile, code.lanes, Q8Layout.of(dtype, code.target)
    in_pairs, width = code.target.dot is DotInstruction.SMMLA, tile.vectors * lanes
    staged = q8.words + q8.parts * (2 + q8.biased)  # the most vectors that a group takes
    pitch, all_groups = staged * width, args.k_size // GROUP
    step = K_GROUPS if K_GROUPS * pitch <= PANEL_FLOATS else K_GROUPS // 2
    passes = tile.vectors + (args.rows + (tile.rows - 1)) // tile.rows

    for first, count in code.blocks(all_groups, step):
        for column, columns in code.blocks(args.columns, width):
            here = (first, step, column, tile.vectors)
            prefetcher = next_panels(dtype, args, first_panel, *here, count * passes)
            for offset in code.loop(0, columns, lanes):
                number = first_panel + (column + offset) // lanes
                panel = Panel(args.weights, dtype, args.k_size, number)
                for at in code.loop(0, count):
                    prefetcher.step()
                    group = _Factors.of(panel.group(first + at), dtype, in_pairs)
                    place = args.panel.at(at * pitch + offset * staged)
                    for slot, vector in enumerate(x for field in group for x in field):
                        place.at(slot * lanes).store(vector)
            # Stale words in a tile's unused columns could be subnormals, which are slow.
            for offset in code.loop((columns + (lanes - 1)) // lanes * lanes, width, lanes):
                for at in code.loop(0, count):
                    for slot in range(staged):
                        args.panel.at(at * pitch + offset * staged + slot * lanes).store(
                            code.zeros()
                        )
            for inputs, totals in args.tiles(tile, column, first.equals(0)):
                for at in code.loop(0, count):
                    prefetcher.step()
                    places = (at * pitch + v * staged * lanes for v in range(tile.vectors))
                    groups = [_staged(args.panel.at(place), group) for place in places]
                    records = [x.at((first + at) * q8.record) for x in inputs]
                    for record in records:
                        record.at(tile.rows * args.x_pitch).prefetch()
                    _multiply(dtype, groups, records, totals, in_pairs)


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


def _staged(place: Pointer, like: _Factors) -> _Factors:
    fields = []
    for field, dtype in zip(like, ("i32", "f32", "f32", "f32")):
        fields.append(_Stored(place.cast(dtype), len(field)))
        place = place.at(len(field) * place.address.code.lanes)
    return _Factors(*fields)
