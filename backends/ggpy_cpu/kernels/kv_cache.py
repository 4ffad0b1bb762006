"""How attention reads one head's keys or values, a block at a time: in place, or through pages."""

from collections.abc import Iterator, Mapping

from ggpy_cpu.kernels.vector.code import CACHE_LINE, Code, Index, Pointer, Variable
from ggpy_cpu.kernels.vector.values import Value

BLOCK_KEYS = 256


def operand(code: Code, dtypes: Mapping[str, str], name: str, *indices: Index) -> Pointer:
    offset = code.field(f"{name}_offset")
    for axis, index in enumerate(indices):
        offset += code.field(f"{name}_stride{axis}") * index
    return code.buffer(name, dtypes[name]).at(offset)


class Rows:
    """Rows that lie one stride apart. After `select`, keys count from the block's first."""

    def __init__(self, start: Pointer, stride: Value) -> None:
        self.start = self.block = start
        self.stride = stride

    def select(self, first: Value, count: Value, together: Value) -> None:
        """With `together`, the block must be one run."""
        self.block = self.start.at(first * self.stride)

    def at(self, key: Index) -> Pointer:
        return self.block.at(self.stride * key)

    def runs(self, start: Value, stop: Value) -> Iterator[tuple[Value, Pointer, Value]]:
        """The first key, the address and the length of each run of rows that are a stride apart."""
        yield start, self.at(start), stop - start


class PagedRows(Rows):
    """Floats are read where they lie, unless a GEMM needs scattered pages together.

    Then they are copied to a staging buffer. Q8 is always decoded to it.
    """

    def __init__(
        self,
        code: Code,
        dtypes: Mapping[str, str],
        name: str,
        sequence: Value,
        head: Value,
        size: int,
        page_size: int,
        q8_block: int,
    ) -> None:
        super().__init__(operand(code, dtypes, name, 0, head), code.field(f"{name}_stride2"))
        self.code, self.name, self.size = code, name, size
        self.page_size, self.q8_block = page_size, q8_block
        self.table = operand(code, dtypes, "pages", sequence)
        self.places = code.scratch(2 * BLOCK_KEYS).cast("i64")  # of each row, from `block`
        self.staged = code.scratch(BLOCK_KEYS * size)
        if q8_block:
            self.scales = operand(code, dtypes, f"{name}_scales", 0, head)
            self.block, self.stride = self.staged, code.index(size)

    def _each_row(self, first: Value, count: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Its key in the block, its page, and its row in that."""
        code, size = self.code, self.page_size
        for column in code.loop(first // size, (first + count + (size - 1)) // size):
            page = self.table.at(column * code.field("pages_stride1")).load().to("i64")
            page = page.at_least(0).at_most(code.field("pool") - 1)
            start = column * size - first
            for key in code.loop(start.at_least(0), (start + size).at_most(count)):
                yield key, page, key - start

    def _place(self, name: str, page: Value, row: Value) -> Value:
        return page * self.code.field(f"{name}_stride0") + row * self.code.field(f"{name}_stride2")

    def _prefetch(self, row: Pointer, nbytes: int) -> None:
        """The processor cannot foresee the next page."""
        for line in range(0, nbytes, CACHE_LINE):
            row.cast("i8").at(line).prefetch(near=False)

    def select(self, first: Value, count: Value, together: Value) -> None:
        code, stride = self.code, self.code.field(f"{self.name}_stride2")
        if self.q8_block:
            return self._decode(first, count)
        self.first = first
        for key, page, row in self._each_row(first, count):
            self.places.at(key).store(place := self._place(self.name, page, row))
            self._prefetch(self.start.at(place), self.size * self.start.itemsize)
        scattered = Variable(code.constant(0, "i1"))
        for key in code.loop(0, together.select(count, 0)):
            scattered.value |= ~(self.places.at(key).load() - key * stride).equals(
                self.places.load()
            )
        is_staged, staged = scattered.value, self.staged.cast(self.start.dtype)
        with code.when(is_staged):
            for key in code.loop(0, count):
                source = self.start.at(self.places.at(key).load())
                staged.at(key * self.size).copy(source, code.index(self.size))
                self.places.at(key).store(key * self.size)
        self.block = Pointer(is_staged.select(staged.address, self.start.address), staged.dtype)
        self.stride = is_staged.select(self.size, stride)

    def _decode(self, first: Value, count: Value) -> None:
        code, lanes = self.code, min(self.q8_block, self.code.lanes)
        for _, page, row in self._each_row(first, count):
            self._prefetch(self.start.at(self._place(self.name, page, row)), self.size)
        for key, page, row in self._each_row(first, count):
            quants = self.start.at(self._place(self.name, page, row)).cast("i8")
            scales = self.scales.at(self._place(f"{self.name}_scales", page, row))
            for block in code.loop(0, self.size // self.q8_block):
                scale = scales.at(block).load()
                for at in (block * self.q8_block + x for x in range(0, self.q8_block, lanes)):
                    self.at(key).at(at).store(quants.at(at).load(lanes).to("float") * scale)

    def at(self, key: Index) -> Pointer:
        return super().at(key) if self.q8_block else self.block.at(self.places.at(key).load())

    def runs(self, start: Value, stop: Value) -> Iterator[tuple[Value, Pointer, Value]]:
        if self.q8_block:
            yield from super().runs(start, stop)
            return
        end = Variable(start)

        def goes_on() -> Value:
            here, before = (self.places.at(x.at_most(stop - 1)) for x in (end.value, end.value - 1))
            return (end.value < stop) & (here.load() - before.load()).equals(self.stride)

        with self.code.repeat(lambda: end.value < stop):
            key = end.value
            end.value = key + self.page_size - (self.first + key) % self.page_size
            with self.code.repeat(goes_on):
                end.value += self.page_size
            yield key, self.at(key), end.value.at_most(stop) - key
