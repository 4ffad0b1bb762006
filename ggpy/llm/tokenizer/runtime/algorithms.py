"""The algorithms of GGUF vocabularies: BPE on bytes or characters, SentencePiece and others.

Each is given `ids`, the tokens that plain text may produce. Control tokens are not among them.
"""

import heapq
import itertools
import json
import re
from collections.abc import Iterable
from pathlib import Path

import ggpy as gg
from ggpy.llm.tokenizer import pretokenizers
from ggpy.llm.tokenizer.runtime.library import Compiled
from ggpy.llm.tokenizer.vocabulary import (
    BERT_CLEANING,
    BYTE_LETTERS,
    BYTE_TOKEN,
    SPACE,
    Vocabulary,
    byte_token,
)

_LETTER_BYTES = {letter: bytes([byte]) for byte, letter in BYTE_LETTERS.items()}
_ESCAPE = re.compile(rb"\\(x[0-9a-f]{2}|.)", re.DOTALL)
_ESCAPED = {b"t": b"\t", b"n": b"\n", b"r": b"\r"}
# Both are counted in look-ups of a token.
_ALLOWANCE = 12  # for each merge: what short texts may cost, or half of setting up the whole
_SET_UP_COST = 20_000  # of the smallest encoder


class ByteLevelBpe:
    """Byte-level BPE: the pre-tokenizer splits words, and then pairs merge by their rank.

    The library takes long to set up a whole vocabulary. Only tokens that occur in a text can take
    part in encoding it, so the first few short texts each get an encoder with just those.
    """

    def __init__(self, source: Vocabulary, ids: dict[str, int]) -> None:
        self._path = source.path
        self._pre = pretokenizers.BY_NAME[source.pre]
        # `tokenizers` 1 needs a token for each byte. `encode` refuses text that needs these.
        lacking = [letter for letter in _LETTER_BYTES if letter not in ids]
        self._lacking = b"".join(_LETTER_BYTES[letter] for letter in lacking)
        self._hidden = set(itertools.filterfalse(ids.__contains__, source.tokens))
        self._ids = ids | {x: len(source.tokens) + index for index, x in enumerate(lacking)}
        merges = source.merges  # a pair's first rank counts
        self._ranks = dict(zip(reversed(merges), reversed(range(len(merges)))))
        self._longest = max(map(len, self._ids))
        self._allowance = len(merges) * _ALLOWANCE
        self._whole: Compiled | None = None

    def encode(self, text: str) -> list[int]:
        check_bytes(self._path, text, self._lacking)
        if self._whole is None:
            size = len(text.encode())
            self._allowance -= _SET_UP_COST + size * min(size, self._longest)
            if self._allowance >= 0 and (ids := self._encode_short(text)) is not None:
                return ids
            self._whole = self._compiled(self._ids, self._ranks)
        return self._whole.encode(text)

    def _encode_short(self, text: str) -> list[int] | None:
        """None if that would cost more than the allowance."""
        letters, ids = text.encode().decode("latin-1").translate(BYTE_LETTERS), self._ids
        starting: list[list[str]] = []  # the tokens that start at each letter
        for start in range(len(letters) + 1):
            ends = range(start + 1, min(start + self._longest, len(letters)) + 1)
            starting.append([token for end in ends if (token := letters[start:end]) in ids])
        self._allowance -= sum(len(each) ** 2 for each in starting)
        if self._allowance < 0:
            return None
        pairs = {
            f"{first} {second}"
            for start, firsts in enumerate(starting)
            for first in firsts
            for second in starting[start + len(first)]
        }
        tokens = list(dict.fromkeys(itertools.chain(_LETTER_BYTES, *starting)))
        numbers = {token: number for number, token in enumerate(tokens)}
        compiled = self._compiled(numbers, filter(self._ranks.__contains__, pairs))
        return [ids[tokens[number]] for number in compiled.encode(text)]

    def _compiled(self, ids: dict[str, int], merges: Iterable[str]) -> Compiled:
        rules = [
            {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
            for each in self._pre.patterns
        ]
        flags = dict.fromkeys(["add_prefix_space", "trim_offsets", "use_regex"], False)
        rules.append({"type": "ByteLevel", **flags})
        ranked = [
            pair
            for pair in sorted(merges, key=self._ranks.__getitem__)
            if self._hidden.isdisjoint([pair.replace(" ", ""), *pair.split(" ")])
        ]
        model = {"type": "BPE", "vocab": ids, "merges": ranked}
        description = {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": rules},
            "model": model | {"ignore_merges": self._pre.whole_words},
        }
        return Compiled(self._path, json.dumps(description))

    def decode(self, token: str) -> bytes:
        return byte_level_bytes(token)


class SentencePiece:
    """Merges the adjacent pair whose joined token has the best score, until none is left.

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
                raise lacking_character(self._source.path, piece)
        return ids

    def _rank(self, first: str, second: str) -> float | None:
        token = self._ids.get(first + second)
        return None if token is None else -self._source.scores[token]

    def _merge(self, text: str) -> list[str]:
        size = len(text)
        ends = list(range(1, size + 1))  # of the piece that starts here; 0 if none does
        starts_before = list(range(-1, size))
        queue: list[tuple[float, int, int, int]] = []

        def offer(start: int) -> None:
            if start >= 0 and ends[start] < size:
                end = ends[ends[start]]
                if (
                    rank := self._rank(text[start : ends[start]], text[ends[start] : end])
                ) is not None:
                    heapq.heappush(queue, (rank, start, ends[start], end))

        for start in range(size):
            offer(start)
        while queue:
            _, start, middle, end = heapq.heappop(queue)
            if ends[start] == middle and ends[middle] == end:  # neither half has merged since
                ends[start], ends[middle], starts_before[end] = end, 0, start
                offer(starts_before[start])
                offer(start)
        return [text[start:end] for start, end in enumerate(ends) if end]

    def decode(self, token: str) -> bytes:
        return sentence_piece_bytes(token)


class CharacterBpe(SentencePiece):
    """Gemma 4: SentencePiece's tokens, which merge by their pair's rank, and within a line."""

    def __init__(self, source: Vocabulary, ids: dict[str, int]) -> None:
        super().__init__(source, ids)
        self._ranks = dict(zip(reversed(source.merges), reversed(range(len(source.merges)))))

    def _rank(self, first: str, second: str) -> float | None:
        return self._ranks.get(f"{first} {second}") if first + second in self._ids else None

    def _merge(self, text: str) -> list[str]:
        pieces: list[str] = []
        for run in re.findall(r"[^\n]+|\n+", text):
            pieces += [run] if run[0] == "\n" and run in self._ids else super()._merge(run)
        return pieces


class WordPiece:
    """BERT's. GGUF marks the pieces that start a word, where the library marks the others."""

    def __init__(self, source: Vocabulary, ids: dict[str, int]) -> None:
        if "unknown" not in source.roles:
            raise gg.FileError(f"{source.path}: a WordPiece vocabulary needs an unknown token")
        pieces = {x[1:] if x.startswith(SPACE) else f"##{x}": token for x, token in ids.items()}
        model = {"type": "WordPiece", "vocab": pieces | {"[UNK]": source.roles["unknown"]}}
        model |= {"unk_token": "[UNK]", "continuing_subword_prefix": "##"}
        casing = {"lowercase": source.lowercase, "strip_accents": source.strip_accents}
        description = {
            "version": "1.0",
            "added_tokens": [],
            "normalizer": BERT_CLEANING | casing,
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "model": model | {"max_input_chars_per_word": 100},
        }
        self._compiled = Compiled(source.path, json.dumps(description))

    def encode(self, text: str) -> list[int]:
        return self._compiled.encode(text)

    def decode(self, token: str) -> bytes:
        return token.replace(SPACE, " ").encode(errors="surrogateescape")


class LongestMatch:
    """RWKV World: take the longest token that the rest of the text begins with."""

    def __init__(self, source: Vocabulary, ids: dict[str, int]) -> None:
        self._path = source.path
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
                raise lacking_character(self._path, text[len(data[:start].decode(errors="ignore"))])
            ids.append(self._ids[piece])
            start += len(piece)
        return ids

    def decode(self, token: str) -> bytes:
        return _ESCAPE.sub(_unescape, _bytes(token))


def byte_level_bytes(token: str) -> bytes:
    return b"".join([_LETTER_BYTES.get(letter) or _bytes(letter) for letter in token])


def sentence_piece_bytes(token: str) -> bytes:
    if match := BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(match[1])
    return _bytes(token.replace(SPACE, " "))


def _unescape(match: re.Match[bytes]) -> bytes:
    code = match[1]
    return bytes([int(code[1:], 16)]) if len(code) == 3 else _ESCAPED.get(code, code)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def check_bytes(path: Path, text: str, lacking: bytes) -> None:
    """Refuse text with bytes that the vocabulary lacks, which BPE would silently drop."""
    data = text.encode()
    if len(data.translate(None, lacking)) < len(data):
        raise lacking_character(path, next(x for x in text if set(x.encode()) & set(lacking)))


def lacking_character(path: Path, character: str) -> gg.Error:
    return gg.Error(
        f"encode: the vocabulary of {path} cannot spell {character!r} "
        f"(U+{ord(character):04X}); take it out of the text"
    )


Algorithm = ByteLevelBpe | SentencePiece | LongestMatch | WordPiece
"""`encode` gives ids, and `decode` the bytes that an entry of the vocabulary stands for."""
ALGORITHMS: dict[str, type[Algorithm]] = {
    "bert": WordPiece,
    "gpt2": ByteLevelBpe,
    "gemma4": CharacterBpe,
    "llama": SentencePiece,
    "rwkv": LongestMatch,
}
