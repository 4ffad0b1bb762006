"""The host's arithmetic on one row of logits. It sorts no more of the row than it must.

Tokens rank by their logits, and equal ones by their ids. A random number from 0 to 1 selects the
token at which the running sum of the chances, in that order, passes it.
"""

import math
from typing import NamedTuple

import numpy as np

_HEADS = (256, 8192)
"""Without a top-k, so many of the likeliest tokens are tried before all are sorted."""
_F32 = np.finfo(np.float32)
_TINY, _HUGE = float(_F32.tiny), float(_F32.max)


class Settings(NamedTuple):
    temperature: float
    top_k: int
    typical_p: float
    top_p: float
    min_p: float

    @property
    def inverse_temperature(self) -> float:
        """Within the range of F32, so that no product is 0 * inf."""
        return min(max(1 / self.temperature, _TINY), _HUGE) if self.temperature else 1.0


def sample(logits: np.ndarray, highest: float, settings: Settings, draw: float) -> int:
    if settings.typical_p < 1:
        ids = _typical(logits, settings)
        rest = settings._replace(top_k=0, typical_p=1)
        return int(ids[sample(logits[ids], logits[ids].max(), rest, draw)])
    temperature, top_k, _, top_p, min_p = settings
    size = len(logits)
    has_top_k = 0 < top_k < size
    whole_mass = np.exp(logits - highest).sum() if top_p < 1 and not has_top_k else 0
    for count in [top_k] if has_top_k else [*(x for x in _HEADS if x < size), size]:
        pool = _pool(logits, count)
        pooled = logits[pool]
        values = np.sort(pooled)[::-1][:count]
        gaps = (values - highest).astype(np.float64)
        odds = np.exp(gaps)
        kept = int(np.count_nonzero(odds >= min_p))
        if top_p < 1:
            mass = top_p * (odds.sum() if has_top_k else float(whole_mass))
            kept = min(kept, int(odds.cumsum().searchsorted(mass)) + 1)
        with np.errstate(over="ignore"):  # a tiny temperature sends the rest to -inf, rightly
            totals = np.exp(gaps[:kept] / temperature).cumsum()
            if has_top_k or kept < count or count == size:
                total = totals[-1]
            elif top_p == 1 and not min_p:
                total = float(np.exp((logits - highest) * settings.inverse_temperature).sum())
            else:
                continue
        if (place := int(totals.searchsorted(draw * total, side="right"))) < kept:
            break
    earlier_ties = np.count_nonzero(values[:place] == values[place])
    return int(pool[pooled == values[place]][earlier_ties])


def likeliest(logits: np.ndarray, count: int) -> np.ndarray:
    """The ids of so many tokens in order, or of fewer if the rest are impossible."""
    pool = _pool(logits, count)
    return pool[np.argsort(-logits[pool], kind="stable")[:count]]


def logprobs(logits: np.ndarray, token: int, count: int) -> dict[int, float]:
    """Those of a token, and then of the `count` likeliest."""
    highest = float(logits.max())
    log_sum = highest + math.log(np.exp(logits - highest).sum())
    ids = [token, *likeliest(logits, count).tolist()] if count else [token]
    return {x: float(logits[x]) - log_sum for x in ids}


def _pool(logits: np.ndarray, count: int) -> np.ndarray:
    """Rising ids that include the `count` likeliest, and few others.

    Of any groups, the `count` with the largest maxima hold that many tokens, so the least of
    those maxima is a floor.
    """
    groups, floor = max(1024, 4 * count), -math.inf
    if count < len(logits):
        maxima = logits
        if len(logits) >= 2 * groups:
            maxima = logits[: len(logits) // groups * groups].reshape(-1, groups).max(axis=0)
        floor = np.partition(maxima, -count)[-count]
    return np.flatnonzero(logits >= floor if floor > -math.inf else logits > floor)


def _typical(logits: np.ndarray, settings: Settings) -> np.ndarray:
    """Of the top-k, the rising ids of those whose surprise is nearest to the entropy."""
    ids = np.sort(likeliest(logits, settings.top_k or len(logits)))
    gaps = logits[ids].max() - logits[ids].astype(np.float64)
    chances = np.exp(-gaps)
    chances /= chances.sum()
    order = np.argsort(abs(gaps - (chances * gaps).sum()), kind="stable")
    kept = chances[order].cumsum().searchsorted(settings.typical_p, side="right") + 1
    return np.sort(ids[order[:kept]])
