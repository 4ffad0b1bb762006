"""Sampling on the GPU that holds a step's logits. Only the tokens come to the host."""

import itertools
import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

import ggpy as gg
from ggpy.llm.sampling.graphs import Buffers, Mask, Penalise, Stage
from ggpy.llm.sampling.layout import Layout
from ggpy.llm.sampling.penalties import NO_CHANGE
from ggpy.llm.sampling.picking import Picked, Wanted
from ggpy.llm.sampling.results import Results
from ggpy.llm.sampling.sampler import Sampler
from ggpy.rounding import ceil_div, power_above

_FEWEST_ENTRIES = 256


class Runner(Protocol):
    can_overflow: bool
    options: dict[str, Any]
    plan_caches: list[dict[Any, Any]]

    @property
    def sampler_buffers(self) -> Buffers: ...


class DevicePicker:
    """Callers of `prepare` and `start` hold the runner's lock."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._vocabulary = runner.sampler_buffers.logits.shape[1]
        self._plans: dict[Stage, gg.Plan] = {}
        runner.plan_caches.append(self._plans)
        self._greedy = Sampler(temperature=0)
        self._layout = Layout([], self._vocabulary, self._greedy)

    def prepare(self, wanted: list[Wanted]) -> None:
        plans = {stage: self._plan(stage) for stage in self._laid_out(wanted).stages}
        for plan in plans.values():  # a later one may have moved the arena
            plan.prepare()
        self._plans.update(plans)  # or have cleared the caches

    def start(self, wanted: list[Wanted], result: Any) -> Callable[[], list[Picked]]:
        layout = self._laid_out(wanted)
        results = Results(layout, self._runner.can_overflow)
        for stage, inputs in layout.scoring:
            results.scores.append(self._plan(stage).start(inputs))
        if layout.penalised:
            self._penalise(layout, results)
        if layout.masked:
            self._mask(layout, results)
        for chooser, places, settings, samplers, ahead in layout.choosing:
            plan, inputs = self._plan(chooser), {"places": places}
            if "settings" in plan.inputs:
                inputs["settings"] = settings
                if ahead is not None:
                    settings[:, -1] = list(map(Sampler.draw, samplers, ahead.tolist()))
                else:
                    settings[:, -1] = [x.draws[-1] for x in samplers]
            results.chosen.append(plan.start(inputs))
        return results.finish

    def _laid_out(self, wanted: list[Wanted]) -> Layout:
        last = self._layout.wanted
        if len(last) != len(wanted) or not all(map(operator.is_, last, wanted)):
            self._layout = Layout(wanted, self._vocabulary, self._greedy)
        return self._layout

    def _plan(self, stage: Stage) -> gg.Plan:
        if (plan := self._plans.get(stage)) is None:
            outputs, updates = stage.graph(self._runner.sampler_buffers)
            plan = self._plans[stage] = gg.compile(outputs, updates=updates, **self._runner.options)
        return plan

    def _penalise(self, layout: Layout, results: Results) -> None:
        places, terms, count = [], [], 0
        for at in layout.penalised:
            penalties, drafts = layout.samplers[at].penalties, layout.wanted[at].tokens
            assert penalties
            each_row = itertools.accumulate(drafts, type(penalties).after, initial=penalties)
            for row, each in enumerate(each_row, layout.starts[at]):
                places.append(each.ids + row * self._vocabulary)
                terms.append(each.terms)
                results.entries[row], count = (count, each.ids), count + len(each.ids)
        all_places, all_terms = np.concatenate(places), np.concatenate(terms)
        for first in range(0, count, Penalise.most_rows):
            part = slice(first, first + Penalise.most_rows)
            inputs = _padded(all_places[part], all_terms[part], layout.rows * self._vocabulary)
            results.unpenalised.append(self._plan(Penalise()).start(inputs))

    def _mask(self, layout: Layout, results: Results) -> None:
        places: list[int] = []
        width, masks = ceil_div(self._vocabulary, 32), []
        for at in layout.masked:
            grammar = layout.samplers[at].grammar
            assert grammar
            try:
                own = grammar.masks(layout.wanted[at].tokens)
            except gg.Error as error:
                results.errors[at] = error
                continue
            places += range(layout.starts[at], layout.starts[at] + len(own))
            masks += [np.frombuffer(mask, np.int32, width) for mask in own]
        for first in range(0, len(places), Mask.most_rows):
            part = slice(first, first + Mask.most_rows)
            self._plan(Mask())(places=np.array(places[part], np.int32), words=np.array(masks[part]))


def _padded(places: np.ndarray, terms: np.ndarray, logits: int) -> dict[str, np.ndarray]:
    """To a power of two, as a size that recurs is replayed. A place must not repeat."""
    size = min(max(power_above(len(places)), _FEWEST_ENTRIES), logits)
    is_free = np.ones(size, bool)
    is_free[places[places < size]] = False
    spare = np.flatnonzero(is_free)[: size - len(places)]
    idle = np.full((len(spare), 3), NO_CHANGE, np.float32)
    return {
        "places": np.concatenate([places, spare], dtype=np.int32),
        "terms": np.concatenate([terms, idle]),
    }
