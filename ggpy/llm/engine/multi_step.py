"""Multi-step decode: the device samples several tokens in a row before the host reads them."""

import math
import time

import numpy as np

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.engine.runner import Runner
from ggpy.llm.engine.sampling import Sampler
from ggpy.llm.engine.sequence import Sequence
from ggpy.llm.engine.sequence_data import advance
from ggpy.rounding import ceil_div, power_above, power_below

MOST_STEPS = 16
RUN_SECONDS = 0.02
"""A run is this short so that text streams smoothly, and little is computed past an end token."""
MOST_CANDIDATES = 256
_LONGEST_SORT = 1024  # a GPU sorts a row with one block of threads
_MOST_IDS = 2**24  # they pass through F32


class MultiStepDecoder:
    """A model has one. It keeps no tokens between runs, so generators may take turns with it."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._chosen = gg.state(np.zeros((MOST_STEPS, 2), np.float32), name="chosen")
        self._plans: dict[int, gg.Plan] = {}
        runner.plan_caches.append(self._plans)
        self._length = 1

    def suits(self, sampler: Sampler) -> bool:
        vocabulary = self._runner.network.vocabulary
        few = sampler.most_candidates(vocabulary) <= MOST_CANDIDATES
        few = few and not sampler.penalises  # the graph of `choose` has no penalty
        return few and vocabulary <= _MOST_IDS and self._runner.on_one_accelerator

    def _prepare(self, sampler: Sampler, length: int) -> gg.Plan:
        """Build the decode plan and the sampling plan, and return the latter."""
        runner = self._runner
        count = sampler.most_candidates(runner.network.vocabulary)
        with runner.lock:
            runner.schedule([length], [1], "on_device")
            if count not in self._plans:
                choice = choose(runner.sampler_buffers.logits[0], count)
                chosen = gg.set_rows(self._chosen, choice[None], gg.input("place", (1,), "i32"))
                updates = {runner.sampler_buffers.token: choice[None, :1], self._chosen: chosen}
                self._plans[count] = gg.compile([], updates=updates, **runner.options)
            return self._plans[count]

    def run(
        self, sequence: Sequence, token: int, sampler: Sampler, most: int
    ) -> list[tuple[int, float]]:
        """Decode up to `most` steps from `token`. Returns each new token with its best logit."""
        runner, data = self._runner, sequence._data
        assert not data.takes_snapshots  # a history needs its tokens on the host
        with runner.lock:
            count = min(most, self._length)
            runner.reserve([data.length], [count])
            plan, start = self._prepare(sampler, data.length), time.perf_counter()
            runner.sampler_buffers.token.write(token)
            for place in range(count):
                advance(runner, [data], runner.schedule_one(data.length, "on_device"), [0])
                plan(**inputs(plan, sampler), place=np.array([place], np.int32))
            chosen = self._chosen.read(slice(count)).tolist()
            fitting = RUN_SECONDS * count / max(time.perf_counter() - start, 1e-9)
            self._length = max(min(int(fitting), MOST_STEPS), 1)
        return [(int(token), best) for token, best in chosen]


def inputs(plan: gg.Plan, sampler: Sampler) -> dict[str, np.ndarray]:
    """The inputs of a plan of `choose`, for one token."""
    if "settings" not in plan.inputs:  # it has one candidate
        return {}
    limits = np.finfo(np.float32)
    inverse_temp = 1 / sampler.temperature if sampler.temperature else 1.0
    inverse_temp = min(max(inverse_temp, float(limits.tiny)), float(limits.max))  # never 0 * inf
    top_p = sampler.top_p if sampler.top_p < 1 else 2  # whatever the rounding of the sums
    return {"settings": np.array([inverse_temp, top_p, sampler.min_p, sampler.draw()], np.float32)}


def choose(logits: Tensor, count: int) -> Tensor:
    """`Sampler.choose` as a graph: the token, and the best logit, for which NaN counts as inf."""
    values, ids = _largest(gg.where(gg.equal(logits, logits), logits, math.inf), count)
    if count == 1:
        return gg.concat(ids, values)
    settings = gg.input("settings", (4,))
    inverse_temp, top_p, min_p, draw = (settings[at] for at in range(4))
    gaps = values - values[:1]
    odds = gg.exp(gaps)
    masses = gg.cumsum(odds)
    likely = gg.less(gg.pad(masses[:-1], [(1, 0)]), top_p * masses[-1]) * (1 - gg.less(odds, min_p))
    weights = gg.where(likely, gg.exp(gaps * inverse_temp), 0.0)
    totals = gg.cumsum(weights)
    # Where none is reached, as with a top-p of 0, the first place wins.
    reached = gg.less(draw * totals[-1], totals) * gg.less(0.0, weights)
    return gg.concat(_rows(ids, 1, gg.argmax(reached[None])), values[:1])


def _largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest values in order, and their places, from short sorts.

    They all lie in the `count` groups that have the largest maxima.
    """
    ids = gg.arange(values.size)
    while values.size > _LONGEST_SORT:
        balanced = power_below(math.isqrt(values.size // count))
        width = max(balanced, power_above(ceil_div(values.size, _LONGEST_SORT)))
        if spare := -values.size % width:
            values, ids = gg.concat(values, gg.fill((spare,), -math.inf)), gg.pad(ids, [(0, spare)])
        groups = _ranking(gg.max_rows(values.reshape(-1, width))[:, 0], count)
        values, ids = _rows(values, width, groups), _rows(ids, width, groups)
    places = _ranking(values, count)
    return _rows(values, 1, places), _rows(ids, 1, places)


def _ranking(values: Tensor, count: int) -> Tensor:
    return gg.argmax(values[None]) if count == 1 else gg.top_k(values, count)


def _rows(values: Tensor, width: int, rows: Tensor) -> Tensor:
    return gg.get_rows(values.reshape(-1, width), rows).reshape(-1)
