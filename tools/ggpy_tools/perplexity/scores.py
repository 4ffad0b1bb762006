"""llama.cpp's method: cut the text into chunks, and score the second half of each."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import ggpy as gg

if TYPE_CHECKING:
    from ggpy import llm

_FEED = 256  # tokens whose logits are held at once


class Estimate(NamedTuple):
    mean: float
    error: float  # the standard error of the mean

    @classmethod
    def of(cls, samples: list[float] | np.ndarray) -> "Estimate":
        spread = float(np.std(samples, ddof=1)) if len(samples) > 1 else math.nan
        return cls(float(np.mean(samples)), spread / math.sqrt(len(samples)))

    def exp(self) -> "Estimate":
        value = math.exp(self.mean) if self.mean < 709 else math.inf
        return Estimate(value, value * self.error)


def cut(tokens: list[int], context: int, limit: int) -> np.ndarray:
    """Whole chunks, `limit` at most unless it is -1."""
    count = len(tokens) // context if limit < 0 else min(limit, len(tokens) // context)
    return np.array(tokens[: count * context], np.int32).reshape(count, context)


def targets(chunk: np.ndarray) -> np.ndarray:
    return chunk[len(chunk) // 2 + 1 :]


def predict(model: "llm.Model", chunk: np.ndarray, start_token: int | None) -> Iterator[np.ndarray]:
    """For each of the chunk's targets, the log-probability of every token, from a fresh state."""
    ids, first = chunk[:-1].tolist(), len(chunk) // 2
    if start_token is not None:
        ids[0] = start_token
    with model.sequence() as sequence:
        if first:
            sequence.feed(ids[:first], logits=False)
        for start in range(first, len(ids), _FEED):
            for logits in sequence.feed(ids[start : start + _FEED], logits="all"):
                if not np.isfinite(top := logits.max()):
                    raise gg.Error(f"scoring: the model's logits hold {top}")
                shifted = logits.astype(np.float64) - top
                yield shifted - math.log(np.exp(shifted).sum())


class Divergence:
    """Sets a model's predictions against those of a base, token by token."""

    def __init__(self) -> None:
        self.base_losses: list[float] = []
        self.divergences: list[float] = []
        self.changes: list[float] = []  # in the probability of the text's own token
        self.agreements: list[float] = []

    def add(self, row: np.ndarray, base: np.ndarray, target: int, floor: float) -> None:
        """Tokens to which the base gives a log-probability of `floor` or less are left out."""
        kept = base > floor
        self.divergences.append(float((np.exp(base[kept]) * (base[kept] - row[kept])).sum()))
        self.base_losses.append(-base[target])
        self.changes.append(math.exp(row[target]) - math.exp(base[target]))
        self.agreements.append(float(row.argmax() == base.argmax()))

    def lines(self, losses: list[float]) -> Iterator[str]:
        def line(label: str, estimate: Estimate, style: str, unit: str = "") -> str:
            return f"{label:<22}: {estimate.mean:{style}} +/- {estimate.error:{style}}{unit}"

        ratio = Estimate.of(np.subtract(losses, self.base_losses)).exp()
        yield line("Mean PPL(base)", Estimate.of(self.base_losses).exp(), ".6f")
        yield line("Mean PPL/PPL(base)", ratio, ".6f")
        yield line("Mean KLD", Estimate.of(self.divergences), ".4e")
        for label, share in {"Median": 0.5, "99.0%": 0.99, "99.9%": 0.999, "Maximum": 1}.items():
            yield f"{label + ' KLD':<22}: {np.quantile(self.divergences, share):.4e}"
        yield f"{'RMS change of p':<22}: {100 * math.sqrt(np.mean(np.square(self.changes))):.3f} %"
        yield line("Same top token", Estimate.of(np.multiply(100, self.agreements)), ".3f", " %")
