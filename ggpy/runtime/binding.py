"""Binding a schedule to its devices: allocating its buffers, and recording its spans for replay."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ggpy.graph.const import Const
from ggpy.graph.state import State
from ggpy.graph.tensor import INPUT, Tensor
from ggpy.rounding import round_up
from ggpy.runtime.backend import Backend, Buffer, Copy, Run, Task
from ggpy.runtime.budget import Budget
from ggpy.runtime.scheduled import STORE, TRANSFER, Schedule, ScheduledSpan


class InputBlock:
    """A backend's inputs in one buffer, so that one transfer from the staging array fills all."""

    def __init__(
        self, backend: Backend, tensors: Sequence[Tensor], claim: Callable[[int], None]
    ) -> None:
        sizes = [round_up(tensor.nbytes, backend.alignment) for tensor in tensors]
        starts = [0, *itertools.accumulate(sizes)]
        self.backend = backend
        claim(starts[-1])
        self.buffer = backend.allocate(starts[-1])
        self.staging = np.zeros(starts[-1], np.uint8)
        self.starts = dict(zip(tensors, starts))

    def part(self, tensor: Tensor) -> Buffer:
        return self.buffer.part(self.starts[tensor], tensor.nbytes)


@dataclass(eq=False)
class Claim:
    """Memory that a plan has to itself. Its budget counts it for as long as this lives."""

    nbytes: int


@dataclass
class Usage:
    """What a plan has on one backend."""

    stored: dict[Const | State, None] = field(default_factory=dict)  # in order of use
    claims: list[Claim] = field(default_factory=list)  # its arena, inputs and scratch memory
    budget: int | None = None


class Bound:
    """A plan's buffers and recordings."""

    def __init__(self, schedule: Schedule, budget: Budget) -> None:
        _, self.spans, self._places, memory, self._options = schedule
        self._memory = memory
        self.usage: dict[Backend, Usage] = defaultdict(Usage)
        self._charge(budget)
        self._arenas = {b: b.allocate(size) for b, size in memory.arena_sizes.items()}
        wanted: dict[Backend, dict[Tensor, None]] = {}
        for item in self.spans:
            inputs = (tensor for tensor in item.span.inputs if tensor.op is INPUT)
            wanted.setdefault(self.backend_of(item), {}).update(dict.fromkeys(inputs))
        self.blocks = {
            backend: InputBlock(backend, list(tensors), partial(self._claim, budget, backend))
            for backend, tensors in wanted.items()
            if tensors
        }
        self.unchecked_calls = list(self.record(self.spans[: memory.unchecked_spans], budget))
        self.calls = list(self.record(self.spans[memory.unchecked_spans :], budget))

    def _charge(self, budget: Budget) -> None:
        """Charge everything first, so that a plan that does not fit loads nothing."""
        for item in self.spans:
            if item.span.node.op is not TRANSFER:
                stored = (x for x in item.span.inputs if isinstance(x, Const) and x.literal is None)
                self.usage[self.backend_of(item)].stored.update(dict.fromkeys(stored))
        for x, backend in self._places.items():
            if isinstance(x, State):
                self.usage[backend].stored[x] = None
        for backend, size in self._memory.arena_sizes.items():
            self.usage[backend].claims.append(Claim(size))
        for backend, usage in self.usage.items():
            usage.budget = budget.limits.get(backend)
            owners: list[Tensor | Claim] = [*usage.stored, *usage.claims]
            loaded = [x for x in usage.stored if x.has_buffer(backend)]
            budget.charge(backend, {x: x.nbytes for x in owners}, loaded)

    def _claim(self, budget: Budget, backend: Backend, nbytes: int) -> None:
        if nbytes:
            claim = Claim(nbytes)
            budget.charge(backend, {claim: nbytes})
            self.usage[backend].claims.append(claim)

    def backend_of(self, item: ScheduledSpan) -> Backend:
        return self._places[item.span.node]

    def buffer(self, backend: Backend, tensor: Tensor) -> Buffer:
        owner = self._memory.owner(tensor)
        if isinstance(owner, Const | State):
            return owner.buffer(backend)
        if owner.op is INPUT:
            return self.blocks[backend].part(owner)
        return self._arenas[backend].part(self._memory.offsets[owner], tensor.nbytes)

    def record(
        self, spans: Sequence[ScheduledSpan], budget: Budget | None = None
    ) -> Iterator[Callable[[], None]]:
        def segment(item: ScheduledSpan) -> Backend | ScheduledSpan:
            return item if item.span.node.op is TRANSFER else self.backend_of(item)

        for key, group in itertools.groupby(spans, segment):
            if isinstance(key, ScheduledSpan):
                yield self._transfer(key.span.node)
            else:
                with key.lock:
                    tasks = [task for item in group for task in self._tasks(key, item)]
                    usual = key.claim_scratch
                    key.claim_scratch = partial(self._claim, budget, key) if budget else usual
                    try:
                        replay = key.record(tasks, partial(self.buffer, key), self._options)
                    finally:
                        key.claim_scratch = usual
                yield replay

    def _transfer(self, node: Tensor) -> Callable[[], None]:
        sender, receiver = self._places[node.inputs[0]], self._places[node]
        source, destination = self.buffer(sender, node.inputs[0]), self.buffer(receiver, node)
        return lambda: receiver.write(destination, sender.read(source))

    def _tasks(self, backend: Backend, item: ScheduledSpan) -> Iterator[Task]:
        for output in item.span.outputs:
            if output.op.overwrites or output.op is STORE:
                old = output.inputs[0].base
                if self._memory.owner(old) is not self._memory.owner(output):
                    yield Copy(self.buffer(backend, old), self.buffer(backend, output))
        if item.kernel:
            yield Run(item.span, item.kernel.build(item.span))
