"""A step that verifies drafts, and the plans that commit the accepted ones to recurrent pools."""

from collections import defaultdict
from typing import Any

import ggpy as gg
from ggpy.llm.cache.pools import States
from ggpy.llm.engine.inputs import commit_arrays, verify_arrays
from ggpy.llm.engine.sampler_buffers import SamplerBuffers
from ggpy.llm.engine.step import MOST_FIXED_PLANS, Step, StepKind
from ggpy.llm.layers.batch import BatchShape
from ggpy.llm.layers.network import Network
from ggpy.llm.layers.verify import KEPT_ROWS, SavedInputs, VerifyBatch

_COMMIT_INPUTS = {*KEPT_ROWS, "slots", "offsets", "last_rows"}


class VerifyStep(Step):
    def __init__(
        self,
        network: Network,
        states: States,
        buffers: SamplerBuffers,
        kind: StepKind,
        options: dict[str, Any],
    ) -> None:
        self._saved = SavedInputs(kind.most_tokens or 1)
        self._commits: dict[BatchShape, list[gg.Plan]] = {}
        super().__init__(network, states, buffers, kind, options)
        self._arrays = verify_arrays
        if not self.has_fixed_shapes:
            self._commit_plans(self._shape)

    def _batch(self, shape: BatchShape) -> VerifyBatch:
        self._last_batch = VerifyBatch(self._states, shape, self._saved)
        return self._last_batch

    def _commit_plans(self, shape: BatchShape) -> list[gg.Plan]:
        """One for each device that holds pools, once the step's own plan has placed them."""
        if shape not in self._commits:
            if self._plan is None:
                self._traced(shape)
            if len(self._commits) == MOST_FIXED_PLANS:
                del self._commits[next(iter(self._commits))]
            self._commits[shape] = self._compile_commit(self._last_batch.commit.updates)
        return self._commits[shape]

    def _compile_commit(self, updates: dict[gg.State, gg.Tensor]) -> list[gg.Plan]:
        by_device: dict[gg.Backend, dict[gg.State, gg.Tensor]] = defaultdict(dict)
        for state, value in updates.items():
            if value.base is not state:  # a convolution with one tap keeps nothing
                by_device[state.holder][state] = value
        options = {name: x for name, x in self._options.items() if name not in ("backend", "pin")}
        plans = [gg.compile([], x, updates=own, **options) for x, own in by_device.items()]
        if any(plan.inputs.keys() - _COMMIT_INPUTS for plan in plans):
            raise gg.Error(
                "draft: a recurrence must get all that depends on the tokens as inputs of "
                "`Batch.recur`, each as [sequences, tokens, ...]"
            )
        return plans

    def record(self) -> None:
        super().record()
        if not self.has_fixed_shapes:
            for plan in self._commits[self._shape]:
                plan.prepare()

    def prepare_commit(self, kept: list[int]) -> list[gg.Plan]:
        """All that needs memory, so that a commit changes every pool or none."""
        sizes = BatchShape(len(kept), sum(kept))
        plans = self._commit_plans(self._shape if self._plan else sizes)
        for plan in plans:
            if plan.has_fixed_shapes:
                plan = plan.at(**{x: n for x, n in sizes._asdict().items() if x in plan.dims})
            plan.prepare()
        return plans

    def commit(self, slots: list[int], counts: list[int], kept: list[int]) -> None:
        """Its last run had `counts` tokens of each sequence, and the first `kept` of them stay."""
        arrays = commit_arrays(slots, counts, kept)
        for plan in self.prepare_commit(kept):
            plan.run({name: arrays[name] for name in plan.inputs})
