"""ARGSORT and TOP_K. An item is a row, and each kernel writes its first `count` places.

A value's rank and its index make one 64-bit key. No two keys are equal, so equal values keep their
order. A call uses the workspace of its first row for all its rows, as that stays in the cache.
"""

from ggpy_cpu.kernels.vector.code import Code, Index, Pointer, Variable
from ggpy_cpu.kernels.vector.values import Value

SHORT_VECTORS = 8
"""In a row of up to so many vectors, comparing all pairs costs less than a radix sort."""
_NAN_RANK = 0x7F800001  # just past infinity's
_DIGITS, _BUCKETS = 4, 256


def _rank(value: Value, descending: bool) -> Value:
    """An i32 that rises in the wanted order."""
    value = value.to("float")
    size = abs(value).view("i32")
    rank = (value > 0.0 if descending else value < 0.0).select(-size, size)
    return value.equals(value).select(rank, _NAN_RANK)


def _key(value: Value, index: Value, descending: bool) -> Value:
    return _rank(value, descending).to("i64") << 32 | index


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


def heap_select(code: Code, dtype: str, descending: bool) -> None:
    """For a small share of each row. The workspace has `count` keys for a row."""
    first, last = code.items()
    for row in code.loop(first, last):
        width, count, root = code.field("width"), code.field("count"), code.index(0)
        x = code.buffer("x", dtype).at(row * width)
        heap = code.buffer("keys", "i64").at(first * count)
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


def sort(code: Code, dtype: str, descending: bool) -> None:
    """Orders whole rows. The workspace has twice `width` keys for a row."""
    first, last = code.items()
    width, count = code.field("width"), code.field("count")
    keys = code.buffer("keys", "i64").at(2 * first * width)
    for row in code.loop(first, last):
        x, out = code.buffer("x", dtype).at(row * width), code.buffer("out", "i32").at(row * count)
        is_short = width <= SHORT_VECTORS * code.lanes
        with code.when(is_short):
            out.copy(_by_counting(code, x, width, descending), count)
        with code.when(~is_short):
            ordered = _by_radix(code, x, width, descending, keys)
            for at in code.loop(0, count):
                out.at(at).store(ordered.at(at).load().to("i32"))


def _by_counting(code: Code, x: Pointer, width: Value, descending: bool) -> Pointer:
    """The indices in order. A value's place is the number of values that precede it."""
    lanes = code.lanes
    ranks, places, order = (code.scratch(SHORT_VECTORS * lanes).cast("i32") for _ in range(3))
    for at in code.loop(0, width):
        ranks.at(at).store(_rank(x.at(at).load(), descending))
    for start in code.loop(0, width, lanes):
        own, indices = ranks.at(start).load(lanes), code.counting(lanes) + start.to("i32")
        preceding = Variable(own.like(0))
        for other in code.loop(0, width):
            limit = (indices > other.to("i32")).select(own + 1, own)
            preceding.value += (limit > ranks.at(other).load()).to("i32")
        places.at(start).store(preceding.value)
    for at in code.loop(0, width):
        order.at(places.at(at).load()).store(at.to("i32"))
    return order


def counts_to_starts(code: Code, buckets: Pointer, count: Index) -> None:
    """The middle step of a counting sort: each bucket's size becomes its first place."""
    total = Variable(code.constant(0, buckets.dtype))
    for at in code.loop(0, count):
        size = buckets.at(at).load()
        buckets.at(at).store(total.value)
        total.value += size


def _by_radix(code: Code, x: Pointer, width: Value, descending: bool, keys: Pointer) -> Pointer:
    """The keys in order: a counting sort by each byte of the rank in which they differ."""
    buckets = code.scratch(_DIGITS * _BUCKETS).cast("i32")

    def bucket(key: Value, digit: int) -> Pointer:
        byte = ((key ^ (1 << 63)) >> (32 + 8 * digit)) % _BUCKETS  # negative ranks come first
        return buckets.at(byte + digit * _BUCKETS)

    for at in code.loop(0, _DIGITS * _BUCKETS, code.lanes):
        buckets.at(at).store(code.constant(0, "i32", code.lanes))
    for at in code.loop(0, width):
        keys.at(at).store(key := _key(x.at(at).load(), at, descending))
        for place in (bucket(key, digit) for digit in range(_DIGITS)):
            place.store(place.load() + 1)
    start = Variable(code.index(0))
    for digit in range(_DIGITS):
        source, destination = keys.at(start.value), keys.at(width - start.value)
        with code.when(bucket(source.load(), digit).load().to("i64") < width):
            counts_to_starts(code, buckets.at(digit * _BUCKETS), _BUCKETS)
            for at in code.loop(0, width):
                place = bucket(key := source.at(at).load(), digit)
                filled = place.load()
                place.store(filled + 1)
                destination.at(filled).store(key)
            start.value = width - start.value
    return keys.at(start.value)
