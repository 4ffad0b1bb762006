"""Collects the tokens of a reply and detects its end, for every decode loop."""

from collections.abc import Iterable
from typing import Protocol

from ggpy.llm.tokenizer import Tokenizer


class _Model(Protocol):
    tokenizer: Tokenizer
    stop_texts: tuple[str, ...]
    stop_tokens: frozenset[int]


class Reply:
    """The tokens that a model writes, up to an end token or a stop text.

    `before` is the prompt, if the reply continues its text. `stop` adds to the model's stop texts.
    """

    def __init__(
        self, model: _Model, before: Iterable[int] = (), stop: str | Iterable[str] = ()
    ) -> None:
        self.tokens: list[int] = []
        self.stopped = False
        self._model = model
        self._before = list(before)
        self._stop = [*model.stop_texts, *([stop] if isinstance(stop, str) else stop)]
        self._stream = model.tokenizer.text_stream(self._before, self._stop) if self._stop else None

    def add(self, token: int) -> bool:
        """Returns whether the token joined `tokens`.

        An end token does not. One that completes a stop text does, as it may hold text before it.
        """
        if token in self._model.stop_tokens:
            self.stopped = True
            return False
        self.tokens.append(token)
        if self._stream:
            self._stream.add(token)
            self.stopped = self._stream.stopped
        return True

    def text(self) -> str:
        """The reply's text, without any part of a stop text."""
        return "".join(self._model.tokenizer.stream(self.tokens, self._before, self._stop))
