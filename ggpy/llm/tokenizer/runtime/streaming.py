"""Incremental detokenization, with stop texts."""

from collections.abc import Callable, Iterable

import ggpy as gg

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_LEAST_CONTEXT = 4  # tokens; a character has no more bytes


class TextStream:
    """Gives whole characters, and ends before the first stop text, however that is tokenised.

    A token's text can depend on its neighbour, so each is decoded after what came `before`.
    """

    def __init__(
        self, decode: Callable[[list[int]], str], before: Iterable[int], stop: Iterable[str]
    ) -> None:
        self._stop = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(text, str) and text for text in self._stop):
            raise gg.Error(f"stop: expected texts that are not empty, got {stop!r}")
        self.stopped = False
        self.stop_text: str | None = None  # the one that it stopped at
        self._decode = decode
        self._window = self._context(list(before))
        self._shown = self._length_of_whole_characters(self._window)
        self._fresh = len(self._window)  # where the tokens since the last whole character begin
        self._held = ""  # it may turn out to begin a stop text

    def add(self, token: int) -> str:
        """The new text that is complete and cannot be part of a stop text."""
        text = self._held + self._characters(token)
        if not self._stop:
            return text
        if found := [(text.index(stop), stop) for stop in self._stop if stop in text]:
            (start, self.stop_text), self.stopped, self._held = min(found), True, ""
            return text[:start]
        nearest = max(len(text) - max(map(len, self._stop)), 0)
        unsure = (
            start
            for start in range(nearest, len(text))
            if any(stop.startswith(text[start:]) for stop in self._stop)
        )
        end = next(unsure, len(text))
        self._held = text[end:]
        return text[:end]

    def finish(self) -> str:
        """What was held back, once no token is to follow."""
        text, self._held = self._held, ""
        return text

    def _characters(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)[self._shown :]
        whole = text.rstrip(_INCOMPLETE)
        self._shown += len(whole)
        if whole and whole == text:
            # The last piece is context enough, unless it starts inside a character.
            piece = self._decode(self._window[self._fresh :])
            if not piece.startswith(_INCOMPLETE):
                self._window, self._shown = self._window[self._fresh :], len(piece)
            self._fresh = len(self._window)
        return whole

    def _context(self, ids: list[int]) -> list[int]:
        """A short end of the ids that has text, and does not start inside a character."""
        count = _LEAST_CONTEXT
        while count < len(ids) and self._decode(ids[-count:])[:1] in ("", _INCOMPLETE):
            count = 2 * count + 1
        return ids[-count:]

    def _length_of_whole_characters(self, ids: list[int]) -> int:
        # Some decoders spoil a whole run of bytes for one unfinished character, so try fewer ids.
        ends = range(len(ids), max(len(ids) - 4, 0), -1)
        texts = (self._decode(ids[:end]).rstrip(_INCOMPLETE) for end in ends)
        return max(map(len, texts), default=0)
