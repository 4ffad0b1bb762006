"""The three ways in which a GGUF vocabulary cuts plain text into tokens.

Each is given `ids`: the tokens that plain text may spell, among which are no control tokens.
"""

import heapq
import json
import re
from collections.abc import Callable
from typing import Protocol

import ggpy as gg
from ggpy.llm.tokenizer import pretokenizers
from ggpy.llm.tokenizer.runtime.library import Compiled
from ggpy.llm.tokenizer.vocabulary import BYTE_LETTERS, BYTE_TOKEN, SPACE, Vocabulary, byte_token

_LETTER_BYTES = {letter: bytes([byte]) for byte, letter in BYTE_LETTERS.items()}
_ESCAPE = re.compile(rb"\\(x[0-9a-f]{2}|.)", re.DOTALL)
_ESCAPED = {b"t": b"\t", b"n": b"\n", b"r": b"\r"}


class Codec(Protocol):
    def encode(self, text: str) -> list[int]: ...

    def decode(self, token: str) -> bytes:
        """The bytes that an entry of the vocabulary stands for."""


class BytePairs:
    """Words are cut by the model's patterns; then pairs merge, in the order of a list."""

    def __init__(self, source: Vocabulary, ids: dict[str, int]) -> None:
        pre = pretokenizers.BY_NAME[source.pre]
        steps = [
            {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
            for each in pre.patterns
        ]
        flags = dict.fromkeys(["add_prefix_space", "trim_offsets", "use_regex"], False)
        steps.append({"type": "ByteLevel", **flags})
        # Version 1 of the library wants a token for each byte. No text gets as far as these.
        lacking = [letter for letter in _LETTER_BYTES if letter not in ids]
        self._lacking = b"".join(_LETTER_BYTES[letter] for letter in lacking)
        hidden = set(source.tokens) - ids.keys()
        ids = ids | {letter: len(source.tokens) + index for index, letter in enumerate(lacking)}
        merges = [
            pair
            for pair in dict.fromkeys(source.merges)  # a pair's first rank counts
            if pair.replace(" ", "") not in hidden and hidden.isdisjoint(pair.split(" "))
        ]
        description = {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "model": {"type": "BPE", "vocab": ids, "merges": merges},
        }
        description["model"]["ignore_merges"] = pre.whole_words  # type: ignore[index]
        self._compiled = Compiled(source.path, json.dumps(description))

    def encode(self, text: str) -> list[int]:
        check_bytes(text, self._lacking)
        return self._compiled.encode(text)

    def decode(self, token: str) -> bytes:
        return b"".join(_LETTER_BYTES.get(letter) or _bytes(letter) for letter in token)


class SentencePiece:
    """Of the neighbours that spell a token together, those with the best score merge first.

    The library's BPE ranks pairs and not their result, which breaks ties in another order.
    """

    def __init__(self, source: Vocabulary, ids: dict[str, int]) -> None:
        self._source = source
        self._ids = ids

    def encode(self, text: str) -> list[int]:
        ids = []
        for piece in self._merge(text.replace(" ", SPACE)):
            if piece in self._ids:
                ids.append(self._ids[piece])
            elif all(byte_token(byte) in self._ids for byte in piece.encode()):
                ids += (self._ids[byte_token(byte)] for byte in piece.encode())
            elif "unknown" in self._source.roles:
                ids.append(self._source.roles["unknown"])
            else:
                raise lacking_character(piece)
        return ids

    def _merge(self, text: str) -> list[str]:
        size, scores = len(text), self._source.scores
        ends = list(range(1, size + 1))  # of the piece that starts here; 0 if none does
        starts_before = list(range(-1, size))
        queue: list[tuple[float, int, int]] = []

        def offer(start: int) -> None:
            if start >= 0 and ends[start] < size:
                end = ends[ends[start]]
                if (token := self._ids.get(text[start:end])) is not None:
                    heapq.heappush(queue, (-scores[token], start, end))

        for start in range(size):
            offer(start)
        while queue:
            _, start, end = heapq.heappop(queue)
            middle = ends[start]
            if 0 < middle < end and ends[middle] == end:  # neither half has merged since
                ends[start], ends[middle], starts_before[end] = end, 0, start
                offer(starts_before[start])
                offer(start)
        return [text[start:end] for start, end in enumerate(ends) if end]

    def decode(self, token: str) -> bytes:
        if match := BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(match[1])
        return _bytes(token.replace(SPACE, " "))


class LongestMatch:
    """RWKV World: take the longest token that the rest of the text begins with."""

    def __init__(self, source: Vocabulary, ids: dict[str, int]) -> None:
        self._ids = {self.decode(text): token for text, token in ids.items()}
        # By a token's first two bytes, the length of the longest.
        self._longest = {piece[:2]: len(piece) for piece in sorted(self._ids, key=len)}

    def encode(self, text: str) -> list[int]:
        data, start, ids = text.encode(), 0, []
        while start < len(data):
            piece = data[start : start + self._longest.get(data[start : start + 2], 1)]
            while len(piece) > 1 and piece not in self._ids:
                piece = piece[:-1]
            if piece not in self._ids:
                raise lacking_character(text[len(data[:start].decode(errors="ignore"))])
            ids.append(self._ids[piece])
            start += len(piece)
        return ids

    def decode(self, token: str) -> bytes:
        return _ESCAPE.sub(_unescape, _bytes(token))


def _unescape(match: re.Match[bytes]) -> bytes:
    code = match[1]
    return bytes([int(code[1:], 16)]) if len(code) == 3 else _ESCAPED.get(code, code)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def check_bytes(text: str, lacking: bytes) -> None:
    """Byte-level BPE would leave out the bytes that its vocabulary lacks."""
    data = text.encode()
    if len(data.translate(None, lacking)) < len(data):
        raise lacking_character(next(x for x in text if set(x.encode()) & set(lacking)))


def lacking_character(character: str) -> gg.Error:
    return gg.Error(
        f"encode: the model's vocabulary cannot spell {character!r} (U+{ord(character):04X}); "
        "take it out of the text"
    )


CODECS: dict[str, Callable[[Vocabulary, dict[str, int]], Codec]] = {
    "gpt2": BytePairs,
    "llama": SentencePiece,
    "rwkv": LongestMatch,
}
