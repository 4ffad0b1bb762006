"""GEMM and matvec routines that compute in f32, over weights of any format."""

from collections.abc import Callable, Iterator

from ggpy.quant.decoders import FORMATS, GROUP
from ggpy_cpu.kernels.gemm import PANEL_FLOATS, Gemm, Prefetcher
from ggpy_cpu.kernels.packed import FP8_GAIN, Panel, fp8_values, weight
from ggpy_cpu.kernels.vector import shuffles
from ggpy_cpu.kernels.vector.code import CACHE_LINE, Code, Index, Pointer, Variable
from ggpy_cpu.kernels.vector.values import Value

K_BLOCK = 256
K_RUN = 512
"""So much of a column is read before the next, as memory is slow to give shorter pieces."""
FEW_ROWS = 8
"""Up to here, summing across lanes costs less than transposing the weights."""
FP8_ROWS = 3
"""Up to here, decoding FP8 for each row costs less than staging it."""
BATCH_ROWS = 40
_BATCH_FLOATS = 3 << 16
"""With a long K it does for up to so many rows, while so many inputs stay in the L2 cache."""
_TILE_ROWS = 4
_THIN_ROWS = 8
"""A tile of one vector needs so many sums to hide the latency of its multiplications."""
STREAMS = 4
PREFETCH_BYTES = 1024
"""A matvec reads distant streams at once, which is faster than one, each so far ahead."""
_SHORT_BYTES, _SHORT_COLUMNS = 512, 8
_COLUMNS_AHEAD = 32

Pack = Callable[[Value, Value, Value, Pointer], None]
"""`pack(column, k, count, place)` writes a vector of columns for each of `count` values of k."""


def _panel_width(code: Code) -> int:
    return code.lanes * code.target.float_tile.vectors


def _by_panels(
    code: Code, args: Gemm, pack: Pack, adds: bool = False, in_rows: bool = False
) -> None:
    """Weights become f32 a panel at a time, which stays in the L1 cache for all the rows.

    If they lie `in_rows`, one for each column, the next columns are fetched meanwhile.
    """
    lanes, width = code.lanes, _panel_width(code)
    for outer, length in code.blocks(args.k_size, K_RUN):
        for column, columns in code.blocks(args.columns, width):
            prefetcher = _next_columns(args, outer, length, column) if in_rows else None
            for done, count in code.blocks(length, min(K_BLOCK, PANEL_FLOATS // width)):
                first = outer + done
                for offset in code.loop(0, columns, lanes):
                    pack(column + offset, first, count, args.panel.at(offset))
                fresh = code.constant(0, "i1") if adds else first.equals(0)
                for inputs, totals in _fitting_tiles(args, column, columns, fresh, in_rows):
                    is_whole = len(totals[0]) * lanes == width  # only those are worth unrolling
                    step = prefetcher.step if prefetcher else None
                    for k in code.unrolled(count, 4, step) if is_whole else code.loop(0, count):
                        place = args.panel.at(k * width)
                        weights = [place.at(v * lanes).load(lanes) for v in range(len(totals[0]))]
                        for x, row in zip(inputs, totals):
                            factor = x.at(first + k).load().spread(lanes)
                            for vector, total in zip(weights, row):
                                total.value = vector.fma(factor, total.value)


def _fitting_tiles(
    args: Gemm, column: Value, columns: Value, fresh: Value, narrows: bool
) -> Iterator[tuple[list[Pointer], list[list[Variable]]]]:
    """If it `narrows`, a panel that is half empty or more has narrower tiles."""
    code, covered = column.code, 0
    widest = code.target.float_tile
    for vectors in sorted({widest.vectors, *((1, 2) if narrows else ())}):
        tile = widest._replace(vectors=vectors, rows=widest.rows if vectors > 1 else _THIN_ROWS)
        with code.when((columns > covered) & (columns <= vectors * code.lanes)):
            yield from args.tiles(tile, column, fresh)
        covered = vectors * code.lanes


def _next_columns(args: Gemm, k: Value, length: Value, column: Value) -> Prefetcher:
    """For the run of K that `_by_panels` takes after this one."""
    code, width, height = k.code, _panel_width(k.code), k.code.target.float_tile.rows
    next_k, next_column = args.following(k, K_RUN, args.k_size, column, width)
    first = args.start + next_column * args.stride + next_k
    nbytes = (length * args.weights.itemsize).at_least(CACHE_LINE)
    bits = 64 - (nbytes - 1).intrinsic("ctlz", code.constant(0, "i1"))  # of an offset in a column

    def places(at: Value) -> list[Pointer]:
        start = args.weights.at(first + (at >> bits) * args.stride)
        return [start.cast("i8").at(at - (at >> bits << bits))]

    steps = (length // 4).at_least(1) * ((args.rows + (height - 1)) // height)
    return Prefetcher(places, code.index(width) << bits, steps)


def _columns(args: Gemm, first: Value, count: int, apart: Index = 1) -> list[Value]:
    """The last column stands in for any past it."""
    return [(first + at * apart).at_most(args.columns - 1) for at in range(count)]


def plain_gemm(code: Code, dtype: str) -> None:
    """Over f32, f16 or bf16 weights, read where they lie."""
    args = Gemm.declare(code, dtype)
    lanes, width = code.lanes, _panel_width(code)

    def pack(column: Value, first: Value, count: Value, place: Pointer) -> None:
        starts = [args.start + x * args.stride for x in _columns(args, column, lanes)]
        whole = count - count % lanes
        for k in code.loop(0, whole, lanes):
            rows = [args.weights.at(first + k).at(start) for start in starts]
            for at, vector in enumerate(shuffles.transposed([row.load(lanes) for row in rows])):
                place.at((k + at) * width).store(vector)
        for k in code.loop(whole, count):
            place.at(k * width).store(args.weights.at(first + k).gather(starts))

    cached = (_BATCH_FLOATS / args.k_size.at_least(1)).at_least(2 * FEW_ROWS).at_most(BATCH_ROWS)
    most = (args.k_size // 16).at_most(cached).at_least(FEW_ROWS)
    with code.when(args.rows.equals(1)):
        _matvec(code, args)
    with code.when((args.rows > 1) & (args.rows <= most)):
        _small_batch(code, args)
    with code.when(args.rows > most):
        _by_panels(code, args, pack, in_rows=True)


def _are_short(args: Gemm) -> Value:
    """Whether a column is too short to be a stream of its own."""
    return args.k_size * args.weights.itemsize <= _SHORT_BYTES


def _column_sets(args: Gemm, count: int) -> Iterator[tuple[list[Value], list[Value]]]:
    """Each set's columns, and their starts. Long ones lie far apart, and make as many streams."""
    sets, are_short = (args.columns + (count - 1)) // count, _are_short(args)
    apart = are_short.select(1, sets)
    for number in args.rows.code.loop(0, sets):
        columns = _columns(args, are_short.select(number * count, number), count, apart)
        yield columns, [args.start + column * args.stride for column in columns]


def _matvec(code: Code, args: Gemm) -> None:
    for applies, count, ahead in (
        (_are_short(args), _SHORT_COLUMNS, args.stride * _COLUMNS_AHEAD),
        (~_are_short(args), STREAMS, code.index(PREFETCH_BYTES // args.weights.itemsize)),
    ):
        with code.when(applies):
            for columns, starts in _column_sets(args, min(code.lanes, count)):
                _dot_products(args, columns, starts, [code.index(0)], ahead)


def _small_batch(code: Code, args: Gemm) -> None:
    """A few columns at a time come from memory, and stay in the cache for each tile of rows."""
    tile, line = code.target.float_tile, CACHE_LINE // args.weights.itemsize
    steps = (args.k_size // line).at_least(1) * ((args.rows + (_TILE_ROWS - 1)) // _TILE_ROWS)
    ahead = _are_short(args).select(args.stride * _COLUMNS_AHEAD, args.stride)
    count = min(code.lanes, tile.vectors * tile.rows // _TILE_ROWS)
    for columns, starts in _column_sets(args, count):
        following = [args.weights.at(start + ahead) for start in starts]
        prefetcher = Prefetcher.of_ranges(following, args.k_size * args.weights.itemsize, steps)
        for rows in args.row_tiles(_TILE_ROWS):
            _dot_products(args, columns, starts, rows, prefetcher)


def _dot_products(
    args: Gemm,
    columns: list[Value],
    starts: list[Value],
    rows: list[Value],
    ahead: Prefetcher | Value,
) -> None:
    """Each row times each column, with the lanes along K. A number says how far to prefetch."""
    code, k_size = args.rows.code, args.k_size
    lanes, line = code.lanes, CACHE_LINE // args.weights.itemsize
    lines, whole = k_size - k_size % line, k_size - k_size % lanes
    weights = [args.weights.at(start) for start in starts]
    inputs = [args.x.at(row * args.x_pitch) for row in rows]
    totals = [[Variable(code.zeros()) for _ in weights] for _ in inputs]

    def add_products(k: Value) -> None:
        vectors = [column.at(k).load(lanes) for column in weights]
        for x, row_totals in zip(inputs, totals):
            factor = x.at(k).load(lanes)
            for vector, total in zip(vectors, row_totals):
                total.value = vector.fma(factor, total.value)

    for k in code.loop(0, lines, line):
        if isinstance(ahead, Prefetcher):
            ahead.step()
        else:
            for stream in weights:
                stream.at(k).at(ahead).prefetch()
        for at in range(0, line, lanes):
            add_products(k + at)
    for k in code.loop(lines, whole, lanes):
        add_products(k)
    results = [Variable(shuffles.sums([total.value for total in row])) for row in totals]
    for k in code.loop(whole, k_size):
        vector = args.weights.at(k).gather(starts)
        for x, result in zip(inputs, results):
            result.value = vector.fma(x.at(k).load(), result.value)
    for row, result in zip(rows, results):
        args.out.at(row * args.out_pitch).scatter(columns, result.value)


def transposed_gemm(code: Code, dtype: str) -> None:
    """Over `weights[start + k * stride + column]`, and adding to what is in `out`."""
    args = Gemm.declare(code, dtype)
    lanes, width = code.lanes, _panel_width(code)

    def pack(column: Value, first: Value, count: Value, place: Pointer) -> None:
        weights = args.weights.at(args.start + first * args.stride + column)
        left = args.columns - column
        with code.when(left >= lanes):
            for k in code.loop(0, count):
                place.at(k * width).store(weights.at(k * args.stride).load(lanes))
        with code.when(left < lanes):
            offsets = [(left - 1).at_most(lane) for lane in range(lanes)]
            for k in code.loop(0, count):
                place.at(k * width).store(weights.at(k * args.stride).gather(offsets))

    _by_panels(code, args, pack, adds=True)


def from_panel_start(args: Gemm) -> tuple[Gemm, Value]:
    """A product over quantised weights, widened back to a panel's first row; and that panel."""
    panel, lane = divmod(args.start // args.k_size, args.k_size.code.lanes)
    return args._replace(columns=args.columns + lane, out=args.out.at(-lane)), panel


def decoding_gemm(code: Code, dtype: str) -> None:
    """Over quantised weights, with nothing rounded."""
    args, first_panel = from_panel_start(Gemm.declare(code, "i8"))
    width = _panel_width(code)

    def pack(column: Value, first: Value, count: Value, place: Pointer) -> None:
        panel = Panel(args.weights, dtype, args.k_size, first_panel + column // code.lanes)
        for k in code.loop(0, count, GROUP):
            group = panel.group((first + k) // GROUP)
            for at in range(GROUP):
                word, byte = divmod(at, 4)
                quants = (group.words[word] >> 8 * byte) & 255
                place.at((k + at) * width).store(weight(group, dtype, word, quants))

    if not FORMATS[dtype].is_fp8:
        return _by_panels(code, args, pack)
    with code.when(args.rows <= FP8_ROWS):
        _fp8_matvecs(code, args, dtype, first_panel)
    with code.when(args.rows > FP8_ROWS):
        _by_panels(code, args, pack)


def _fp8_matvecs(code: Code, args: Gemm, dtype: str, first_panel: Value) -> None:
    """Bytes are widened in the order in which they lie, so a column has four sums side by side."""
    lanes, count = code.lanes, 4 * code.lanes
    for column in code.loop(0, args.columns, lanes):
        panel = Panel(args.weights, dtype, args.k_size, first_panel + column // lanes)
        for row in code.loop(0, args.rows):
            x, total = args.x.at(row * args.x_pitch), Variable(code.zeros(count))
            for k in code.loop(0, args.k_size, GROUP):
                group, sums = panel.group(k // GROUP), code.zeros(count)
                for at, word in enumerate(group.words):
                    factors = x.at(k + 4 * at).load(4).shuffle(n % 4 for n in range(count))
                    sums = fp8_values(word.view("i8")).fma(factors, sums)
                scales = (group.scales[0] * FP8_GAIN).shuffle(n // 4 for n in range(count))
                total.value = sums.fma(scales, total.value)
            a, b, c, d = (total.value.shuffle(range(at, count, 4)) for at in range(4))
            args.out.at(row * args.out_pitch + column).store(a + b + (c + d))
