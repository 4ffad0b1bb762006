"""The matmul routines that work in f32, over weights of any format."""

from collections.abc import Callable

from ggpy.quant.decoders import GROUP
from ggpy_cpu.kernels.packed import Panel, weight
from ggpy_cpu.kernels.product import PANEL_FLOATS, PREFETCH_BYTES, Product
from ggpy_cpu.vector import shuffles
from ggpy_cpu.vector.code import CACHE_LINE, Code, Index, Pointer, Variable
from ggpy_cpu.vector.values import Value

FEW_ROWS = 8
"""Up to here, reading the weights again for each row costs less than transposing them."""

Pack = Callable[[Value, Value, Value, Pointer], None]
"""`pack(column, k, count, place)` writes a vector of columns for each of `count` values of k."""


def _panel_width(code: Code) -> int:
    return code.lanes * code.target.float_tile.vectors


def _by_panels(code: Code, product: Product, pack: Pack, adds: bool = False) -> None:
    """Weights become f32 a panel at a time, which stays in the first cache for all the rows."""
    tile, lanes, width = code.target.float_tile, code.lanes, _panel_width(code)
    for first, count in code.blocks(product.depth, min(256, PANEL_FLOATS // width)):
        fresh = code.constant(0, "i1") if adds else first.equals(0)
        for column, columns in code.blocks(product.columns, width):
            for offset in code.loop(0, columns, lanes):
                pack(column + offset, first, count, product.panel.at(offset))
            for inputs, totals in product.tiles(tile, column, fresh):
                for k in code.unrolled(count, 4):
                    place = product.panel.at(k * width)
                    weights = [place.at(v * lanes).load(lanes) for v in range(tile.vectors)]
                    for x, row in zip(inputs, totals):
                        factor = x.at(first + k).load().spread(lanes)
                        for vector, total in zip(weights, row):
                            total.value = vector.fma(factor, total.value)


def _columns(product: Product, first: Value, count: int, apart: Index = 1) -> list[Value]:
    """The last column stands in for any past it."""
    return [(first + at * apart).at_most(product.columns - 1) for at in range(count)]


def plain_product(code: Code, dtype: str) -> None:
    """Over f32, f16 or bf16 weights, read where they lie."""
    product = Product.declare(code, dtype)
    lanes, width = code.lanes, _panel_width(code)

    def pack(column: Value, first: Value, count: Value, place: Pointer) -> None:
        starts = [product.start + x * product.stride for x in _columns(product, column, lanes)]
        whole = count - count % lanes
        for k in code.loop(0, whole, lanes):
            rows = [product.weights.at(first + k).at(start) for start in starts]
            for row in rows:
                row.at(product.stride * width).prefetch(near=False)
            for at, vector in enumerate(shuffles.transposed([row.load(lanes) for row in rows])):
                place.at((k + at) * width).store(vector)
        for k in code.loop(whole, count):
            place.at(k * width).store(product.weights.at(first + k).gather(starts))

    with code.when(product.rows <= FEW_ROWS):
        _matvec(code, product)
    with code.when(product.rows > FEW_ROWS):
        _by_panels(code, product, pack)


def _matvec(code: Code, product: Product) -> None:
    lanes, depth, together = code.lanes, product.depth, min(code.lanes, 8)
    line = CACHE_LINE // product.weights.itemsize
    lines, whole = depth - depth % line, depth - depth % lanes
    apart = (product.columns + (together - 1)) // together
    for lowest in code.loop(0, apart):
        columns = _columns(product, lowest, together, apart)
        starts = [product.start + column * product.stride for column in columns]
        weights = [product.weights.at(start) for start in starts]
        for row in code.loop(0, product.rows):
            x = product.x.at(row * product.x_pitch)
            totals = [Variable(code.zeros()) for _ in weights]
            for k in code.loop(0, lines, line):
                for stream in weights:
                    stream.at(k).cast("i8").at(PREFETCH_BYTES).prefetch()
                for at in range(0, line, lanes):
                    _add_products(totals, weights, x, k + at)
            for k in code.loop(lines, whole, lanes):
                _add_products(totals, weights, x, k)
            result = Variable(shuffles.sums([total.value for total in totals]))
            for k in code.loop(whole, depth):
                result.value = (
                    product.weights.at(k).gather(starts).fma(x.at(k).load(), result.value)
                )
            product.out.at(row * product.out_pitch).scatter(columns, result.value)


def _add_products(totals: list[Variable], weights: list[Pointer], x: Pointer, k: Value) -> None:
    inputs = x.at(k).load(k.code.lanes)
    for total, row in zip(totals, weights):
        total.value = row.at(k).load(inputs.lanes).fma(inputs, total.value)


def transposed_product(code: Code, dtype: str) -> None:
    """Over `weights[start + k * stride + column]`, and adding to what is in `out`."""
    product = Product.declare(code, dtype)
    lanes, width = code.lanes, _panel_width(code)

    def pack(column: Value, first: Value, count: Value, place: Pointer) -> None:
        weights = product.weights.at(product.start + first * product.stride + column)
        left = product.columns - column
        with code.when(left >= lanes):
            for k in code.loop(0, count):
                place.at(k * width).store(weights.at(k * product.stride).load(lanes))
        with code.when(left < lanes):
            offsets = [(left - 1).at_most(lane) for lane in range(lanes)]
            for k in code.loop(0, count):
                place.at(k * width).store(weights.at(k * product.stride).gather(offsets))

    _by_panels(code, product, pack, adds=True)


def from_panel_start(product: Product) -> tuple[Product, Value]:
    """A product over quantised weights, widened back to a panel's first row; and that panel."""
    panel, lane = divmod(product.start // product.depth, product.depth.code.lanes)
    return product._replace(columns=product.columns + lane, out=product.out.at(-lane)), panel


def decoding_product(code: Code, dtype: str) -> None:
    """Over quantised weights, with nothing rounded."""
    product, first_panel = from_panel_start(Product.declare(code, "i8"))
    width = _panel_width(code)

    def pack(column: Value, first: Value, count: Value, place: Pointer) -> None:
        panel = Panel(product.weights, dtype, product.depth, first_panel + column // code.lanes)
        for k in code.loop(0, count, GROUP):
            group = panel.group((first + k) // GROUP)
            for at in range(GROUP):
                word, byte = divmod(at, 4)
                quants = (group.words[word] >> 8 * byte) & 255
                place.at((k + at) * width).store(weight(group, dtype, word, quants))

    _by_panels(code, product, pack)
