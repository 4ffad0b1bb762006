"""From logits to the next token."""

import math
import numbers

import numpy as np

import ggpy as gg
from ggpy.llm.arguments import check_integer


class Sampler:
    """With llama.cpp's defaults and order: top-k, top-p, min-p, then temperature."""

    def __init__(
        self,
        temperature: float = 0.8,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        seed: int | None = None,
    ) -> None:
        self.temperature = _check_range("temperature", temperature, math.inf)
        self.top_k = check_integer("top_k", top_k, least=0)
        self.top_p = _check_range("top_p", top_p, 1)
        self.min_p = _check_range("min_p", min_p, 1)
        seed = None if seed is None else check_integer("seed", seed, least=0)
        self._random = np.random.default_rng(seed)

    def most_candidates(self, vocabulary: int) -> int:
        return min(self.top_k or vocabulary, vocabulary) if self.temperature else 1

    def draw(self) -> float:
        """One is used for each token, on the host or on a device, so a seed means the same."""
        return self._random.random()

    def choose(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # a NaN wins this
        check_best(logits[best])
        if self.temperature == 0:
            return best
        ids = self._candidates(logits, logits[best])
        with np.errstate(over="ignore"):  # a tiny temperature sends the rest to -inf, rightly
            weights = np.exp((logits[ids] - logits[best]).astype(np.float64) / self.temperature)
        totals = np.cumsum(weights)
        return int(ids[np.searchsorted(totals, self.draw() * totals[-1], side="right")])

    def _candidates(self, logits: np.ndarray, highest: float) -> np.ndarray:
        if 0 < self.top_k < len(logits):
            ids = np.argpartition(logits, -self.top_k)[-self.top_k :]
        else:
            ids = np.arange(len(logits))
        odds = np.exp(logits[ids] - highest, dtype=np.float64)  # against the best token
        mass = self.top_p * odds.sum()
        # Both cuts keep a prefix of the ranking, so min-p may go first and shorten the sort.
        likely = odds >= self.min_p
        ids, odds = ids[likely], odds[likely]
        order = np.lexsort((ids, -odds))
        if self.top_p < 1:
            order = order[: np.searchsorted(np.cumsum(odds[order]), mass) + 1]
        return ids[order]


def check_best(logit: float) -> None:
    if not math.isfinite(logit):
        raise gg.Error("sampling: the best logit is nan or infinite; the weights may be damaged")


def _check_range(name: str, value: float, most: float) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= value <= most or value == math.inf:
        wanted = "of 0 or more" if most == math.inf else f"from 0 to {most}"
        raise gg.Error(f"{name}: expected a finite number {wanted}, got {value!r}")
    return float(value)
