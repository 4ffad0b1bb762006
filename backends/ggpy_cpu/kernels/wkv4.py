"""RWKV_WKV4. An item is some channels of one sequence, through all its tokens."""

from ggpy.graph.ops.recurrence import EMPTY_MAXIMUM
from ggpy_cpu.kernels.row_program import columns_between
from ggpy_cpu.kernels.vector.code import Code, Pointer
from ggpy_cpu.kernels.vector.functions import exp
from ggpy_cpu.kernels.vector.values import Value

CHANNELS = 128


def wkv4(code: Code, width: int, indices: list[str]) -> None:
    for item in code.loop(*code.items()):
        (sequence, part), tokens = divmod(item, -(-width // CHANNELS)), code.field("tokens")
        found = {name: code.buffer(name, "i32").at(sequence).load().to("i64") for name in indices}
        slot = found.get("slots", sequence).at_least(0).at_most(code.field("pool") - 1)
        state = code.buffer("state", "f32").at(slot * 3 * width)
        columns = columns_between(code, width, part * CHANNELS, (part + 1) * CHANNELS)
        for token in code.loop(0, tokens):
            row, live = (sequence * tokens + token) * width, token < found.get("lengths", tokens)
            for column, lanes in columns():
                out = code.buffer("out", "f32").at(row + column)
                out.store(code.zeros(lanes))
                with code.when(live):
                    k, v = (code.buffer(n, "f32").at(row + column).load(lanes) for n in "kv")
                    tf, td = (code.buffer(n, "f32").at(column).load(lanes) for n in ("tf", "td"))
                    out.store(
                        _update([state.at(column + n * width) for n in range(3)], k, v, tf, td)
                    )


def _update(state: list[Pointer], k: Value, v: Value, tf: Value, td: Value) -> Value:
    total, weight, peak = (place.load(k.lanes) for place in state)
    peak = (abs(weight) <= 0.0).select(EMPTY_MAXIMUM, peak)

    def merged(old: Value, new: Value) -> list[Value]:
        top = new.at_least(old)
        kept, added = exp(old - top), exp(new - top)
        return [kept.fma(total, added * v), kept.fma(weight, added), top]

    for place, value in zip(state, merged(peak + td, k)):
        place.store(value)
    numerator, denominator, _ = merged(peak, tf + k)
    return numerator / denominator
