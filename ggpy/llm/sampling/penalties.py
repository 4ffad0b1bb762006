"""Logit biases and the repetition, presence and frequency penalties, as one sparse list."""

import collections
import copy
import itertools
import math
import numbers
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

import ggpy as gg
from ggpy.llm.arguments import check_integer

NO_CHANGE = (0.0, 1.0, 0.0)
_LARGEST = 1e30


class Penalties:
    """Each listed token has three terms: a bias, then a ratio that divides a positive logit and
    multiplies a negative one, then an amount to subtract.

    With a `window`, all penalties count that many of the last tokens, as llama.cpp's do. Without
    one, the ratio covers every token, and the others count the reply's, as OpenAI's do.
    """

    def __init__(
        self,
        biases: dict[int, float],
        ratio: float,
        presence: float,
        frequency: float,
        window: int | None,
    ) -> None:
        self._ratio = min(max(ratio, 1 / _LARGEST), _LARGEST)
        self._presence, self._frequency = presence, frequency
        self._window = window if ratio != 1 or presence or frequency else 0
        self._recent: collections.deque[int] = collections.deque()
        self._counts: dict[int, int] = {}
        self._places: dict[int, int] = {}
        self._ids, self._terms = np.empty(0, np.int32), np.empty((0, 3), np.float32)
        places = self._listed(biases)
        self._terms[places, 0] = list(biases.values())

    @property
    def ids(self) -> np.ndarray:
        return self._ids[: len(self._places)]

    @property
    def terms(self) -> np.ndarray:
        return self._terms[: len(self._places)]

    def add_prompt(self, tokens: Iterable[int]) -> None:
        if self._window is not None:
            for token in collections.deque(tokens, self._window):
                self.add(int(token))
        elif self._ratio != 1:
            places = self._listed(set(map(int, tokens)))
            self._terms[places, 1] = self._ratio

    def add(self, token: int) -> None:
        if self._window == 0:
            return
        self._count(token, 1)
        if self._window:
            self._recent.append(token)
            if len(self._recent) > self._window:
                self._count(self._recent.popleft(), -1)

    def after(self, token: int) -> Self:
        """A copy that has one more token."""
        other = copy.copy(self)
        other._recent, other._counts = self._recent.copy(), self._counts.copy()
        other._places = self._places.copy()
        other._ids, other._terms = self._ids.copy(), self._terms.copy()
        other.add(token)
        return other

    def applied(self, logits: np.ndarray) -> np.ndarray:
        logits, (bias, ratio, amount) = logits.copy(), self.terms.T
        with np.errstate(over="ignore", invalid="ignore"):
            biased = logits[self.ids] + bias
            logits[self.ids] = np.where(biased > 0, biased / ratio, biased * ratio) - amount
        return logits

    def _count(self, token: int, change: int) -> None:
        count = self._counts[token] = self._counts.get(token, 0) + change
        if (place := self._places.get(token)) is None:
            (place,) = self._listed([token])
        self._terms[place, 1] = self._ratio if count else 1
        self._terms[place, 2] = count * self._frequency + self._presence if count else 0

    def _listed(self, tokens: Iterable[int]) -> list[int]:
        """The places of these distinct tokens, which are added if they are new."""
        places, start = self._places, len(self._places)
        new = list(itertools.filterfalse(places.__contains__, tokens))
        places.update(zip(new, itertools.count(start)))
        if len(places) > len(self._ids):
            self._ids = np.concatenate([self._ids, np.zeros(len(places), np.int32)])
            more = np.full((len(places), 3), NO_CHANGE, np.float32)
            self._terms = np.concatenate([self._terms, more])
        self._ids[start : len(places)] = new
        return [places[x] for x in tokens]


def check_biases(given: Any, vocabulary: int | None) -> dict[int, float]:
    """An id may be a string of digits, since JSON's keys are strings."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise gg.Error(f"logit_bias: expected {{token id: bias}}, got {reprlib.repr(given)}")
    biases = {}
    for key, bias in given.items():
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 12
        last = (vocabulary or 2**31) - 1
        token = check_integer("logit_bias: a token id", int(key) if is_digits else key, 0, last)
        is_number = isinstance(bias, numbers.Real) and not isinstance(bias, bool)
        if not is_number or not (bias == -math.inf or abs(bias) <= _LARGEST):
            raise gg.Error(
                f"logit_bias: expected a finite number or -inf for token {token}, got {bias!r}"
            )
        biases[token] = float(bias)
    return biases
