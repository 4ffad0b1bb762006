"""Finding tokens by rank in long rows, as graphs of plain ops. A GPU cannot sort a whole row.

Ids are held in F32. A result has a last axis of 1 unless it is a list.
"""

import math
from typing import NamedTuple

import ggpy as gg
from ggpy import Tensor
from ggpy.rounding import ceil_div, power_above, power_below

_LONGEST_SORT = 1024  # a GPU sorts a row with one block of threads
_GROUP = 4096
"""A long row is summed in groups of this many, so that even one row fills a GPU."""
_WAYS, _PASSES = 8, 8
_CODES = _WAYS**_PASSES  # as many as F32 counts exactly


def largest(values: Tensor, count: int, twin: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The largest values of each row in order, and their places. NaN counts as infinity.

    They all lie in the `count` groups that have the largest maxima. Those are read from
    `twin`, an equal tensor, if there is one: a value with a single reader is never written out.
    """
    rows, size = values.shape
    if size <= _LONGEST_SORT:
        places = _ranking(_ordered(values), count)
        return picked(values, places), gg.cast(places, "f32")
    balanced = power_below(math.isqrt(size // count))
    width = max(balanced, power_above(ceil_div(size, _LONGEST_SORT)))
    groups = grouped(values, -math.inf, width)
    best = _ranking(gg.max_rows(_ordered(groups))[..., 0], count)
    if twin is not None:
        groups = grouped(twin, -math.inf, width)
    top, places = largest(gg.get_rows(groups, best).reshape(rows, count * width), count)
    ranks = gg.floor(places * (1 / width))
    return top, (picked(gg.cast(best, "f32"), index(ranks, count)) - ranks) * width + places


class Crossing(NamedTuple):
    """A token, and the narrow range of keys in which it lies."""

    low: Tensor
    high: Tensor
    place: Tensor
    is_found: Tensor

    def covers(self, keys: Tensor) -> Tensor:
        """1 for this token and for those before it."""
        is_early = gg.less(gg.arange(keys.shape[-1]), self.place + 1)
        return gg.less(keys, gg.where(is_early, self.high, self.low))


def crossing(keys: Tensor, weights: Tensor, target: Tensor) -> Crossing:
    """Where the running sum of the weights passes the target, in the order of rising keys.

    Each pass narrows the range of keys that holds it. The keys are 0 or more, and those that
    are still together at the end, about a millionth apart, count as equal and go by their places.
    """
    keys, weights = grouped(keys, math.inf), grouped(weights, 0.0)

    def below(limit: Tensor, weights: Tensor) -> Tensor:
        return gg.where(gg.less(keys, limit[..., None]), weights, 0.0)

    code, step = gg.fill(target.shape, 0.0), _CODES
    while step := step // _WAYS:
        limits = _key(code + (gg.arange(_WAYS) + 1) * step)
        shared = below(limits[:, -1:], weights)  # it joins a pass's sums in one kernel
        parts = [gg.sum_rows(below(limits[:, x : x + 1], shared)) for x in range(_WAYS - 1)]
        passed = [gg.less(target, gg.sum_rows(x[..., 0])) for x in parts]
        code = code + (_WAYS - 1 - sum(passed)) * step
    low, high = _key(code), _key(code + 1)
    shared = below(high, weights)
    earlier = below(low, shared)
    tied = shared - earlier
    sums, rest = gg.sum_rows(tied)[..., 0], target - gg.sum_rows(gg.sum_rows(earlier)[..., 0])
    totals = gg.cumsum(sums)
    group = passing(sums, totals, totals[:, -1:], rest)
    rest = rest - picked(totals - sums, group)
    own = gg.get_rows(tied, group)[:, 0]
    totals = gg.cumsum(own)
    column = passing(own, totals, totals[:, -1:], rest)
    place = gg.cast(group, "f32") * keys.shape[-1] + gg.cast(column, "f32")
    return Crossing(low, high, place, gg.less(0.0, gg.sum_rows(sums)))


def passing(weights: Tensor, totals: Tensor, last: Tensor, target: Tensor) -> Tensor:
    """The place in a short row where the running sums, which end in `last`, pass the target.

    Whatever the rounding, that place has a weight. If none has, it is the first.
    """
    is_past = gg.maximum(gg.less(target, totals), gg.less(last * (1 - 2**-23), totals))
    return gg.argmax(is_past * gg.less(0.0, weights))[:, None]


def total(values: Tensor) -> Tensor:
    return gg.sum_rows(gg.sum_rows(grouped(values, 0.0))[..., 0])


def grouped(values: Tensor, filler: float, width: int = _GROUP) -> Tensor:
    rows, size = values.shape
    width = min(width, size)
    if spare := -size % width:
        values = gg.pad(values, [(0, 0), (0, spare)], value=filler)
    return values.reshape(rows, (size + spare) // width, width)


def picked(values: Tensor, places: Tensor) -> Tensor:
    return gg.get_rows(values[..., None], places)[..., 0]


def index(places: Tensor, count: int) -> Tensor:
    """A plan fetches an index to check it, unless the graph shows that it is in range."""
    return gg.cast(gg.clamp(places, 0, count - 1), "i32")


def _key(code: Tensor) -> Tensor:
    """It rises from 0 to beyond any gap between logits, in steps that are finest near 0."""
    return 8 * code / gg.maximum(_CODES - code, 1e-20)


def _ordered(values: Tensor) -> Tensor:
    return gg.where(gg.equal(values, values), values, math.inf)


def _ranking(values: Tensor, count: int) -> Tensor:
    return gg.argmax(values)[:, None] if count == 1 else gg.top_k(values, count)
