"""Sampling on the host, for a step whose logits come there."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

import ggpy as gg
from ggpy.llm.sampling.picking import Choice, Picked, Wanted, check_row


class Runner(Protocol):
    can_overflow: bool

    def wait(self, result: Any) -> np.ndarray | None: ...


class HostPicker:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def prepare(self, wanted: list[Wanted]) -> None:
        """The host needs no plan."""

    def start(self, wanted: list[Wanted], result: Any) -> Callable[[], list[Picked]]:
        return lambda: self._pick_all(wanted, self._runner.wait(result))

    def _pick_all(self, wanted: list[Wanted], logits: np.ndarray | None) -> list[Picked]:
        picked: list[Picked] = []
        row = 0
        for each in wanted:
            assert logits is not None
            try:
                picked.append(self._pick(each, logits[row : row + each.rows]))
            except gg.Error as error:
                picked.append(error)
            row += each.rows
        return picked

    def _pick(self, wanted: Wanted, rows: np.ndarray) -> list[Choice]:
        sampler, tokens = wanted
        choices = []
        for at, logits in enumerate(rows):
            best = int(logits.argmax())  # a NaN wins this
            check_row(logits[best], self._runner.can_overflow)
            if sampler is None:
                choices.append(Choice(best, _logprobs(logits, best, tokens[at], 0)))
                continue
            token, count = sampler.choose(logits), sampler.logprobs
            logprobs = None if count is None else _logprobs(logits, best, token, count)
            choices.append(Choice(token, logprobs))
            if sampler.is_done or at == len(tokens) or token != tokens[at]:
                break
        return choices


def _logprobs(logits: np.ndarray, best: int, token: int, count: int) -> dict[int, float]:
    highest = float(logits[best])
    log_sum = highest + math.log(np.exp(logits - highest).sum())
    ids = [token]
    if count := min(count, len(logits)):
        top = np.argpartition(logits, -count)[-count:]
        ids += top[np.lexsort((top, -logits[top]))].tolist()
    return {x: float(logits[x]) - log_sum for x in ids}
