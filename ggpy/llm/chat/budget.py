"""A limit on the tokens of a reply's reasoning, past which its closing delimiter is forced."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from ggpy.llm.chat.formats import SPACE, Shape
from ggpy.llm.sampling.vocabulary import Spelling

EFFORTS = {"none": 0, "minimal": 512, "low": 2048, "medium": 8192}
"""The budget of each effort, for a template that reads none."""
UNLIMITED_EFFORTS = ("high", "xhigh", "max")

_bytes = functools.partial(str.encode, errors="surrogatepass")


@dataclass(frozen=True)
class Budget:
    """A grammar's `Steering`. It reads the reply as bytes, with a mark for a special token."""

    spelling: Spelling
    marks: Mapping[int, bytes]
    opening: bytes  # empty once the reasoning has begun
    closing: bytes
    left: int
    text: bytes = b""  # the end of the reply, which may hold the start of a delimiter

    @classmethod
    def of(cls, shape: Shape, spelling: Spelling, tokens: int) -> Self:
        assert shape.reasoning
        marks = {token: _bytes(mark) for mark, token in shape.marks.tokens.items()}
        opening, closing, _ = (_bytes(shape.marks.spell(x)) for x in shape.reasoning)
        return cls(spelling, marks, b"" if shape.is_reasoning else opening, closing, tokens)

    def after(self, token: int) -> Self | None:
        text = self.text + (self.marks.get(token) or self.spelling.pieces[token])
        if not self.opening:
            if self.closing in text:
                return None
            return replace(self, left=self.left - 1, text=text[-len(self.closing) :])
        text = text.lstrip(SPACE.encode())
        if text.startswith(self.opening):
            return replace(self, opening=b"", text=text.removeprefix(self.opening))
        return replace(self, text=text) if self.opening.startswith(text) else None

    def forced(self) -> list[int]:
        """The tokens that go on with the closing delimiter, the longest first."""
        if self.opening or self.left > 0:
            return []
        closing = self.closing
        rest = closing[max(n for n in range(len(closing)) if self.text.endswith(closing[:n])) :]
        marked = [token for token, mark in self.marks.items() if rest.startswith(mark)]
        starts = (self.spelling.ids.get(rest[:n]) for n in range(len(rest), 0, -1))
        return marked or [x for x in starts if x is not None]
