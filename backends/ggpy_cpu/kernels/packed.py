"""How quantised consts lie in memory, and reading them there.

Rows are stored in panels, one row to each lane of a vector, so that a matmul needs no sum across
lanes. A panel holds block after block, a block its fields in GGUF's order, and a field its words
(or its one or two bytes), each for all the panel's rows side by side. Rows of zeros fill the last
panel.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ggpy.graph.dtypes import QUANTISED
from ggpy.quant.codebooks import Codebook
from ggpy.quant.decoders import EACH_BYTE, FORMATS, GROUP, Group
from ggpy_cpu.kernels.vector import bytewise, halves
from ggpy_cpu.kernels.vector.code import Code, Index, Pointer, Variable
from ggpy_cpu.kernels.vector.values import Value

FP8_GAIN = 256.0


def _fields(dtype: str) -> Iterator[tuple[str, int, int]]:
    """The name, start and size of each, in bytes of one row."""
    start = 0
    for name, size in FORMATS[dtype].fields.items():
        yield name, start, size
        start += size


def repack(code: Code, dtype: str) -> None:
    first, last = code.items()
    blocks, nbytes = code.field("blocks"), QUANTISED[dtype].nbytes
    for row in code.loop(first * code.lanes, (last * code.lanes).at_most(code.field("rows"))):
        panel, lane = divmod(row, code.lanes)
        for block in code.loop(0, blocks):
            source = code.buffer("source", "i8").at((row * blocks + block) * nbytes)
            place = (panel * blocks + block) * (nbytes * code.lanes)
            destination = code.buffer("destination", "i8").at(place)
            for _, start, size in _fields(dtype):
                unit = f"i{8 * min(size, 4)}"
                for at in range(start, start + size, 4):
                    word = source.at(at).cast(unit).load()
                    destination.at(at * code.lanes).cast(unit).at(lane).store(word)


class Panel:
    """The `Reader` of a panel's blocks: of all its rows as vectors, or of one as scalars."""

    can_permute = False

    def __init__(
        self, weights: Pointer, dtype: str, k_size: Value, number: Value, lane: Value | None = None
    ) -> None:
        self._code = k_size.code
        self._dtype = dtype
        self._lane = lane
        self._fields = {name: (start, size) for name, start, size in _fields(dtype)}
        self.block_bytes = QUANTISED[dtype].nbytes * self._code.lanes
        self.group_bytes = self.block_bytes // FORMATS[dtype].groups
        nbytes = k_size // QUANTISED[dtype].values * self.block_bytes
        self._start = self.block = weights.cast("i8").at(number * nbytes)

    def seek(self, block: Value) -> None:
        self.block = self._start.at(block * self.block_bytes)

    def group(self, number: Value) -> Group:
        """The row's group of this number, whichever block it is in."""
        form = FORMATS[self._dtype]
        self.seek(number // form.groups)
        return form.decode(self, (number % form.groups).to("i32"))

    def bytes_of(self, group: Value) -> Pointer:
        """Where a block starts, given the number of its first group."""
        return self._start.at(group * self.group_bytes)

    def _read(self, field: str, dtype: str, at: Index = 0) -> Value:
        lanes = self._code.lanes
        place = self.block.at(self._fields[field][0] * lanes).cast(dtype).at(at * lanes)
        return place.load(lanes) if self._lane is None else place.at(self._lane).load()

    def words(self, field: str, start: Index, count: int) -> list[Value]:
        return [self._read(field, "i32", start + at) for at in range(count)]

    def integer(self, field: str) -> Value:
        return self._read(field, f"i{8 * self._fields[field][1]}").to("i32", signed=False)

    def half(self, field: str) -> Value:
        return self._read(field, "f16")

    def real(self, word: Value) -> Value:
        return word.to("float")

    def from_bits(self, word: Value) -> Value:
        return word.view("float")

    def look_up(self, word: Value, table: Sequence[int]) -> Value:
        found = bytewise.look_up(word, table)
        return found if word.lanes else found[0]

    def from_half(self, word: Value) -> Value:
        return halves.widened(word.to("i16"), "f16")

    def entry(self, codebook: Codebook, index: Value, start: int = 0) -> list[Value]:
        words = codebook.words
        if words.shape[1] == 1:
            return [self._code.gather(codebook.name, words.tobytes(), index + start)]
        # A gather is slow, so one word holds the codes of both, as in a folded codebook.
        values, places = np.unique(words.view(np.uint8), return_inverse=True)
        codes = places.astype(np.uint8).reshape(len(words), 2, 4)
        table = (codes[:, 0] | codes[:, 1] << 4).tobytes()
        both, palette = (
            self._code.gather(codebook.name, table, index + start),
            np.resize(values, 16),
        )
        return [self.look_up((both >> at) & 15 * EACH_BYTE, palette.tolist()) for at in (0, 4)]


def fp8_values(quants: Value) -> Value:
    """With one more bit of exponent, an E4M3 is an f16 of its value over `FP8_GAIN`."""
    return halves.widened(quants.to("i16") << 7 & ~0x4000, "f16")


def weight(group: Group, dtype: str, word: int, quants: Value) -> Value:
    """The f32 values of quants that come from this word of the group."""
    part = word * len(group.scales) // len(group.words)
    if FORMATS[dtype].is_fp8:
        return fp8_values(quants.to("i8")) * (group.scales[part] * FP8_GAIN)
    scaled = (quants - FORMATS[dtype].zero).to("float") * group.scales[part]
    return scaled + group.biases[part] if group.biases else scaled


def expand(code: Code, dtype: str) -> None:
    """`expand(table, k_size, start, count, out)` decodes elements, counted in the const's order."""
    table = Pointer(code.parameter("ptr"), "i8")
    k_size, start, count = (code.parameter() for _ in range(3))
    out = Pointer(code.parameter("ptr"), "f32")
    values = Pointer(code.on_stack(f"[{GROUP} x float]"), "f32")
    done = Variable(code.index(0))
    with code.repeat(lambda: done.value < count):
        row, column = divmod(start + done.value, k_size)
        group = Panel(table, dtype, k_size, *divmod(row, code.lanes)).group(column // GROUP)
        for at, word in enumerate(group.words):
            quants = word.view("i8").to("i32", signed=False)
            values.at(4 * at).store(weight(group, dtype, at, quants))
        skipped = column % GROUP
        taken = (GROUP - skipped).at_most(count - done.value)
        for offset in code.loop(0, taken):
            out.at(done.value + offset).store(values.at(skipped + offset).load())
        done.value += taken
