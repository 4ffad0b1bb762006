"""The Plan: a compiled graph, ready to be called."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ggpy.errors import Error
from ggpy.graph import dtypes, limits
from ggpy.graph.const import Const
from ggpy.graph.op import Limit
from ggpy.graph.state import State
from ggpy.graph.tensor import INPUT, Tensor
from ggpy.runtime.binding import Bound
from ggpy.runtime.budget import Budget
from ggpy.runtime.inputs import Inputs, on_the_host
from ggpy.runtime.reports.dot import to_dot
from ggpy.runtime.reports.explain import explain
from ggpy.runtime.reports.profile import Profile, profile
from ggpy.runtime.scheduled import Schedule, ScheduledSpan
from ggpy.system.interrupts import Uninterrupted
from ggpy.wording import counted

Reader = Callable[[dict[str, Any], bool], Any]


class Plan:
    """Call it with the inputs by name. `steps` lists what runs, and `inputs` what it takes."""

    def __init__(
        self,
        schedule: Schedule,
        budget: Budget,
        inputs: Mapping[str, Tensor],
        masks: Mapping[str, bool],
        single: bool,
    ) -> None:
        self.steps: Sequence[ScheduledSpan] = schedule.spans
        self.inputs = dict(inputs)
        self._bound = bound = Bound(schedule, budget)
        self._graph = schedule.graph
        self._places = schedule.places
        self._single = single
        self._states = [(x, b) for x, b in schedule.places.items() if isinstance(x, State)]
        backends = sorted(set(schedule.places.values()), key=lambda backend: backend.lock_order)
        self._locks = [backend.lock for backend in backends]
        self._inputs = Inputs(inputs, bound.blocks.values(), masks)
        self._outputs = [self._reader(tensor) for tensor in self._graph.outputs]
        self._input_checks: list[tuple[Limit, Reader]] = []
        self._guard_checks: list[tuple[Limit, Reader]] = []
        self._output_checks: list[tuple[Limit, Reader]] = []
        computed = self._guard_checks if self._graph.guards else self._output_checks
        for limit in self._graph.limits:
            base = limit.values.base
            if isinstance(base, Const):
                limits.check(limit, base.data)
            elif base.op is INPUT:
                self._input_checks.append((limit, _as_given(base)))
            else:
                (computed if base.inputs else self._input_checks).append(
                    (limit, self._reader(base))
                )

    def __repr__(self) -> str:
        inputs = ", ".join(self.inputs) or "nothing"
        return f"<Plan of {counted(len(self.steps), 'span')}, taking {inputs}>"

    def __reduce__(self) -> NoReturn:
        raise Error(
            "a plan holds a device's memory and kernels, so it cannot be pickled or copied; "
            "pickle or copy its outputs and updates, and compile those"
        )

    def __call__(self, /, **inputs: Any) -> Any:
        return self.run(inputs)

    def run(self, inputs: Mapping[str, Any] | None = None, device: bool = False) -> Any:
        """The outputs, as arrays of the caller's own; with `device`, left where they were made.

        A call that fails a check, of its inputs or of what it computes, changes no state.
        """
        values = self._inputs.accept({} if inputs is None else inputs)
        with Uninterrupted():
            outputs = self._replay(values, device)
        return outputs[0] if self._single else tuple(outputs)

    def _replay(self, values: dict[str, Any], device: bool) -> list[Any]:
        self._lock()
        try:
            for limit, read in self._input_checks:
                limits.check(limit, read(values, False))
            self._inputs.send(values)
            for call in self._bound.unchecked_calls:
                call()
            for limit, read in self._guard_checks:
                limits.check(limit, read(values, False))
            for call in self._bound.calls:
                call()
            for limit, read in self._output_checks:
                limits.check(limit, read(values, False))
            return [read(values, device) for read in self._outputs]
        finally:
            self._unlock()

    def explain(self) -> str:
        """Each span with its estimated time, each refused match, and what each device holds."""
        return explain(self.steps, self._bound.usage)

    def to_dot(self) -> str:
        """The graph for Graphviz: a coloured box for each span, with repeated layers folded."""
        return to_dot(self.steps)

    def profile(
        self,
        path: str | os.PathLike[str] | None = None,
        inputs: Mapping[str, Any] | None = None,
        repeats: int = 10,
    ) -> Profile:
        """Time each span, and write a Perfetto trace to `path`. States keep their values.

        Without `inputs` it runs on those of the last call, or on zeros.
        """
        if not isinstance(path, str | os.PathLike | None):
            raise Error(f"profile: path names the trace's file; got a {type(path).__name__}")
        if not isinstance(repeats, int) or repeats < 1:
            raise Error(f"profile: repeats must be an integer of at least 1; got {repeats!r}")
        with contextlib.ExitStack() as undo:
            self._lock()
            undo.callback(self._unlock)
            for state in self._graph.updates:
                undo.callback(state.write, state.read())
            if inputs is not None:
                self.run(inputs)
            measured = profile(self._bound, repeats)
        if path is not None:
            measured.save(path)
        return measured

    def _lock(self) -> None:
        """Take the backends' locks, with every state on this plan's backend for it."""
        while True:
            for lock in self._locks:
                lock.acquire()
            for state, backend in self._states:
                if state.holder is not backend:
                    break
            else:
                return
            self._unlock()  # a move waits for the state's holder
            for state, backend in self._states:
                state.move_to(backend)

    def _unlock(self) -> None:
        for lock in self._locks:
            lock.release()

    def _reader(self, tensor: Tensor) -> Reader:
        """The function that gives a tensor's values, from the call's inputs and `device`."""
        base = tensor.base
        if not tensor.size:
            return lambda *_: np.empty(tensor.shape, dtypes.numpy_type(tensor.dtype))
        if base.op is INPUT:
            given = _as_given(base)
            return lambda values, _: given(values, False).reshape(tensor.shape).copy()
        if isinstance(base, Const):
            return lambda *_: base.data.reshape(tensor.shape).copy()
        if isinstance(base, State):
            return lambda *_: base.read().reshape(tensor.shape)
        backend = self._places[base]
        buffer = self._bound.buffer(backend, base)
        return lambda _, device: (backend.export if device else backend.fetch)(buffer, tensor)


def _as_given(tensor: Tensor) -> Reader:
    name = str(tensor.name)
    return lambda values, _: on_the_host(tensor, values[name])
