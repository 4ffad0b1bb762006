"""The matmul routine for quantised weights and inputs that are rounded to 8 bits.

A group of 32 inputs becomes a record of 16 words: the bytes, their scale, their sums, and what
the weights' zero takes away from a product. Those last two are given for the whole group, and
then for each half.
"""

import functools
from collections.abc import Sequence

from ggpy.codegen.quants import EACH_BYTE, FORMATS, GROUP, Group
from ggpy.graph.dtypes import QUANTISED
from ggpy_cpu.kernels.floats import from_panel_start
from ggpy_cpu.kernels.packed import Panel
from ggpy_cpu.kernels.product import PANEL_FLOATS, Product
from ggpy_cpu.target import Target
from ggpy_cpu.vector import shuffles
from ggpy_cpu.vector.bytewise import LARGEST_INPUT, ByteSum, takes_signed
from ggpy_cpu.vector.code import CACHE_LINE, Code, Pointer, Variable
from ggpy_cpu.vector.functions import nearest_integer
from ggpy_cpu.vector.values import Value

RECORD = 16
_WORDS = GROUP // 4
_SCALE, _SUMS, _OFFSETS = 8, 9, 12

FEW_ROWS = 2
"""Up to here, decoding the weights again for each row costs less than setting them aside."""
PREFETCH_BYTES = 2048
_STAGED = _WORDS + 4  # vectors that a decoded group may take: its words, scales and biases


def zero_of(dtype: str, target: Target) -> int:
    """The zero of the weights as they are multiplied."""
    form = FORMATS[dtype]
    return form.zero - 128 * takes_signed(target, form.levels)


def round_inputs(code: Code, source: Pointer, records: Pointer, depth: int, zero: int) -> None:
    """A NaN or an infinity goes into its group's scale, and so reaches the results."""
    for group in code.loop(0, depth // GROUP):
        starts = range(0, GROUP, code.lanes)
        values = [source.at(group * GROUP + start).load(code.lanes) for start in starts]
        sizes = functools.reduce(Value.at_least, [abs(x).view("i32") for x in values])
        scale = shuffles.reduced(sizes, Value.at_least).view("float") / LARGEST_INPUT
        divisor = (scale > 0.0).select(scale, 1.0)
        rounded = [(x / divisor).at_most(LARGEST_INPUT).at_least(-LARGEST_INPUT) for x in values]
        quants = [nearest_integer(x) for x in rounded]
        record = records.at(group * RECORD)
        for start, vector in zip(starts, quants):
            record.cast("i8").at(start).store(vector.to("i8"))
        record.at(_SCALE).store(scale)
        middle = len(quants) // 2
        halves = shuffles.sums([sum(q[1:], q[0]) for q in (quants[:middle], quants[middle:])])
        for at, total in enumerate([halves[0] + halves[1], halves[0], halves[1]]):
            record.at(_SUMS + at).store(total.to("float"))
            record.at(_OFFSETS + at).store(total * -zero)


def _multiply(
    dtype: str,
    groups: Sequence[Group],
    records: Sequence[Pointer],
    totals: Sequence[Sequence[Variable]],
) -> None:
    """Add one group's products to the totals, which have a row for each record."""
    code = records[0].address.code
    lanes, levels, parts = code.lanes, FORMATS[dtype].levels, len(groups[0].scales)
    words = [record.cast("i32") for record in records]
    for part in range(parts):
        slot = part + parts - 1
        starts = [code.constant(0, "i32", lanes)] * len(records)
        if zero_of(dtype, code.target):
            starts = [record.at(_OFFSETS + slot).load().spread(lanes) for record in words]
        sums = [[ByteSum(start, levels) for _ in groups] for start in starts]
        for word in range(part * _WORDS // parts, (part + 1) * _WORDS // parts):
            for record, row in zip(words, sums):
                inputs = record.at(word).load().spread(lanes)
                for group, byte_sum in zip(groups, row):
                    byte_sum.add(group.words[word], inputs)
        for record, row, row_totals in zip(records, sums, totals):
            scale = record.at(_SCALE).load().spread(lanes)
            for group, byte_sum, total in zip(groups, row, row_totals):
                whole = byte_sum.total().to("float")
                total.value = whole.fma(group.scales[part] * scale, total.value)
                if group.biases:
                    bias = group.biases[part] * scale
                    total.value = bias.fma(record.at(_SUMS + slot).load(), total.value)


def _as_multiplied(group: Group, dtype: str, target: Target) -> Group:
    if takes_signed(target, FORMATS[dtype].levels):
        return group._replace(words=[word ^ 128 * EACH_BYTE for word in group.words])
    return group


def integer_product(code: Code, dtype: str) -> None:
    """`x` holds records, and its pitch counts their words."""
    product, first_panel = from_panel_start(Product.declare(code, "i8"))
    with code.when(product.rows <= FEW_ROWS):
        _matvec(code, dtype, product, first_panel)
    with code.when(product.rows > FEW_ROWS):
        _by_panels(code, dtype, product, first_panel)


def _matvec(code: Code, dtype: str, product: Product, first_panel: Value) -> None:
    form = FORMATS[dtype]
    for column in code.loop(0, product.columns, code.lanes):
        panel = Panel(product.weights, dtype, product.depth, first_panel + column // code.lanes)
        share = -(-panel.block_bytes // form.groups)
        for row in code.loop(0, product.rows):
            total = Variable(code.zeros())
            for block in code.loop(0, product.depth // QUANTISED[dtype].values):
                panel.seek(block)
                records = product.x.at(row * product.x_pitch + block * (form.groups * RECORD))
                for at in range(form.groups):
                    for line in range(at * share, (at + 1) * share, CACHE_LINE):
                        panel.block.at(PREFETCH_BYTES + line).prefetch()
                    group = _as_multiplied(form.decode(panel, at), dtype, code.target)
                    _multiply(dtype, [group], [records.at(at * RECORD)], [[total]])
            product.out.at(row * product.out_pitch + column).store(total.value)


def _by_panels(code: Code, dtype: str, product: Product, first_panel: Value) -> None:
    """Weights are decoded to bytes a panel at a time, and stay in the first cache for all rows."""
    tile, lanes = code.target.integer_tile, code.lanes
    pitch = tile.vectors * _STAGED * lanes
    for first, count in code.blocks(product.depth // GROUP, min(24, PANEL_FLOATS // pitch)):
        for column, columns in code.blocks(product.columns, tile.vectors * lanes):
            for offset in code.loop(0, columns, lanes):
                number = first_panel + (column + offset) // lanes
                panel = Panel(product.weights, dtype, product.depth, number)
                for at in code.loop(0, count):
                    group = _as_multiplied(panel.group(first + at), dtype, code.target)
                    place = product.panel.at(at * pitch + offset * _STAGED)
                    for slot, vector in enumerate(x for field in group for x in field):
                        place.at(slot * lanes).store(vector)
            for inputs, totals in product.tiles(tile, column, first.equals(0)):
                for at in code.loop(0, count):
                    places = (at * pitch + v * _STAGED * lanes for v in range(tile.vectors))
                    groups = [_staged(product.panel.at(place), group) for place in places]
                    _multiply(dtype, groups, [x.at((first + at) * RECORD) for x in inputs], totals)


def _staged(place: Pointer, like: Group) -> Group:
    lanes, fields = place.address.code.lanes, []
    for field, dtype in zip(like, ("i32", "f32", "f32")):
        fields.append([place.cast(dtype).at(at * lanes).load(lanes) for at in range(len(field))])
        place = place.at(len(field) * lanes)
    return Group(*fields)
