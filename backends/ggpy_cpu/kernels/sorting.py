"""ARGSORT and TOP_K. An item is a row, whose first `count` places are found with a heap.

A value and its index make one 64-bit key. No two keys are equal, so equal values keep their order.
"""

from ggpy_cpu.kernels.vector.code import Code, Pointer, Variable
from ggpy_cpu.kernels.vector.values import Value

_LAST = 2**31 - 1


def _key(value: Value, index: Value, descending: bool) -> Value:
    value = value.to("float")
    size = abs(value).view("i32")
    rank = (value > 0.0 if descending else value < 0.0).select(-size, size)
    return value.equals(value).select(rank, _LAST).to("i64") << 32 | index


def _sift_down(code: Code, heap: Pointer, count: Value, start: Value, key: Value) -> None:
    """Fill the hole at `start`, moving it down until `key` may stand in it."""
    hole, child = Variable(start), Variable(start * 2 + 1)
    with code.repeat(lambda: child.value < count):
        left, right = child.value, (child.value + 1).at_most(count - 1)
        larger = (heap.at(right).load() > heap.at(left).load()).select(right, left)
        child.value = count
        with code.when(heap.at(larger).load() > key):
            heap.at(hole.value).store(heap.at(larger).load())
            hole.value, child.value = larger, larger * 2 + 1
    heap.at(hole.value).store(key)


def heap_sort(code: Code, dtype: str, descending: bool) -> None:
    for row in code.loop(*code.items()):
        width, count, root = code.field("width"), code.field("count"), code.index(0)
        x = code.buffer("x", dtype).at(row * width)
        heap = code.buffer("heaps", "i64").at(row * count)
        for done in code.loop(0, count):
            at = count - 1 - done
            _sift_down(code, heap, count, at, _key(x.at(at).load(), at, descending))
        for at in code.loop(count, width):
            key = _key(x.at(at).load(), at, descending)
            with code.when(key < heap.load()):
                _sift_down(code, heap, count, root, key)
        for done in code.loop(0, count):
            at = count - 1 - done
            code.buffer("out", "i32").at(row * count + at).store(heap.load().to("i32"))
            _sift_down(code, heap, at, root, heap.at(at).load())
