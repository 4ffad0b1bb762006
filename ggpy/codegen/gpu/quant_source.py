"""A quantised format's decoder as expressions of a C-like language."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ggpy.codegen.gpu.weight_layout import HEADER, array_bytes, header_fields
from ggpy.quant.codebooks import Codebook
from ggpy.quant.decoders import FORMATS


class Read(NamedTuple):
    """Load `words` words of a block's part of an array from word `start`, or all of a shorter
    part, into `raw` from `raw[to]`."""

    array: str
    start: str
    words: int
    to: int


class DecoderSource(NamedTuple):
    """Expressions of the unsigned `group`, the array `raw`, and these functions: `half_bits` and
    `float_bits`, from a word to a float, `look_up(word, four words of table)`, and `word_at` and
    `pair_at`, which take `codebook` and an index. One that may permute calls CUDA's `permute`,
    and `look_up_nibbles` in place of `look_up`."""

    reads: list[Read]
    raw_words: int
    words: list[str]
    scales: list[str]
    biases: list[str]
    codebook: Codebook | None


def _operator(symbol: str, swapped: bool = False) -> Callable[["_Text", "_Text | float"], "_Text"]:
    def apply(self: "_Text", other: "_Text | float") -> "_Text":
        a, b = (other, self) if swapped else (self, other)
        return _Text(f"({_spelled(a)} {symbol} {_spelled(b)})")

    return apply


def _spelled(operand: "_Text | float") -> str:
    if isinstance(operand, _Text):
        return operand.text
    return f"{operand}u" if isinstance(operand, int) else f"{operand!r}f"


def _as_words(table: Sequence[int]) -> str:
    quads = (bytes(table[at : at + 4]) for at in range(0, len(table), 4))
    return ", ".join(_spelled(int.from_bytes(quad, "little")) for quad in quads)


class _Text:
    def __init__(self, text: str) -> None:
        self.text = text

    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __add__, __sub__, __mul__ = _operator("+"), _operator("-"), _operator("*")
    __radd__, __rmul__ = _operator("+", swapped=True), _operator("*", swapped=True)

    def __neg__(self) -> "_Text":
        return _Text(f"(-{self.text})")


class _Tracer:
    def __init__(self, dtype: str, can_permute: bool) -> None:
        self.can_permute = can_permute
        self.codebook: Codebook | None = None
        self._dtype, self._header = dtype, header_fields(dtype)
        self.reads: list[Read] = []
        self.raw_words = 0

    def words(self, field: str, start: _Text | int, count: int) -> list[_Text]:
        if field in self._header:
            assert isinstance(start, int)
            return self._header_words[self._header[field] // 4 + start :][:count]
        self.reads.append(Read(field, _spelled(start), count, self.raw_words))
        self.raw_words += count
        return [_Text(f"raw[{self.reads[-1].to + at}]") for at in range(count)]

    @functools.cached_property
    def _header_words(self) -> list[_Text]:
        return self.words(HEADER, 0, array_bytes(self._dtype)[HEADER] // 4)

    def integer(self, field: str) -> _Text:
        (word,) = self.words(field, 0, 1)
        if field not in self._header:
            return word
        mask = (1 << 8 * FORMATS[self._dtype].fields[field]) - 1
        return word >> self._header[field] % 4 * 8 & mask

    def half(self, field: str) -> _Text:
        return self.from_half(self.integer(field))

    def from_half(self, word: _Text) -> _Text:
        return _Text(f"half_bits({word.text})")

    def real(self, word: _Text) -> _Text:
        return _Text(f"float({word.text})")

    def from_bits(self, word: _Text) -> _Text:
        return _Text(f"float_bits({word.text})")

    def look_up(self, word: _Text, table: Sequence[int]) -> _Text:
        return _Text(f"look_up({word.text}, {_as_words(table)})")

    def look_up_nibbles(self, word: _Text, table: Sequence[int]) -> list[_Text]:
        return [_Text(f"look_up_nibbles<{_as_words(table)}>({word.text}).{side}") for side in "xy"]

    def permuted(self, word: _Text, table: Sequence[int]) -> _Text:
        return _Text(f"permute({_as_words(table)}, {word.text})")

    def entry(self, codebook: Codebook, index: _Text, start: int = 0) -> list[_Text]:
        self.codebook, place = codebook, f"codebook + {start}" if start else "codebook"
        if codebook.words.shape[1] == 1:
            return [_Text(f"word_at({place}, {index.text})")]
        return [_Text(f"pair_at({place}, {index.text}).{side}") for side in "xy"]


@functools.cache
def decoder_source(dtype: str, only: int | None = None, can_permute: bool = False) -> DecoderSource:
    """Of any group of a block, or `only` of that one."""
    tracer = _Tracer(dtype, can_permute)
    group = FORMATS[dtype].decode(tracer, _Text("group") if only is None else only)
    words, scales, biases = ([each.text for each in part] for part in group)
    return DecoderSource(tracer.reads, tracer.raw_words, words, scales, biases, tracer.codebook)


def codebook_bytes(dtype: str) -> np.ndarray:
    """The codebook of a decoder that does not permute. For most types it is empty."""
    codebook = decoder_source(dtype).codebook if dtype in FORMATS else None
    return codebook.words.view(np.uint8).reshape(-1) if codebook else np.zeros(0, np.uint8)


def format_slots(dtype: str, can_permute: bool = False) -> dict[str, object]:
    """The values of a format template's slots, except its reads. Scales and biases are pairs."""
    form, decoder = FORMATS[dtype], decoder_source(dtype, None, can_permute)
    return {
        "name": dtype,
        "zero": form.zero,
        "levels": form.levels,
        "groups": form.groups,
        "block_bytes": form.nbytes,
        "is_fp8": form.is_fp8,
        "raw_words": decoder.raw_words,
        "one_scale": len(decoder.scales) == 1,
        "biased": bool(decoder.biases),
        "words": ", ".join(decoder.words),
        "scales": ", ".join((decoder.scales * 2)[:2]),
        "biases": ", ".join((decoder.biases * 2)[:2]) or "0, 0",
    }
