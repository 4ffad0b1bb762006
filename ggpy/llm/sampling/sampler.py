"""Sampling on the host: from logits to the next token."""

import math
import numbers
from collections.abc import Iterable

import numpy as np

import ggpy as gg
from ggpy.llm.arguments import check_integer, check_limit

DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


class Sampler:
    """With llama.cpp's defaults and order: the penalty, top-k, top-p, min-p, then temperature.

    `Model.sampler` makes one that has the model's own defaults, and has seen the prompt.
    """

    def __init__(
        self,
        temperature: float = DEFAULTS["temperature"],
        top_k: int = int(DEFAULTS["top_k"]),
        top_p: float = DEFAULTS["top_p"],
        min_p: float = DEFAULTS["min_p"],
        seed: int | None = None,
        repetition_penalty: float = 1.0,
        repeat_last_n: int = -1,
        logprobs: int | None = None,
    ) -> None:
        self.logprobs = None if logprobs is None else check_integer("logprobs", logprobs, 0, 20)
        self.is_done = False
        self.temperature = _check_range("temperature", temperature, math.inf)
        self.top_k = check_integer("top_k", top_k, least=0)
        self.top_p = _check_range("top_p", top_p, 1)
        self.min_p = _check_range("min_p", min_p, 1)
        self._penalty = _check_range("repetition_penalty", repetition_penalty, math.inf)
        if not self._penalty:
            raise gg.Error("repetition_penalty: expected more than 0; 1 turns it off")
        self._last_n = check_limit("repeat_last_n", repeat_last_n)
        self.penalises = self._penalty != 1 and self._last_n != 0
        self._seen = np.empty(0, np.intp)
        self._random = np.random.default_rng(check_limit("seed", seed))

    def remember(self, tokens: Iterable[int]) -> None:
        """Count these tokens, such as a prompt's, for the penalty. `choose` counts its own."""
        if self.penalises:
            seen = np.concatenate([self._seen, np.fromiter(tokens, np.intp)])
            self._seen = seen[-self._last_n :] if self._last_n else seen

    def most_candidates(self, vocabulary: int) -> int:
        return min(self.top_k or vocabulary, vocabulary) if self.temperature else 1

    def draw(self) -> float:
        """One is used for each token, on the host or on a device, so a seed means the same."""
        return self._random.random()

    def choose(self, logits: np.ndarray) -> int:
        if not self.penalises:
            return self._choose(logits)
        logits, seen = logits.copy(), logits[self._seen]
        logits[self._seen] = np.where(seen > 0, seen / self._penalty, seen * self._penalty)
        token = self._choose(logits)
        self.remember([token])
        return token

    def _choose(self, logits: np.ndarray) -> int:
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
