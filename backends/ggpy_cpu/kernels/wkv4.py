"""RWKV_WKV4. An item is some channels of one sequence, through all its tokens."""

from ggpy import Span
from ggpy.graph.ops.recurrence import EMPTY_MAXIMUM
from ggpy_cpu.kernels.evaluate import columns_between
from ggpy_cpu.launch import Call, Fields, Launch
from ggpy_cpu.native import native
from ggpy_cpu.target import Target
from ggpy_cpu.vector.code import Code, Pointer
from ggpy_cpu.vector.functions import exp
from ggpy_cpu.vector.values import Value

CHANNELS = 128


def launch(span: Span, target: Target) -> Launch:
    (node, new_state), operands = span.nodes, span.node.operands
    sequences, tokens, width = node.shape
    buffers = {name: x.base for name, x in operands.items()} | {"out": node, "state": new_state}
    fields: Fields = {**buffers, "tokens": tokens, "pool": new_state.shape[0]}
    indices = [name for name in ("slots", "lengths") if name in operands]
    items = sequences * -(-width // CHANNELS)
    return Launch([[Call(native(target, _wkv4, width, indices), fields, items, 64 * node.size)]])


def _wkv4(code: Code, width: int, indices: list[str]) -> None:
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
                    out.store(_step([state.at(column + n * width) for n in range(3)], k, v, tf, td))


def _step(state: list[Pointer], k: Value, v: Value, tf: Value, td: Value) -> Value:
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
