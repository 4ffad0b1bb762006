"""Sampling written out in float64, with a full sort."""

import numpy as np


def sample(logits, draw, temperature=0.8, top_k=40, typical_p=1, top_p=0.95, min_p=0.05):
    logits = logits.astype(np.float64)
    ids = np.argsort(-logits, kind="stable")
    ids = ids[logits[ids] > -np.inf][: top_k or None]
    if not temperature:
        return ids[0]
    if typical_p < 1:
        chances = softmax(logits[ids])
        distances = abs(-np.log(chances) + (chances * np.log(chances)).sum())
        order = np.argsort(distances, kind="stable")
        before = np.cumsum(chances[order]) - chances[order]
        ids = ids[np.sort(order[before <= typical_p])]
    chances = softmax(logits[ids])
    before = np.cumsum(chances) - chances
    is_kept = ((before < top_p) | (top_p == 1)) & (chances >= min_p * chances[0])
    ids = ids[: max(is_kept.sum(), 1)]
    with np.errstate(over="ignore"):
        chances = softmax((logits[ids] - logits[ids[0]]) / temperature)
    return ids[np.searchsorted(np.cumsum(chances), draw, side="right")]


def softmax(logits):
    odds = np.exp(logits.astype(np.float64) - logits.max())
    return odds / odds.sum()
