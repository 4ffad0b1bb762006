"""One kind of forward pass: a network compiled once, for every size of that kind."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

import ggpy as gg
from ggpy.llm.cache import overflow
from ggpy.llm.cache.pools import States
from ggpy.llm.engine.inputs import Arrays, OneToken, StepInputs, decode_arrays, ragged_arrays
from ggpy.llm.engine.sampler_buffers import SamplerBuffers
from ggpy.llm.layers.batch import Batch, BatchShape
from ggpy.llm.layers.network import Network
from ggpy.system.mapped import MappedFile

_log = logging.getLogger("ggpy.load")

Logits = Literal["last", "all", "none", "probe", "on_device"]
"""What a step returns. "probe" is one number, which is NaN if the last logits would be.

An "on_device" step leaves its logits in the sampler buffers, and may take its tokens from there.
"""
ACTIVATIONS = "activations."
"""The prefix of the inputs that hold the previous pipeline stage's outputs."""
MOST_FIXED_PLANS = 32


class StepKind(NamedTuple):
    """The steps that share a plan. A ragged one has the logits "last", "all" or "on_device"."""

    logits: Logits
    widest_table: int
    fewest_sequences: int = 1
    most_sequences: int = 1
    most_tokens: int | None = None  # None for decode
    most_rows: int | None = None  # of logits, if that is more than one for each sequence
    verifies: bool = False  # whether it is a `VerifyStep`

    def shape(self) -> BatchShape:
        most, widest = self.most_sequences, self.widest_table
        return BatchShape(
            1 if most == 1 else gg.dim("sequences", most, least=self.fewest_sequences),
            self.most_tokens and gg.dim("tokens", self.most_tokens),
            gg.dim("logit_rows", self.most_rows or most, least=0),
            1 if widest == 1 else gg.dim("table_width", widest),
        )


class Step:
    """With `has_fixed_shapes`, each size has a plan of its own, which `prepare` builds."""

    def __init__(
        self,
        network: Network,
        states: States,
        buffers: SamplerBuffers,
        kind: StepKind,
        options: dict[str, Any],
    ) -> None:
        self.kind = kind
        self.files: Sequence[MappedFile] = ()  # the mapped files that a run may read
        self._network, self._states, self._buffers = network, states, buffers
        self._options = options
        self._shape = kind.shape()
        self._last_width = 0
        self._arrays: Callable[[StepInputs], Arrays] = ragged_arrays
        if kind.most_tokens is None:
            self._arrays = OneToken() if kind.most_sequences == 1 else decode_arrays
        self._fixed_plans: dict[BatchShape, gg.Plan] = {}
        try:
            graph = self._traced(self._shape)
        except (gg.ShapeError, TypeError) as error:  # any other mistake shows with numbers too
            _log.info("the architecture gets a plan for each size of step: %s", error)
            self._plan = None
        else:
            self._plan = self._compiled(*graph)
        self.has_fixed_shapes = not self._plan or bool(
            self._plan.has_fixed_shapes and self._plan.dims
        )

    @property
    def backends(self) -> set[str] | None:
        """Those that run it, unless that may depend on its size."""
        return (
            {x.backend for x in self._plan.steps}
            if self._plan and not self.has_fixed_shapes
            else None
        )

    def _batch(self, shape: BatchShape) -> Batch:
        return Batch(self._states, shape)

    def _traced(self, shape: BatchShape) -> tuple[list[gg.Tensor], Batch]:
        network, batch, logits = self._network, self._batch(shape), self.kind.logits
        if logits == "on_device":
            batch.tokens = self._buffers.resolved(batch.tokens)
        elif logits == "probe":
            network = dataclasses.replace(network, head=overflow.probe)
        elif logits == "last" and shape.logit_rows == 0:
            logits = "none"
        outputs = network.outputs(batch, logits)
        if logits == "on_device":
            batch.input_names.add("logit_places")
            rows, table = outputs.pop(), self._buffers.logits
            places = gg.input("logit_places", rows.shape[:1], "i32")
            batch.updates[table] = gg.set_rows(table, rows, places)
        return outputs, batch

    def _compiled(self, outputs: list[gg.Tensor], batch: Batch) -> gg.Plan:
        plan = gg.compile(outputs, updates=batch.updates, **self._options)
        for name in plan.inputs.keys() - batch.input_names:
            if not name.startswith(ACTIVATIONS):
                raise gg.Error(f"the model has an input {name!r}, which is none of `Batch`'s")
        return plan

    def _plan_for(self, sizes: BatchShape) -> gg.Plan:
        if self._plan is not None:
            return self._plan
        shape = sizes._replace(table_width=self._shape.table_width)
        plan = self._fixed_plans.pop(shape, None) or self._compiled(*self._traced(shape))
        self._fixed_plans[shape] = plan
        if len(self._fixed_plans) > MOST_FIXED_PLANS:
            del self._fixed_plans[next(iter(self._fixed_plans))]
        return plan

    def prepare(self, sizes: BatchShape) -> gg.Plan:
        """The plan at these sizes."""
        plan, named = self._plan_for(sizes), sizes._asdict()
        plan = plan.at(**{name: named[name] for name in plan.dims if name in named})
        plan.prepare()
        return plan

    def record(self) -> None:
        """After a pool or the arena has moved, a new recording may need memory."""
        if self._plan and not self.has_fixed_shapes:
            self._plan.prepare()

    def plan(self, sizes: BatchShape) -> gg.Plan:
        """As `prepare`. A profile runs on the last call's inputs, so it needs their page tables."""
        return self.prepare(sizes._replace(table_width=max(sizes.table_width, self._last_width)))

    def run(
        self, inputs: StepInputs, activations: Sequence[np.ndarray] = ()
    ) -> tuple[np.ndarray, ...]:
        """`activations` are the outputs of the previous pipeline stage."""
        plan, arrays = self._plan, self._arrays(inputs)
        if plan is None:
            tokens = self.kind.most_tokens and len(inputs.tokens)
            plan = self._plan_for(BatchShape(len(inputs.slots), tokens, inputs.logit_rows))
        if (pages := inputs.window_pages if inputs.pages is None else inputs.pages) is not None:
            self._last_width = pages.shape[1]
        if inputs.is_long:
            is_long = np.array(inputs.is_long, np.float32).repeat(inputs.counts)
            arrays = arrays | {"is_long": is_long.reshape(arrays["positions"].shape)}
        if activations:
            arrays = arrays | {f"{ACTIVATIONS}{at}": x for at, x in enumerate(activations)}
        return plan.run({name: arrays[name] for name in plan.inputs})
