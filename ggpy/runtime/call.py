"""One call of a plan at given sizes: sending inputs, replaying, checking and reading outputs."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from ggpy.graph import dtypes, limits
from ggpy.graph.const import Const
from ggpy.graph.dims import Sizes
from ggpy.graph.op import Limit
from ggpy.graph.specialise import alone
from ggpy.graph.state import State
from ggpy.graph.tensor import INPUT, Tensor
from ggpy.graph.walk import topological
from ggpy.runtime.backend import Backend
from ggpy.runtime.binding import Bound
from ggpy.runtime.inputs import Inputs, on_the_host
from ggpy.runtime.scheduled import Schedule

Delivery = Literal["fetch", "export", "fetch_later"]
"""The method of `Backend` that hands over a computed output."""
Reader = Callable[[dict[str, Any], Delivery], Any]


class _FinalOutput(NamedTuple):
    """An output whose every element the last span writes, and that is read once, whole."""

    at: int
    backend: Backend
    base: Tensor
    tensor: Tensor  # at the call's sizes
    nbytes: int


class Call:
    """All that depends on the sizes is worked out here, once, and not for each call."""

    def __init__(
        self,
        schedule: Schedule,
        bound: Bound,
        inputs: Mapping[str, Tensor],
        masks: Mapping[str, bool],
        sizes: Sizes,
        varying: Container[Tensor],
    ) -> None:
        """A computed value that is not `varying` follows from the sizes, so it is checked once."""
        self.sizes, self._bound = sizes, bound
        graph = schedule.graph
        shaped = {name: alone(x, sizes) for name, x in inputs.items()}
        self.inputs = Inputs(shaped, bound.addresses.blocks.values(), masks)
        self._outputs = [_reader(x, schedule, bound, sizes) for x in graph.outputs]
        self._final = _final_output(schedule, sizes)
        self._input_checks: list[tuple[Limit, Reader]] = []
        self._guard_checks: list[tuple[Limit, Reader]] = []
        self._output_checks: list[tuple[Limit, Reader]] = []
        self._repeated: list[tuple[Limit, Reader]] = []
        self._computed = computed = self._guard_checks if graph.guards else self._output_checks
        for given in graph.limits:
            base, limit = given.values.base, sizes.within(given)
            limit = limit._replace(values=alone(given.values, sizes))
            if not limit.values.size:
                continue
            if isinstance(base, Const):
                limits.check(limit, base.data)
            elif base.op is INPUT:
                self._input_checks.append((limit, _as_given(limit.values.base)))
            else:
                checks = computed if base.inputs else self._input_checks
                checks.append((limit, _reader(base, schedule, bound, sizes)))
                if base in varying and base.inputs:
                    self._repeated.append(checks[-1])

    def run(self, values: dict[str, Any], delivery: Delivery) -> list[Any]:
        """The caller holds the backends' locks."""
        for limit, read in self._input_checks:
            limits.check(limit, read(values, "fetch"))
        unchecked, checked = self._bound.replays(self.sizes)
        self.inputs.send(values)
        for replay in unchecked:
            replay()
        for limit, read in self._guard_checks:
            limits.check(limit, read(values, "fetch"))
        final = self._final if delivery == "fetch" else None
        for replay in checked[:-1] if final else checked:
            replay()
        fetched = {}
        if final:
            at, backend, base, tensor, nbytes = final
            buffer = self._bound.addresses.buffer(backend, base).part(0, nbytes)
            fetched[at] = backend.run_and_fetch(checked[-1], buffer, tensor)
        for limit, read in self._output_checks:
            limits.check(limit, read(values, "fetch"))
        self._computed[:] = self._repeated
        return [
            fetched[at] if at in fetched else read(values, delivery)
            for at, read in enumerate(self._outputs)
        ]


def varying(roots: Iterable[Tensor]) -> set[Tensor]:
    """Of the roots and what they need, all that depends on an input's or a state's values."""
    found: set[Tensor] = set()
    for x in topological(roots):
        if x.op is INPUT or isinstance(x, State) or not found.isdisjoint(x.inputs):
            found.add(x)
    return found


def _final_output(schedule: Schedule, sizes: Sizes) -> _FinalOutput | None:
    graph, memory = schedule.graph, schedule.memory
    if memory.unchecked_spans == len(schedule.spans):
        return None
    written = {x for x in schedule.spans[-1].span.outputs if not x.op.overwrites}
    read = [x.base for x in (*graph.outputs, *(limit.values for limit in graph.limits))]
    for at, output in enumerate(graph.outputs):
        base = output.base
        if base in written and memory.owner(base) is base and sum(x is base for x in read) == 1:
            tensor = alone(output, sizes)
            if 0 < tensor.nbytes == sizes(base.nbytes):
                return _FinalOutput(at, schedule.places[base], base, tensor, tensor.nbytes)
    return None


def _reader(whole: Tensor, schedule: Schedule, bound: Bound, sizes: Sizes) -> Reader:
    """The function that gives a tensor's values, from the call's inputs and a delivery."""
    base, tensor = whole.base, alone(whole, sizes)
    if not tensor.size:
        return lambda *_: np.empty(tensor.shape, dtypes.numpy_type(tensor.dtype))
    if base.op is INPUT:
        given = _as_given(tensor.base)
        return lambda values, _: given(values, "fetch").reshape(tensor.shape).copy()
    if isinstance(base, Const):
        return lambda *_: base.data.reshape(tensor.shape).copy()
    if isinstance(base, State):
        return lambda *_: base.contents.fetch(0, tensor.size).reshape(tensor.shape)
    backend, addresses, nbytes = schedule.places[base], bound.addresses, tensor.nbytes

    def read(_: object, delivery: Delivery) -> Any:
        buffer = addresses.buffer(backend, base).part(0, nbytes)
        return getattr(backend, delivery)(buffer, tensor)

    return read


def _as_given(tensor: Tensor) -> Reader:
    name = str(tensor.name)
    return lambda values, _: on_the_host(tensor, values[name])
