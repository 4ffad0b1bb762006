"""A rendered chat, in which control tokens count only where the template wrote them."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ggpy.llm.tokenizer.vocabulary import looks_like_control

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython", "observation")
"""A template may build a token's name from one of these, as in `'<|' + role + '|>'`."""
REPLY_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
"""Where they are not special tokens, a model streams them, and they come back in its messages."""

TextRange = tuple[int, int]

_OWN, _CALLERS = "1", "0"  # as in jinja.py
_BLANK_LINES = re.compile(r"\n(?:[ \t\r]*\n)+")
_ROLE_TAG = re.compile(rf"\W+(?:{'|'.join(ROLES)})\W+", re.IGNORECASE)


class MarkedText(NamedTuple):
    text: str
    marks: str  # for each character, whether it is the template's own or the caller's

    def followed_by(self, reply: str, tags: Iterable[str]) -> "MarkedText":
        marks = list(_CALLERS * len(reply))
        for start, end in _find(tags, reply, [(0, len(reply))]):
            marks[start:end] = _OWN * (end - start)
        return MarkedText(self.text + reply, self.marks + "".join(marks))

    def callers(self) -> str:
        """What the template printed of the caller's text."""
        runs = re.finditer(f"{_CALLERS}+", self.marks)
        return "".join(self.text[run.start() : run.end()] for run in runs)

    def own_ranges(self, names: Iterable[str]) -> list[TextRange]:
        """Where the template wrote the whole of one of these names."""
        return _find(names, self.text, [run.span() for run in re.finditer(f"{_OWN}+", self.marks)])

    def without_callers_blank_lines(self) -> "MarkedText":
        """For RWKV World, whose turns end at a blank line. Its authors prepare messages so too."""
        dropped: set[int] = set()
        for match in _BLANK_LINES.finditer(self.text):
            callers = [at for at in range(*match.span()) if self.marks[at] == _CALLERS]
            own = (self.text[at] for at in range(*match.span()) if self.marks[at] == _OWN)
            dropped.update(callers if "\n" in own else callers[1:])
        kept = [at for at in range(len(self.text)) if at not in dropped]
        return MarkedText(*("".join(each[at] for at in kept) for each in self))


def delimiters(added: Iterable[str], templates: Collection[str]) -> set[str]:
    """The added tokens that give a chat its structure, whether or not they are marked special."""
    return {
        name
        for name in added
        if looks_like_control(name)
        or _ROLE_TAG.fullmatch(name)
        or (_is_tag(name) and any(name in source for source in templates))
    }


def _is_tag(name: str) -> bool:
    """Words, spaces and runs of punctuation are in every template, and in ordinary text."""
    has_sign = re.search(r"[^\w\s]", name) is not None
    return has_sign and (not name.isascii() or re.search("[a-zA-Z]", name) is not None)


def _find(names: Iterable[str], text: str, within: list[TextRange]) -> list[TextRange]:
    """The leftmost name goes first, and of those the longest."""
    present = sorted((name for name in names if name and name in text), key=len, reverse=True)
    if not present:
        return []
    pattern = re.compile("|".join(map(re.escape, present)))
    return [match.span() for start, end in within for match in pattern.finditer(text, start, end)]
