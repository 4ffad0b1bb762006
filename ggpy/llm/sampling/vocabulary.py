"""What a sampler needs of its model's tokens, and their form for llguidance."""

import functools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import ggpy as gg
from ggpy.llm.tokenizer.readers.token_lists import of_bytes
from ggpy.llm.tokenizer.runtime.base import Tokenizer
from ggpy.llm.tokenizer.runtime.gguf_tokenizer import GgufTokenizer

_KEPT_GRAMMARS = 16


class ModelVocabulary:
    """A model has one. The functions are called only when a grammar is first asked for."""

    def __init__(
        self,
        size: int,
        tokenizer: Callable[[], Tokenizer],
        stop_tokens: Callable[[], Collection[int]],
    ) -> None:
        self.size = size
        self._tokenizer, self._stop_tokens = tokenizer, stop_tokens
        self._matchers: dict[str, Any] = {}  # the least recently used first

    @functools.cached_property
    def stop_tokens(self) -> frozenset[int]:
        return frozenset(x for x in self._stop_tokens() if 0 <= x < self.size)

    def matcher(self, grammar: str) -> Any:
        """A new `llguidance.LLMatcher`. Requests that share a grammar compile it once."""
        import llguidance

        if (first := self._matchers.pop(grammar, None)) is None:
            limits = llguidance.LLParserLimits(verbose_errors=False)
            first = llguidance.LLMatcher(self._compiled, grammar, log_level=0, limits=limits)
        self._matchers[grammar] = first
        for old in list(self._matchers)[:-_KEPT_GRAMMARS]:
            self._matchers.pop(old, None)
        return first.deep_copy()

    @functools.cached_property
    def spelling(self) -> "Spelling":
        return Spelling(self._tokenizer(), self.size, self.stop_tokens)

    @functools.cached_property
    def _compiled(self) -> Any:
        import llguidance

        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(self.spelling))


BYTES = ModelVocabulary(256, lambda: GgufTokenizer(of_bytes(Path())), frozenset)
"""With this a command checks a grammar before it loads a model."""


class Spelling:
    """The object that `llguidance.TokenizerWrapper` takes.

    No stop token spells any text. The one end token, which stands for them all, has the id `size`.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, ends: Collection[int]) -> None:
        self._tokenizer = tokenizer
        pieces = tokenizer.token_bytes()[:size]
        pieces += [b""] * (size + 1 - len(pieces))
        for token in ends:
            pieces[token] = b""
        self.pieces = dict(enumerate(pieces))
        self.eos_token_id = size
        self.special_token_ids = [token for token, piece in enumerate(pieces) if not piece]
        self.tokens = [piece or b"<[%d]>" % token for token, piece in enumerate(pieces)]

    def __call__(self, data: bytes) -> list[int]:
        """Where a grammar leaves no choice of text, the reply gets these tokens for it."""
        for before in ("", "\n"):  # SentencePiece puts a space at the start of a text
            try:
                ids = self._tokenizer.encode(before + data.decode(), False, False)
            except (gg.Error, UnicodeDecodeError):
                break
            pieces = [self.pieces.get(x, b"") for x in ids]
            for start in range(3):
                if all(pieces[start:]) and b"".join(pieces[start:]) == data:
                    return ids[start:]
        return self._longest_matches(data)

    def _longest_matches(self, data: bytes) -> list[int]:
        ids = []
        while data:
            ends = range(min(len(data), 64), 0, -1)
            if (end := next((x for x in ends if data[:x] in self.ids), None)) is None:
                break
            ids.append(self.ids[data[:end]])
            data = data[end:]
        return ids

    @functools.cached_property
    def ids(self) -> dict[bytes, int]:
        return {piece: token for token, piece in self.pieces.items()}
