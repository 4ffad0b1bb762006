"""The three ways in which a GGUF vocabulary cuts plain text into tokens."""

import heapq
import json
import re
from collections.abc import Callable
from typing import Protocol

import ggpy as gg
from ggpy.formats import pretokenizers
from ggpy.formats.vocabulary import BYTE_LETTERS, BYTE_TOKEN, SPACE, Vocabulary
from ggpy.llm.tokenizer.library import Compiled

_LETTER_BYTES = {letter: bytes([byte]) for byte, letter in BYTE_LETTERS.items()}
_ESCAPE = re.compile(rb"\\(x[0-9a-f]{2}|.)", re.DOTALL)
_ESCAPED = {b"t": b"\t", b"n": b"\n", b"r": b"\r"}


class Codec(Protocol):
    def encode(self, text: str) -> list[int]: ...

    def decode(self, token: str) -> bytes:
        """The bytes that an entry of the vocabulary stands for."""


class BytePairs:
    """Words are cut by the model's patterns; then pairs merge, in the order of a list."""

    def __init__(self, source: Vocabulary) -> None:
        pre = pretokenizers.BY_NAME[source.pre]
        steps = [
            {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
            for each in pre.patterns
        ]
        flags = dict.fromkeys(["add_prefix_space", "trim_offsets", "use_regex"], False)
        steps.append({"type": "ByteLevel", **flags})
        ids = {text: token for token, text in enumerate(source.tokens)}
        # The library needs a token for each byte. Those that the model lacks vanish, as in
        # llama.cpp and transformers.
        self._size = len(source.tokens)
        lacking = [letter for letter in _LETTER_BYTES if letter not in ids]
        ids |= {letter: self._size + index for index, letter in enumerate(lacking)}
        merges = list(dict.fromkeys(source.merges))  # a pair's first rank counts
        description = {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "model": {"type": "BPE", "vocab": ids, "merges": merges},
        }
        description["model"]["ignore_merges"] = pre.whole_words  # type: ignore[index]
        self._compiled = Compiled(source.path, json.dumps(description))

    def encode(self, text: str) -> list[int]:
        return [token for token in self._compiled.encode(text) if token < self._size]

    def decode(self, token: str) -> bytes:
        return b"".join(_LETTER_BYTES.get(letter) or _bytes(letter) for letter in token)


class SentencePiece:
    """Of the neighbours that spell a token together, those with the best score merge first.

    The library's BPE ranks pairs and not their result, which breaks ties in another order.
    """

    def __init__(self, source: Vocabulary) -> None:
        self._source = source
        self._ids = {text: token for token, text in enumerate(source.tokens)}

    def encode(self, text: str) -> list[int]:
        ids = []
        for piece in self._merge(text.replace(" ", SPACE)):
            if piece in self._ids:
                ids.append(self._ids[piece])
            else:
                ids += map(self._byte_token, piece.encode())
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

    def _byte_token(self, byte: int) -> int:
        token = self._ids.get(f"<0x{byte:02X}>")
        return _unknown(self._source, byte) if token is None else token

    def decode(self, token: str) -> bytes:
        if match := BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(match[1])
        return _bytes(token.replace(SPACE, " "))


class LongestMatch:
    """RWKV World: take the longest token that the rest of the text begins with."""

    def __init__(self, source: Vocabulary) -> None:
        self._source = source
        self._ids = {self.decode(text): token for token, text in enumerate(source.tokens)}
        # By a token's first two bytes, the length of the longest.
        self._longest = {piece[:2]: len(piece) for piece in sorted(self._ids, key=len)}

    def encode(self, text: str) -> list[int]:
        data, start, ids = text.encode(), 0, []
        while start < len(data):
            piece = data[start : start + self._longest.get(data[start : start + 2], 1)]
            while len(piece) > 1 and piece not in self._ids:
                piece = piece[:-1]
            ids.append(self._ids[piece] if piece in self._ids else _unknown(self._source, piece[0]))
            start += len(piece)
        return ids

    def decode(self, token: str) -> bytes:
        return _ESCAPE.sub(_unescape, _bytes(token))


def _unescape(match: re.Match[bytes]) -> bytes:
    code = match[1]
    return bytes([int(code[1:], 16)]) if len(code) == 3 else _ESCAPED.get(code, code)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _unknown(source: Vocabulary, byte: int) -> int:
    if "unknown" not in source.roles:
        raise gg.FileError(f"{source.path}: the vocabulary has no token for the byte {byte:#04x}")
    return source.roles["unknown"]


CODECS: dict[str, Callable[[Vocabulary], Codec]] = {
    "gpt2": BytePairs,
    "llama": SentencePiece,
    "rwkv": LongestMatch,
}
