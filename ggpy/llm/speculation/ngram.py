"""Drafts by n-gram lookup: what followed the last tokens when they occurred before."""

import itertools

from ggpy.llm.speculation.drafter import Draft, DraftRequest

_SIZES = (8, 4, 2)
_LONGEST_MATCH = 16
_NO_DRAFT = Draft([])


class NgramDrafter:
    """A draft's confidence is the length of its match."""

    is_free = True
    priors = (*(length / (length + 6) for length in range(_LONGEST_MATCH)), 0.95)

    def __init__(self) -> None:
        self._indexes: dict[int, _Index] = {}

    def propose(self, requests: list[DraftRequest]) -> list[Draft]:
        drafts = []
        for tokens, slot, most in requests:
            if slot not in self._indexes:
                self._indexes[slot] = _Index()
            drafts.append(self._indexes[slot].draft(tokens, most))
        return drafts

    def forget(self, slot: int) -> None:
        self._indexes.pop(slot, None)


class _Index:
    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}  # the place after each n-gram's last use
        self._length = 0

    def draft(self, tokens: list[int], most: int) -> Draft:
        self._extend(tokens)
        for size in _SIZES:
            if place := self._followers.get(tuple(tokens[-size:])):
                break
        else:
            return _NO_DRAFT
        longest = min(place, _LONGEST_MATCH)
        while size < longest and tokens[place - size - 1] == tokens[-size - 1]:
            size += 1
        # A match that runs into the end is a loop, and goes round again.
        following = itertools.cycle(tokens[place : place + most])
        return Draft(list(itertools.islice(following, most)), size)

    def _extend(self, tokens: list[int]) -> None:
        for place in range(self._length, len(tokens)):
            for size in _SIZES:
                if size <= place:
                    self._followers[tuple(tokens[place - size : place])] = place
        self._length = len(tokens)
