"""What every tokenizer offers."""

import abc
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any

import ggpy as gg
from ggpy.llm.arguments import check_tokens
from ggpy.llm.chat import ChatTemplate
from ggpy.llm.tokenizer.streaming import TextStream


class Tokenizer(abc.ABC):
    vocabulary: int
    start_token: int | None = None  # the one that `encode` puts before every text
    stop_tokens: frozenset[int] = frozenset()
    stop_texts: tuple[str, ...] = ()  # they end a reply, however they are tokenised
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

    def render_chat(
        self,
        messages: Any,
        *,
        add_generation_prompt: bool = True,
        tools: Any = None,
        documents: Any = None,
        **variables: Any,
    ) -> str:
        """A conversation as the model reads it. The keywords are the template's variables."""
        if self.chat_template is None:
            raise gg.Error("chat: this model has no chat template; give it plain text")
        variables |= {"tools": tools, "documents": documents}
        return self.chat_template.render(
            messages, add_generation_prompt=add_generation_prompt, **variables
        )

    def encode_chat(self, messages: Any, reply: str = "", **variables: Any) -> list[int]:
        """A conversation, and then `reply` as the start of the answer. See `render_chat`."""
        if not isinstance(reply, str):
            raise gg.Error(f"chat: expected text as the reply, got {reprlib.repr(reply)}")
        # The template writes the start token itself.
        return self.encode(self.render_chat(messages, **variables) + reply, add_special=False)

    def decode(self, tokens: Iterable[int], skip_special: bool = False) -> str:
        return self._decode(check_tokens(tokens, self.vocabulary), skip_special)

    def stream(
        self, tokens: Iterable[int], before: Iterable[int] = (), stop: Iterable[str] = ()
    ) -> Iterator[str]:
        """The text of `tokens` as they come, in whole characters and without special tokens.

        They continue the tokens `before`. The text ends where one of the `stop` texts begins.
        """
        stream = self.text_stream(before, stop)
        for token in tokens:
            if text := stream.add(token):
                yield text
            if stream.stopped:
                return
        if text := stream.finish():
            yield text

    def text_stream(self, before: Iterable[int] = (), stop: Iterable[str] = ()) -> TextStream:
        """`stream`, for a loop that hands over one token at a time."""
        return TextStream(lambda ids: self._decode(ids, True), before, stop)
