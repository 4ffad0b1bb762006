"""The Plan: a compiled graph, ready to be called."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ggpy.backend import Backend
from ggpy.errors import Error, ShapeError
from ggpy.graph import dtypes
from ggpy.graph.leaves import INPUT, Const, State
from ggpy.graph.tensor import Tensor
from ggpy.schedule import limits
from ggpy.schedule.binding import Bound
from ggpy.schedule.dot import to_dot
from ggpy.schedule.explain import explain
from ggpy.schedule.place import Placement
from ggpy.schedule.profile import Profile, profile
from ggpy.schedule.step import Step

_ON_THE_HOST = 1  # DLPack's device type


class Plan:
    """Call it with the inputs by name. `steps` lists what runs, and `inputs` what it takes."""

    def __init__(
        self, bound: Bound, placement: Placement, inputs: Mapping[str, Tensor], single: bool
    ) -> None:
        self.steps: Sequence[Step] = bound.steps
        self.inputs = dict(inputs)
        self._bound = bound
        self._graph = placement.graph
        self._places = placement.places
        self._single = single
        self._states = [(x, b) for x, b in placement.places.items() if isinstance(x, State)]
        backends = sorted(set(placement.places.values()), key=lambda backend: backend.name)
        self._locks = [backend.lock for backend in backends]
        self._staged: dict[str, list[np.ndarray]] = {name: [] for name in inputs}
        for block in bound.blocks.values():
            for tensor, start in block.starts.items():
                values = block.staging[start : start + tensor.nbytes]
                values = values.view(dtypes.numpy_type(tensor.dtype))
                self._staged[str(tensor.name)].append(values.reshape(tensor.shape))
        self._early, self._late = [], []
        for limit in self._graph.limits:
            base = limit.values.base
            if isinstance(base, Const):
                limits.check(limit, base.data)
            elif base.inputs:
                self._late.append(limit)
            else:
                self._early.append(limit)

    def __repr__(self) -> str:
        return f"<Plan of {len(self.steps)} steps, taking {', '.join(self.inputs) or 'nothing'}>"

    def __call__(self, /, **inputs: Any) -> Any:
        return self.run(inputs)

    def run(self, inputs: Mapping[str, Any] | None = None, device: bool = False) -> Any:
        """The outputs, as arrays of the caller's own; with `device`, left where they were made.

        Inputs are checked first, so a call that they fail changes no state.
        """
        values = self._accepted({} if inputs is None else inputs)
        for lock in self._locks:
            lock.acquire()
        try:
            for limit in self._early:
                limits.check(limit, self._result(limit.values.base, values))
            self._send(values)
            self._gather_states()
            for call in self._bound.calls:
                call()
            for limit in self._late:
                limits.check(limit, self._result(limit.values.base, values))
            outputs = [self._output(tensor, values, device) for tensor in self._graph.outputs]
        finally:
            for lock in self._locks:
                lock.release()
        return outputs[0] if self._single else tuple(outputs)

    def explain(self) -> str:
        """A line for each step, with its estimated time, and the reason for each refused match."""
        return explain(self.steps)

    def to_dot(self) -> str:
        """The graph for Graphviz: a coloured box for each step, with repeated layers folded."""
        return to_dot(self.steps)

    def profile(
        self,
        path: str | os.PathLike[str] | None = None,
        inputs: Mapping[str, Any] | None = None,
        repeats: int = 10,
    ) -> Profile:
        """Time each step, and write a Perfetto trace to `path`. States keep their values.

        Without `inputs` it runs on those of the last call, or on zeros.
        """
        if not isinstance(path, str | os.PathLike | None):
            raise Error(f"profile: path names the trace's file; got a {type(path).__name__}")
        if not isinstance(repeats, int) or repeats < 1:
            raise Error(f"profile: repeats must be an integer of at least 1; got {repeats!r}")
        with contextlib.ExitStack() as undo:
            for lock in self._locks:
                undo.enter_context(lock)
            self._gather_states()
            for state in self._graph.updates:
                undo.callback(state.write, state.read())
            if inputs is not None:
                self.run(inputs)
            measured = profile(self._bound, repeats)
        if path is not None:
            measured.save(path)
        return measured

    def _gather_states(self) -> None:
        for state, backend in self._states:
            if state.holder is not backend:
                state.move_to(backend)

    def _accepted(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            raise ShapeError(f"plan: inputs are given by name; got a {type(given).__name__}")
        if given.keys() != self.inputs.keys():
            faults = [f"{name!r} is missing" for name in self.inputs if name not in given]
            faults += [f"{name!r} is unknown" for name in given if name not in self.inputs]
            takes = ", ".join(self.inputs) or "no inputs"
            raise ShapeError(f"plan: the input {' and '.join(faults)}; it takes {takes}")
        return {name: _accepted(self.inputs[name], value) for name, value in given.items()}

    def _send(self, values: dict[str, Any]) -> None:
        remote = {}
        for name, value in values.items():
            if isinstance(value, np.ndarray):
                for staged in self._staged[name]:
                    staged[...] = value
            else:
                remote[self.inputs[name]] = value
        for backend, block in self._bound.blocks.items():
            if block.staging.size and block.starts.keys() - remote.keys():
                backend.write(block.buffer, block.staging)
            for tensor, value in remote.items():
                wanted = tensor.size and tensor in block.starts
                if wanted and not backend.adopt(block.part(tensor), tensor, value):
                    backend.write(block.part(tensor), _on_the_host(tensor, value))

    def _result(self, base: Tensor, values: dict[str, Any]) -> np.ndarray:
        if base.op is INPUT:
            return _on_the_host(base, values[str(base.name)])
        if isinstance(base, Const):
            return base.data
        if isinstance(base, State):
            return base.read()
        backend = self._places[base]
        return backend.fetch(self._bound.buffer(backend, base), base)

    def _output(self, tensor: Tensor, values: dict[str, Any], device: bool) -> Any:
        base = tensor.base
        if not tensor.size:
            return np.empty(tensor.shape, dtypes.numpy_type(tensor.dtype))
        if not base.inputs:
            return self._result(base, values).reshape(tensor.shape).copy()
        backend: Backend = self._places[base]
        take = backend.export if device else backend.fetch
        return take(self._bound.buffer(backend, base), tensor)


def _accepted(tensor: Tensor, value: Any) -> Any:
    """An input as a NumPy array of its type, or as it came if it lies on some device."""
    who = f"input {tensor.name!r}"
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack_device__"):
        if value.__dlpack_device__()[0] != _ON_THE_HOST:
            _check_shape(who, tensor, tuple(value.shape))
            return value
        value = _from_dlpack(who, value)
    array = dtypes.as_numbers(who, value)
    _check_shape(who, tensor, array.shape)
    return dtypes.convert(who, array, tensor.dtype)


def _check_shape(who: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if shape != tensor.shape:
        raise ShapeError(f"{who}: expected the shape {tensor.shape}, got {shape}")


def _from_dlpack(who: str, value: Any) -> np.ndarray:
    try:
        on_host = value.__dlpack_device__()[0] == _ON_THE_HOST
        return np.from_dlpack(value) if on_host else np.from_dlpack(value, device="cpu")
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ShapeError(f"{who}: cannot be read through DLPack ({error})") from None


def _on_the_host(tensor: Tensor, value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    who = f"input {tensor.name!r}"
    return np.ascontiguousarray(dtypes.convert(who, _from_dlpack(who, value), tensor.dtype))
