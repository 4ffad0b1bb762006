"""What every tokenizer offers."""

import abc
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any

import ggpy as gg
from ggpy.llm.arguments import check_tokens
from ggpy.llm.chat import ChatTemplate

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Tokenizer(abc.ABC):
    vocabulary: int
    start_token: int | None = None  # the one that `encode` puts before every text
    stop_tokens: frozenset[int] = frozenset()
    chat_template: ChatTemplate | None = None

    @abc.abstractmethod
    def _encode(self, text: str, add_special: bool, parse_special: bool) -> list[int]: ...

    @abc.abstractmethod
    def _decode(self, ids: list[int], skip_special: bool) -> str: ...

    def encode(self, text: str, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """`add_special` adds what the model expects around a text, such as a start token.

        Without `parse_special`, the name of a control token is text like any other.
        """
        if not isinstance(text, str):
            raise gg.Error(f"encode: expected text, got {reprlib.repr(text)}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise gg.Error(f"encode: character {error.start} is not valid Unicode") from None
        return self._encode(text, add_special, parse_special)

    def render_chat(self, messages: Any) -> str:
        """A conversation as the model reads it, up to the start of the reply."""
        if self.chat_template is None:
            raise gg.Error("chat: this model has no chat template; give it plain text")
        return self.chat_template.render(messages)

    def encode_chat(self, messages: Any, reply: str = "") -> list[int]:
        """A conversation, and then `reply` as the start of the answer."""
        if not isinstance(reply, str):
            raise gg.Error(f"chat: expected text as the reply, got {reprlib.repr(reply)}")
        # The template writes the start token itself.
        return self.encode(self.render_chat(messages) + reply, add_special=False)

    def decode(self, tokens: Iterable[int], skip_special: bool = False) -> str:
        return self._decode(check_tokens(tokens, self.vocabulary), skip_special)

    def stream(self, tokens: Iterable[int], before: Iterable[int] = ()) -> Iterator[str]:
        """The text of `tokens` as they come, in whole characters and without special tokens.

        A token's text can depend on its neighbour, so each is decoded after what came `before`.
        """
        window = list(before)
        shown = self._length_of_whole_characters(window)
        fresh = len(window)  # where the tokens since the last whole character begin
        for token in tokens:
            window.append(token)
            text = self._decode(window, True)[shown:]
            whole = text.rstrip(_INCOMPLETE)
            if not whole:
                continue
            yield whole
            shown += len(whole)
            if whole == text:
                # The last piece is context enough, unless it starts inside a character.
                piece = self._decode(window[fresh:], True)
                if not piece.startswith(_INCOMPLETE):
                    window, shown = window[fresh:], len(piece)
                fresh = len(window)

    def _length_of_whole_characters(self, ids: list[int]) -> int:
        # Some decoders spoil a whole run of bytes for one unfinished character, so step back too.
        ends = range(len(ids), max(len(ids) - 4, 0), -1)
        texts = (self._decode(ids[:end], True).rstrip(_INCOMPLETE) for end in ends)
        return max(map(len, texts), default=0)
