"""Kernels for the ops in which each result depends on the one before."""

from collections.abc import Iterator

from ggpy.graph.ops.recurrence import EMPTY_MAXIMUM
from ggpy_cpu.kernels.ragged import Item
from ggpy_cpu.kernels.row_program import columns_between
from ggpy_cpu.kernels.vector import functions, shuffles
from ggpy_cpu.kernels.vector.code import Code, Index, Pointer, Variable
from ggpy_cpu.kernels.vector.values import Value

SOLVED_TOGETHER = 64
"""How many columns of one system make an item."""
WKV4_CHANNELS = 128


def cumsum(code: Code) -> None:
    for row in code.loop(*code.items()):
        total, width = Variable(code.constant(0, "double")), code.field("width")
        for at in code.loop(row * width, (row + 1) * width):
            total.value += code.buffer("x", "f32").at(at).load().to("double")
            code.buffer("out", "f32").at(at).store(total.value.to("float"))


def _columns(code: Code, width: Index, start: Value, count: int) -> Iterator[tuple[Value, int]]:
    """If the width is not fixed, the columns past the last whole vector come one by one."""
    if not isinstance(width, Value):
        yield from columns_between(code, width, start, start + count)()
        return
    stop = (start + count).at_most(width)
    whole = stop - stop % code.lanes
    yield from ((column, code.lanes) for column in code.loop(start, whole, code.lanes))
    yield from ((column, 1) for column in code.loop(whole, stop))


def solve_tri(code: Code, fixed_width: int | None) -> None:
    items, width = code.items(), fixed_width or code.field("width")
    for item in code.loop(*items):
        matrix, part = divmod(item, (width + SOLVED_TOGETHER - 1) // SOLVED_TOGETHER)
        size, start = code.field("size"), part * SOLVED_TOGETHER
        b, x = (code.buffer(name, "f32").at(matrix * size * width) for name in "bx")
        for row in code.loop(0, size):
            a = code.buffer("a", "f32").at((matrix * size + row) * size)
            for column, lanes in _columns(code, width, start, SOLVED_TOGETHER):
                rest = Variable(b.at(row * width + column).load(lanes))
                for known in code.loop(0, row):
                    solved = x.at(known * width + column).load(lanes)
                    rest.value = solved.fma(-a.at(known).load(), rest.value)
                x.at(row * width + column).store(rest.value / a.at(row).load())


def _softplus(x: Value) -> Value:
    small = functions.exp(-abs(x))
    rounded = (small + 1.0) - 1.0  # the ratio to this undoes the rounding of the sum
    logarithm = (rounded > 0.0).select(functions.log(small + 1.0) * (small / rounded), small)
    return x.at_least(0.0) + logarithm


def _item(code: Code, number: Value, parts: Index, given: list[str]) -> tuple[Item, Value, Value]:
    """An item, with its sequence's slot and real length."""
    tokens = code.field("tokens")
    if "offsets" in given:
        item = Item.ragged(number, code.field("sequences"), code.buffer("offsets", "i32"), tokens)
    else:
        item = Item.padded(number, parts, tokens)

    def read(name: str, default: Value) -> Value:
        if name not in given:
            return default
        return code.buffer(name, "i32").at(item.sequence).load().to("i64")

    slot = read("slots", item.sequence).at_least(0).at_most(code.field("pool") - 1)
    return item, slot, read("lengths", item.tokens)


def ssm_scan(code: Code, width: int, rates: int, indices: list[str]) -> None:
    """An item is one head of one sequence. Each head has `rates` values of A: one, or `width`."""
    items, decays = code.items(), code.scratch(width)
    heads, size, groups = map(code.field, ("heads", "size", "groups"))
    for number in code.loop(*items):
        (_, head, start, tokens), slot, length = _item(code, number, heads, indices)
        state = code.buffer("state", "f32").at((slot * heads + head) * size * width)
        rate = code.buffer("A", "f32").at(head * rates)
        for token in code.loop(0, tokens):
            position, live = start + token, token < length
            x, out = (
                code.buffer(n, "f32").at((position * heads + head) * size) for n in ("x", "out")
            )
            group = position * groups + head // (heads // groups)
            write, read = (code.buffer(name, "f32").at(group * width) for name in "BC")
            duration = _softplus(code.buffer("dt", "f32").at(position * heads + head).load())
            for at, lanes in code.static_blocks(width, code.lanes):
                own = rate.load() if rates == 1 else rate.at(at).load(lanes)
                decays.at(at).store(functions.exp(own * duration).spread(lanes))
            for row in code.loop(0, size):
                total, amount = Variable(code.zeros()), x.at(row).load() * duration
                with code.when(live):
                    for at, lanes in code.static_blocks(width, code.lanes):
                        place, written = state.at(row * width + at), write.at(at).load(lanes)
                        new = place.load(lanes).fma(decays.at(at).load(lanes), written * amount)
                        place.store(new)
                        total.value += (new * read.at(at).load(lanes)).padded(code.lanes)
                out.at(row).store(shuffles.reduced(total.value))


def wkv4(code: Code, fixed_width: int | None, indices: list[str]) -> None:
    """An item is some channels of one sequence, through all its tokens."""
    items, width = code.items(), fixed_width or code.field("width")
    parts = (width + WKV4_CHANNELS - 1) // WKV4_CHANNELS
    for number in code.loop(*items):
        (_, part, start, tokens), slot, length = _item(code, number, parts, indices)
        state = code.buffer("state", "f32").at(slot * 3 * width)
        for token in code.loop(0, tokens):
            row, live = (start + token) * width, token < length
            for column, lanes in _columns(code, width, part * WKV4_CHANNELS, WKV4_CHANNELS):
                out = code.buffer("out", "f32").at(row + column)
                out.store(code.zeros(lanes))
                with code.when(live):
                    k, v = (code.buffer(n, "f32").at(row + column).load(lanes) for n in "kv")
                    tf, td = (code.buffer(n, "f32").at(column).load(lanes) for n in ("tf", "td"))
                    places = [state.at(column + n * width) for n in range(3)]
                    out.store(_average(places, k, v, tf, td))


def _average(state: list[Pointer], k: Value, v: Value, tf: Value, td: Value) -> Value:
    total, weight, peak = (place.load(k.lanes) for place in state)
    peak = (abs(weight) <= 0.0).select(EMPTY_MAXIMUM, peak)

    def merged(old: Value, new: Value) -> list[Value]:
        top = new.at_least(old)
        kept, added = functions.exp(old - top), functions.exp(new - top)
        return [kept.fma(total, added * v), kept.fma(weight, added), top]

    for place, value in zip(state, merged(peak + td, k)):
        place.store(value)
    numerator, denominator, _ = merged(peak, tf + k)
    return numerator / denominator
