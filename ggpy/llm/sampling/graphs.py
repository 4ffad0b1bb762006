"""The graphs that sample on a device. Each works on the rows of logits that "places" names.

In a step they run in this order: `Logprobs`, then `Penalise` and `Mask`, which change the logits in
place, then `Few` or `Many`. So each row passes only through those that it needs.
"""

import functools
import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.sampling.ranking import Settings
from ggpy.llm.sampling.selection import crossing, grouped, index, largest, passing, picked, total
from ggpy.rounding import ceil_div

FEW_CANDIDATES = (1, 64, 256)
_WHOLE_ROWS = 32
"""A graph that may hold whole rows of logits in its arena takes so many at a time."""

Graph = tuple[Tensor | list[Tensor], dict[gg.State, Tensor]]


class Buffers(Protocol):
    logits: gg.State
    tokens: gg.State


@dataclass(frozen=True)
class Logprobs:
    """For each row: the logit of its token in "tokens", the best logit, and the log of the summed
    odds against the best. Then come the `count` best logits, and their ids."""

    count: int
    most_rows = 512

    def graph(self, buffers: Buffers) -> Graph:
        places, logits = _rows(buffers, self.most_rows)
        groups = grouped(logits, -math.inf)
        maxima = gg.maximum(gg.max_rows(groups), -3e38)
        sums = gg.sum_rows(gg.exp(groups - maxima))[..., 0]
        best = gg.max_rows(maxima[..., 0])
        log_sum = gg.log(gg.sum_rows(sums * gg.exp(maxima[..., 0] - best)))
        twins = [_twin(buffers, places, number) for number in (1, 2, 3)]
        own = picked(twins[0], gg.input("tokens", places.shape, "i32")[:, None])
        top = largest(twins[1], self.count, twins[2]) if self.count else ()
        return functools.reduce(gg.concat, [own, best, log_sum, *top]), {}


@dataclass(frozen=True)
class Penalise:
    """`Penalties.applied`, where a place is that of one logit. It returns the old values."""

    most_rows = 1 << 16

    def graph(self, buffers: Buffers) -> Graph:
        count = gg.dim("entries", self.most_rows)
        places, terms = gg.input("places", (count,), "i32"), gg.input("terms", (count, 3))
        table = buffers.logits.reshape(-1, 1)
        old, ratio = gg.get_rows(table, places), terms[:, 1:2]
        biased = old + terms[:, :1]
        new = gg.where(gg.less(0.0, biased), biased / ratio, biased * ratio) - terms[:, 2:]
        changed = gg.set_rows(table, new, places).reshape(buffers.logits.shape)
        return old, {buffers.logits: changed}


@dataclass(frozen=True)
class Mask:
    """Bans each token whose bit in "words" is 0."""

    most_rows = _WHOLE_ROWS

    def graph(self, buffers: Buffers) -> Graph:
        places, logits = _rows(buffers, self.most_rows)
        rows, size = logits.shape
        words = gg.input("words", (rows, ceil_div(size, 32)), "i32")
        to_the_sign = gg.const((1 << np.arange(31, -1, -1)).astype(np.int32), "i32")
        bits = gg.less(words[..., None] * to_the_sign, 0).reshape(rows, -1)[:, :size]
        masked = gg.where(bits, logits, -math.inf)
        return [], {buffers.logits: gg.set_rows(buffers.logits, masked, places)}


@dataclass(frozen=True, order=True)
class Few:
    """Samples with a top-k of up to `count`. For each row it returns the token and its logit.

    If the best logit is not finite, that is the one.
    """

    count: int

    @property
    def most_rows(self) -> int:
        return 512 if self.count <= 64 else 128

    def graph(self, buffers: Buffers) -> Graph:
        places, logits = _rows(buffers, self.most_rows)
        values, ids = largest(logits, self.count, _twin(buffers, places, 1))
        if self.count > 1:
            inverse_temperature, top_k, _, top_p, min_p, draw = _settings(places)
            gaps = gg.where(
                gg.less(gg.arange(self.count), top_k), values - values[:, :1], -math.inf
            )
            both = gg.exp(gaps[:, None] * _pair(1.0, inverse_temperature)[..., None])
            sums = gg.cumsum(both)
            odds, weights, masses, totals = both[:, 0], both[:, 1], sums[:, 0], sums[:, 1]
            is_likely = gg.less(gg.pad(masses[:, :-1], [(0, 0), (1, 0)]), top_p * masses[:, -1:])
            is_likely = is_likely * (1 - gg.less(odds, min_p))
            last = gg.max_rows(is_likely * totals)  # the cuts keep a prefix
            place = passing(is_likely * weights, totals, last, draw * last)
            values, ids = picked(values, place), picked(ids, place)
        return _chosen(buffers, places, ids, values)


@dataclass(frozen=True)
class Many:
    """As `Few`, from the whole vocabulary. Each cut that is made costs several passes over it."""

    cuts_top_k: bool
    cuts_typical_p: bool
    cuts_top_p: bool
    most_rows = _WHOLE_ROWS

    def graph(self, buffers: Buffers) -> Graph:
        places, logits = _rows(buffers, self.most_rows)
        inverse_temperature, top_k, typical_p, top_p, min_p, draw = _settings(places)
        highest, first = largest(logits, 1)
        gaps, likeliest = highest - logits, first
        if self.cuts_top_k:
            gaps = _cut(gaps, gaps, gg.fill(gaps.shape, 1.0), top_k - 0.5)
        if self.cuts_typical_p:
            odds = gg.exp(-gaps)
            mean = total(gg.where(gg.less(0.0, odds), odds * gaps, 0.0)) / total(odds)
            gaps = _cut(gaps, gg.abs(gaps - mean), odds, typical_p * total(odds))
            shift, likeliest = largest(-gaps, 1)
            gaps = gaps + shift
        if self.cuts_top_p:
            odds = gg.exp(-gaps)
            gaps = _cut(gaps, gaps, odds, top_p * total(odds))
        weights = gg.where(gg.less(gg.exp(-gaps), min_p), 0.0, gg.exp(-gaps * inverse_temperature))
        drawn = crossing(gaps, weights, draw * total(weights))
        token = gg.where(drawn.is_found, drawn.place, likeliest)
        token = gg.where(gg.less(gg.abs(highest), math.inf), token, first)
        return _chosen(buffers, places, token, picked(logits, index(token, logits.shape[1])))


Stage = Logprobs | Penalise | Mask | Few | Many


def chooser(settings: Settings, vocabulary: int) -> tuple[Few | Many, tuple[float, ...]]:
    """The cheapest graph for these settings, and their row of "settings" without its draw."""
    temperature, top_k, typical_p, top_p, min_p = settings
    count = min(top_k or vocabulary, vocabulary) if temperature else 1
    whole_p = top_p if top_p < 1 else 2  # whatever the rounding of the sums
    row = (settings.inverse_temperature, count, typical_p, whole_p, min_p)
    if count > 1 and (count > FEW_CANDIDATES[-1] or typical_p < 1):
        return Many(count < vocabulary, typical_p < 1, top_p < 1), row
    return Few(min(next(x for x in FEW_CANDIDATES if x >= count), vocabulary)), row


def _rows(buffers: Buffers, most: int) -> tuple[Tensor, Tensor]:
    places = gg.input("places", (gg.dim("rows", most),), "i32")
    return places, gg.get_rows(buffers.logits, places)


def _twin(buffers: Buffers, places: Tensor, number: int) -> Tensor:
    """The same rows, in a form that `compile` does not merge with the others."""
    rows = places.shape[0]
    return gg.get_rows(buffers.logits, places.reshape(rows, *[1] * number)).reshape(rows, -1)


def _settings(places: Tensor) -> list[Tensor]:
    settings = gg.input("settings", (places.shape[0], 6))
    return [settings[:, at : at + 1] for at in range(6)]


def _cut(gaps: Tensor, keys: Tensor, weights: Tensor, target: Tensor) -> Tensor:
    return gg.where(crossing(keys, weights, target).covers(keys), gaps, math.inf)


def _chosen(buffers: Buffers, places: Tensor, token: Tensor, logit: Tensor) -> Graph:
    token = gg.clamp(token, 0, buffers.logits.shape[1] - 1)
    return _pair(token, logit), {buffers.tokens: gg.set_rows(buffers.tokens, token, places)}


def _pair(first: Tensor | float, second: Tensor) -> Tensor:
    """`concat` of two columns, in a form that fuses with what computes them."""
    return gg.where(gg.const([1.0, 0.0]), first, second)
