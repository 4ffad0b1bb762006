"""One decoder for each quantised format, shared by every backend and kernel template.

A format is a list of fields, in GGUF's order. A backend may lay the fields out as it likes, and
supplies a `Reader` over one block. A decoder turns that into a group of 32 consecutive values.
It only does arithmetic on what the reader returns, so its "words" may be C expressions, vectors
with a row in each lane, or NumPy arrays.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

from ggpy.quant.codebooks import Codebook

GROUP = 32

Word = Any
"""An unsigned 32-bit integer with `& | ^ << >> + - *`, which mix with Python's integers."""
Real = Any
"""An f32 with `+ - *` and negation, which mix with Python's floats."""


class Reader(Protocol):
    can_permute: bool
    """Whether it is a `Permuter`, whose tables are picked from by nibbles, in one instruction."""

    def words(self, field: str, start: Word, count: int) -> Sequence[Word]:
        """Little-endian words of a field. `start` counts words, and is a multiple of `count`."""

    def integer(self, field: str) -> Word:
        """A field of one or two bytes."""

    def half(self, field: str) -> Real:
        """A field that is an f16."""

    def real(self, word: Word) -> Real:
        """A small integer as a float."""

    def from_bits(self, word: Word) -> Real: ...

    def from_half(self, word: Word) -> Real:
        """The f16 with these 16 bits."""

    def look_up(self, word: Word, table: Sequence[int]) -> Word:
        """Each byte, which is below 16, replaced by that entry of the table."""

    def entry(self, codebook: Codebook, index: Word, start: int = 0) -> Sequence[Word]:
        """The one or two words of row `start + index` of a codebook. A format has at most one."""


class Permuter(Reader, Protocol):
    def permuted(self, word: Word, table: Sequence[int]) -> Word:
        """Four of the table's eight bytes, which the word's lowest four nibbles pick."""

    def look_up_nibbles(self, word: Word, table: Sequence[int]) -> Sequence[Word]:
        """`look_up` of the bytes' low halves, and of their high halves."""


class Group(NamedTuple):
    """Value `i` is `scale * (q - zero) + bias`, where `q` is unsigned byte `i` of the words.

    There is one scale for the group, or one for each half; likewise biases, or none. In a format
    that `is_fp8`, the byte is an E4M3 float in place of `q - zero`.
    """

    words: Sequence[Word]
    scales: Sequence[Real]
    biases: Sequence[Real] = ()


class Format(NamedTuple):
    """`decode(reader, g)` gives group `g` of a block; `g` is a Python integer or a word."""

    fields: dict[str, int]  # bytes: 1, 2, or a multiple of 4
    decode: Callable[[Reader, Word], Group]
    zero: int
    levels: int  # every q is below this
    groups: int  # in a block
    is_fp8: bool = False
    in_gguf: bool = True  # or else only safetensors have such weights, in a layout of their own

    @property
    def nbytes(self) -> int:
        """The size of a block."""
        return sum(self.fields.values())


FORMATS: dict[str, Format] = {}

Decoder = Callable[[Reader, Word], Group]


def _format(zero: int, levels: int, groups: int = 1, **fields: int) -> Callable[[Decoder], Decoder]:
    def declare(decode: Decoder) -> Decoder:
        FORMATS[decode.__name__] = Format(fields, decode, zero, levels, groups)
        return decode

    return declare


EACH_BYTE = 0x01010101
_SPREAD = 0x00204081  # a factor that puts bit `i` of up to seven at the bottom of byte `i`


def _bits(words: Sequence[Word], shift: Word, count: int) -> list[Word]:
    """`count` bits of every byte."""
    return [(word >> shift) & ((1 << count) - 1) * EACH_BYTE for word in words]


def _nibbles(block: Reader, start: Word = 0) -> list[Word]:
    """Sixteen bytes: their low halves, and then their high halves."""
    words = block.words("quants", start, 4)
    return _bits(words, 0, 4) + _bits(words, 4, 4)


def _joined(low: Sequence[Word], high: Sequence[Word], shift: int) -> list[Word]:
    return [a | (b << shift) for a, b in zip(low, high)]


def _spread(bits: Word, count: int = 32) -> list[Word]:
    """Each bit in a byte of its own."""
    return [((bits >> at) & 15) * _SPREAD & EACH_BYTE for at in range(0, count, 4)]


def _fifth_bits(block: Reader) -> list[Word]:
    return _spread(block.words("high", 0, 1)[0])


def _share(block: Reader, field: str, group: Word, bits: int) -> Word:
    """A word that starts with the group's 4, 8 or 16 bits of a field."""
    sharing = 32 // bits
    (word,) = block.words(field, group >> sharing.bit_length() - 1, 1)
    return word >> (group & sharing - 1) * bits


def _scale_pair(block: Reader, group: Word) -> list[Word]:
    """The two bytes that a group has in a field of sixteen."""
    pair = _share(block, "scales", group, 16)
    return [pair & 255, (pair >> 8) & 255]


@_format(zero=8, levels=16, d=2, quants=16)
def q4_0(block: Reader, group: Word) -> Group:
    return Group(_nibbles(block), [block.half("d")])


@_format(zero=0, levels=16, d=2, m=2, quants=16)
def q4_1(block: Reader, group: Word) -> Group:
    return Group(_nibbles(block), [block.half("d")], [block.half("m")])


@_format(zero=16, levels=32, d=2, high=4, quants=16)
def q5_0(block: Reader, group: Word) -> Group:
    return Group(_joined(_nibbles(block), _fifth_bits(block), 4), [block.half("d")])


@_format(zero=0, levels=32, d=2, m=2, high=4, quants=16)
def q5_1(block: Reader, group: Word) -> Group:
    words = _joined(_nibbles(block), _fifth_bits(block), 4)
    return Group(words, [block.half("d")], [block.half("m")])


@_format(zero=128, levels=256, d=2, quants=32)
def q8_0(block: Reader, group: Word) -> Group:
    return Group(
        [word ^ 128 * EACH_BYTE for word in block.words("quants", 0, 8)], [block.half("d")]
    )


def _two_bits(block: Reader, group: Word, field: str = "quants") -> list[Word]:
    return _bits(block.words(field, (group >> 2) * 8, 8), (group & 3) * 2, 2)


@_format(zero=0, levels=4, groups=8, scales=16, quants=64, d=2, m=2)
def q2_k(block: Reader, group: Word) -> Group:
    pair, d, m = _scale_pair(block, group), block.half("d"), block.half("m")
    scales = [d * block.real(byte & 15) for byte in pair]
    return Group(_two_bits(block, group), scales, [-(m * block.real(byte >> 4)) for byte in pair])


@_format(zero=4, levels=8, groups=8, high=32, quants=64, scales=12, d=2)
def q3_k(block: Reader, group: Word) -> Group:
    (low,), (high,) = block.words("scales", (group >> 1) & 1, 1), block.words("scales", 2, 1)
    low = low >> (group & 1) * 16 + (group >> 2) * 4
    high = high >> (group & 1) * 16 + (group >> 1) * 2
    six_bits = [((low >> at) & 15) | (((high >> at) & 3) << 4) for at in (0, 8)]
    words = _joined(_two_bits(block, group), _bits(block.words("high", 0, 8), group, 1), 2)
    d = block.half("d")
    return Group(words, [d * (block.real(scale) - 32.0) for scale in six_bits])


def _k_group(block: Reader, group: Word, words: Sequence[Word]) -> Group:
    """Six bits of scale and of minimum. The last four groups keep two of them in spare bits."""
    first, second, third = (block.words("scales", at, 1)[0] for at in range(3))
    byte, late = (group & 3) * 8, group >> 2

    def six_bits(own: Word, low: Word) -> Real:
        return block.real(((own >> byte + late * 2) & (late * 15 ^ 63)) | (low & late * 15))

    scale, minimum = six_bits(first, third >> byte), six_bits(second, third >> byte + 4)
    return Group(words, [block.half("d") * scale], [-(block.half("m") * minimum)])


def _k_nibbles(block: Reader, group: Word) -> list[Word]:
    return _bits(block.words("quants", (group >> 1) * 8, 8), (group & 1) * 4, 4)


@_format(zero=0, levels=16, groups=8, d=2, m=2, scales=12, quants=128)
def q4_k(block: Reader, group: Word) -> Group:
    return _k_group(block, group, _k_nibbles(block, group))


@_format(zero=0, levels=32, groups=8, d=2, m=2, scales=12, high=32, quants=128)
def q5_k(block: Reader, group: Word) -> Group:
    fifth = _bits(block.words("high", 0, 8), group, 1)
    return _k_group(block, group, _joined(_k_nibbles(block, group), fifth, 4))


@_format(zero=32, levels=64, groups=8, quants=128, high=64, scales=16, d=2)
def q6_k(block: Reader, group: Word) -> Group:
    low = block.words("quants", (group >> 2) * 16 + (group & 1) * 8, 8)
    words = _joined(_bits(low, (group & 2) * 2, 4), _two_bits(block, group, "high"), 4)
    d = block.half("d")
    return Group(words, [d * (block.real(x ^ 128) - 128.0) for x in _scale_pair(block, group)])


NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _coded(block: Reader, start: Word, values: Sequence[int], zero: int) -> list[Word]:
    table = [value + zero for value in values]
    if not block.can_permute:
        return [block.look_up(word, table) for word in _nibbles(block, start)]
    words = block.words("quants", start, 4)
    lows, highs = zip(*(cast(Permuter, block).look_up_nibbles(x, table) for x in words))
    return [*lows, *highs]


@_format(zero=128, levels=256, d=2, quants=16)
def iq4_nl(block: Reader, group: Word) -> Group:
    return Group(_coded(block, 0, NON_LINEAR, 128), [block.half("d")])


@_format(zero=128, levels=256, groups=8, d=2, high=2, scales=4, quants=128)
def iq4_xs(block: Reader, group: Word) -> Group:
    low, high = block.words("scales", 0, 1)[0] >> group * 4, block.integer("high") >> group * 2
    scale = block.half("d") * (block.real((low & 15) | ((high & 3) << 4)) - 32.0)
    return Group(_coded(block, group * 4, NON_LINEAR, 128), [scale])


@_format(zero=12, levels=25, exponent=1, quants=16)
def mxfp4(block: Reader, group: Word) -> Group:
    # 2 ** (exponent - 128) may be subnormal, so it is made as the product of two halves.
    exponent = block.integer("exponent")
    a, b = (block.from_bits((part + 63) << 23) for part in (exponent >> 1, (exponent + 1) >> 1))
    return Group(_coded(block, 0, _TWICE_FP4, 12), [a * b])


@_format(zero=12, levels=25, groups=2, scales=4, quants=32)
def nvfp4(block: Reader, group: Word) -> Group:
    words, pair = (
        _coded(block, group * 4, _TWICE_FP4, 12),
        block.words("scales", 0, 1)[0] >> group * 16,
    )

    def scale(byte: Word) -> Real:
        """Half of an E4M3 without its sign. The code of NaN stands for 0."""
        is_number = ((byte ^ 127) + 255) >> 8
        return block.from_half(((byte & 127) << 7) * is_number) * 128.0

    scales = [scale((pair >> at) & 255) for at in (0, 8)]
    return Group([words[at] for at in (0, 1, 4, 5, 2, 3, 6, 7)], scales)


@_format(zero=1, levels=3, groups=4, d=2, quants=16)
def q1_0(block: Reader, group: Word) -> Group:
    (bits,) = block.words("quants", group, 1)
    return Group([word << 1 for word in _spread(bits)], [block.half("d")])


@_format(zero=1, levels=4, groups=8, quants=64, d=2)
def tq2_0(block: Reader, group: Word) -> Group:
    return Group(_two_bits(block, group), [block.half("d")])


def _of_group(group: Word, values: Sequence[int]) -> Word:
    """One of eight bytes."""
    early, late = (int.from_bytes(bytes(values[at : at + 4]), "little") for at in (0, 4))
    return ((group >> 2) * (early ^ late) ^ early) >> (group & 3) * 8 & 255


def _trits(word: Word, power: Word) -> Word:
    """A byte is a fraction of 256 with five digits in base 3. `power` brings one to the front."""
    even, odd = ((x & 0x00FF00FF) * power & 0x00FF00FF for x in (word, word >> 8))
    return (even * 3 >> 8) & 0x00030003 | odd * 3 & 0x03000300


@_format(zero=1, levels=3, groups=8, quants=48, high=4, d=2)
def tq1_0(block: Reader, group: Word) -> Group:
    """Five groups take a digit each of 32 bytes, five halves of 16 more, and the last half four
    digits of `high`."""
    is_late, is_last = (group + 3) >> 3, (group + 1) >> 3
    first, second = (block.words("quants", x, 4) for x in (is_late * 8, is_late * 4 + 4))
    (high,), power = block.words("high", 0, 1), _of_group(group, (1, 3, 9, 27, 81, 1, 9, 81))
    words = [_trits(word, power) for word in first]
    power = _of_group(group, (1, 3, 9, 27, 81, 3, 27, 0))
    for at, word in enumerate(second):
        words.append(_trits(word ^ (word ^ high) * is_last, power + is_last * 3**at))
    return Group(words, [block.half("d")])


def _bytes(*words: Word) -> list[Word]:
    return [(word >> at) & 255 for word in words for at in (0, 8, 16, 24)]


def _with_parity(bits: Word) -> list[Word]:
    """Seven signs, each in a byte, and an eighth that makes the negative ones even in number."""
    spread = bits * _SPREAD
    first, rest = spread & EACH_BYTE, (spread >> 4) & EACH_BYTE
    return [first, rest | (first + rest) * EACH_BYTE & 0x01000000]


def _sevens(word: Word) -> list[Word]:
    return [(word >> at) & 127 for at in (0, 7, 14, 21)]


def _signed(
    block: Reader, codebook: Codebook, indices: Sequence[Word], signs: Sequence[Word]
) -> list[Word]:
    """The entries, mirrored about the codebook's zero by a code of signs for each eight values."""
    words = [word for index in indices for word in block.entry(codebook, index)]
    codes = (_with_parity(x) if codebook.sign_bits == 7 else _spread(x, 8) for x in signs)
    bits = [each for code in codes for each in code]
    return [(word ^ bit * (2 * codebook.zero - 1)) + bit for word, bit in zip(words, bits)]


def _iq2_words(
    block: Reader, codebook: Codebook, indices: Sequence[Word], signs: Sequence[Word]
) -> list[Word]:
    if not block.can_permute:
        return _signed(block, codebook, indices, signs)
    table, words = codebook._replace(layout="selectors"), []
    for index, code in zip(indices, signs):
        both = block.entry(table, index)[0] | block.entry(table, code, table.entries)[0]
        words += [cast(Permuter, block).permuted(x, table.palette) for x in (both, both >> 16)]
    return words


def _odd_scales(block: Reader, d: Real, unit: float, *steps: Word) -> list[Real]:
    return [d * (block.real(step) * (2 * unit) + unit) for step in steps]


def _iq2_scales(block: Reader, group: Word) -> list[Real]:
    both = _share(block, "scales", group, 8)
    return _odd_scales(block, block.half("d"), 0.125, both & 15, (both >> 4) & 15)


def _widened(low: Sequence[Word], high: Word, bits: int, apart: int) -> list[Word]:
    """Indices of a byte each, with more bits from `high`."""
    return [x | ((high >> at * apart) & (1 << bits) - 1) << 8 for at, x in enumerate(low)]


_IQ2_XXS, _IQ2_XS, _IQ3_XXS = (Codebook(name, 64) for name in ("IQ2_XXS", "IQ2_XS", "IQ3_XXS"))
_IQ2_S, _IQ3_S = Codebook("IQ2_S", 64, sign_bits=8), Codebook("IQ3_S", 16, sign_bits=8)
_IQ1 = Codebook("IQ1_S", 1, "folded")


@_format(zero=64, levels=108, groups=8, d=2, quants=64)
def iq2_xxs(block: Reader, group: Word) -> Group:
    indices, rest = block.words("quants", group * 2, 2)
    words = _iq2_words(block, _IQ2_XXS, _bytes(indices), _sevens(rest))
    return Group(words, _odd_scales(block, block.half("d"), 0.125, rest >> 28))


@_format(zero=64, levels=108, groups=8, d=2, quants=64, scales=8)
def iq2_xs(block: Reader, group: Word) -> Group:
    codes = [word >> at for word in block.words("quants", group * 2, 2) for at in (0, 16)]
    words = _iq2_words(block, _IQ2_XS, [x & 511 for x in codes], [(x >> 9) & 127 for x in codes])
    return Group(words, _iq2_scales(block, group))


@_format(zero=64, levels=108, groups=8, d=2, quants=32, signs=32, high=8, scales=8)
def iq2_s(block: Reader, group: Word) -> Group:
    low, high = _bytes(*block.words("quants", group, 1)), _share(block, "high", group, 8)
    signs = _bytes(*block.words("signs", group, 1))
    words = _iq2_words(block, _IQ2_S, _widened(low, high, 2, 2), signs)
    return Group(words, _iq2_scales(block, group))


@_format(zero=64, levels=127, groups=8, d=2, quants=64, scales=32)
def iq3_xxs(block: Reader, group: Word) -> Group:
    indices, (rest,) = _bytes(*block.words("quants", group * 2, 2)), block.words("scales", group, 1)
    words = _signed(block, _IQ3_XXS, indices, _sevens(rest))
    return Group(words, _odd_scales(block, block.half("d"), 0.25, rest >> 28))


@_format(zero=16, levels=32, groups=8, d=2, quants=64, high=8, signs=32, scales=4)
def iq3_s(block: Reader, group: Word) -> Group:
    low, high = _bytes(*block.words("quants", group * 2, 2)), _share(block, "high", group, 8)
    signs = _bytes(*block.words("signs", group, 1))
    words = _signed(block, _IQ3_S, _widened(low, high, 1, 1), signs)
    step = _share(block, "scales", group, 4) & 15
    return Group(words, _odd_scales(block, block.half("d"), 1.0, step))


def _shifted(block: Reader, indices: Sequence[Word], are_down: Sequence[Word]) -> list[Word]:
    """In eighths: entries of -1, 0 and 1, each moved up or down by an eighth."""
    words = []
    for index, is_down in zip(indices, are_down):
        (both,), shift = block.entry(_IQ1, index), ((is_down & 1) ^ 1) * (2 * EACH_BYTE)
        words += [(each & 24 * EACH_BYTE) | shift for each in (both << 3, both >> 1)]
    return words


@_format(zero=9, levels=19, groups=8, d=2, quants=32, high=16)
def iq1_s(block: Reader, group: Word) -> Group:
    low, high = _bytes(*block.words("quants", group, 1)), _share(block, "high", group, 16)
    words = _shifted(block, _widened(low, high, 3, 3), [high >> 15] * 4)
    return Group(words, _odd_scales(block, block.half("d"), 0.125, (high >> 12) & 7))


@_format(zero=9, levels=19, groups=8, quants=32, high=16, scales=8)
def iq1_m(block: Reader, group: Word) -> Group:
    low, high = _bytes(*block.words("quants", group, 1)), _share(block, "high", group, 16)
    words = _shifted(block, _widened(low, high, 3, 4), [high >> at for at in (3, 7, 11, 15)])
    a, b = block.words("scales", 0, 2)  # the top of each 16 bits has four of the block's f16
    d = block.from_half((a >> 12) & 15 | (a >> 24) & 0xF0 | (b >> 4) & 0xF00 | (b >> 16) & 0xF000)
    steps = (a ^ (a ^ b) * (group >> 2)) >> (group & 2) * 8 + (group & 1) * 6
    return Group(words, _odd_scales(block, d, 0.125, steps & 7, (steps >> 3) & 7))


def _int4(block: Reader, group: Word) -> Group:
    """AWQ's and GPTQ's weights: a scale and a zero point for each block."""
    d, point = block.half("d"), block.real(block.integer("point") & 15)
    return Group(_nibbles(block, group * 4), [d], [-(d * point)])


def _fp8(block: Reader, group: Word) -> Group:
    (factor,) = block.words("factor", 0, 1)
    return Group(block.words("quants", group * 8, 8), [block.from_bits(factor)])


for _size in (32, 64, 128):
    _fields = {"d": 2, "point": 2, "quants": _size // 2}
    FORMATS[f"int4_g{_size}"] = Format(_fields, _int4, 0, 16, _size // GROUP, in_gguf=False)
FORMATS["fp8"] = Format({"factor": 4, "quants": 64}, _fp8, 0, 256, 2, is_fp8=True, in_gguf=False)

INTEGER_FORMATS = {name for name, form in FORMATS.items() if not form.is_fp8}
"""Those that can be multiplied with Q8 activations."""
