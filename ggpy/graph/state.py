"""States: values that stay on a device between calls, such as a KV cache."""

import contextlib
import copy
import threading
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ggpy.errors import ShapeError
from ggpy.graph import arrays, dtypes
from ggpy.graph.layout import Layout, Shape
from ggpy.graph.op import Kind, structural
from ggpy.graph.storage import Buffer, Storage
from ggpy.graph.tensor import Tensor

STATE = structural("STATE", Kind.LEAF)


class State(Tensor):
    """Values that stay on the device between calls, and that `updates=` changes."""

    __slots__ = ("_buffers", "_host", "_lock", "boolean", "holder", "is_added_to_scores")

    def __init__(
        self,
        values: np.ndarray | None,
        shape: Shape,
        dtype: str,
        name: str | None = None,
        boolean: bool = False,
        is_added_to_scores: bool = False,
    ) -> None:
        super().__init__(STATE, shape, dtype)
        self.name = name
        self.boolean = boolean  # made from booleans, so that as a mask it selects
        self.is_added_to_scores = is_added_to_scores  # some graph has it as a mask of floats
        self._host = values  # until a device holds them; None stands for zeros
        self._buffers: WeakKeyDictionary[Storage, Buffer] = WeakKeyDictionary()
        self._lock = threading.RLock()
        self.holder: Any = None  # the backend that has the current values

    def __copy__(self) -> "State":
        return copy.deepcopy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle has the current values, and memory of its own."""
        with self._locked():
            values = None if self.holder is None and self._host is None else self.read()
        traits = self.name, self.boolean, self.is_added_to_scores
        return _restored, (values, self.shape, self.dtype, *traits)

    def buffer(self, backend: Storage) -> Buffer:
        """Its one buffer on a device. Only the holder's has the current values."""
        if backend not in self._buffers:
            self._buffers.setdefault(backend, backend.allocate(self.nbytes))  # threads may race
        return self._buffers[backend]

    def has_buffer(self, backend: Storage) -> bool:
        return backend in self._buffers

    def move_to(self, backend: Storage) -> None:
        with self._locked(backend):
            if self.holder is not backend:
                values = self._host if self.holder is None else self.read()
                if values is not None:
                    backend.write(self.buffer(backend), values)
                self._host, self.holder = None, backend

    @contextlib.contextmanager
    def _locked(self, target: Storage | None = None) -> Iterator[None]:
        """Keep other threads from moving or changing it. Locks are taken in `lock_order`."""
        while True:
            holder = self.holder
            with contextlib.ExitStack() as locks:
                for backend in sorted(filter(None, (holder, target)), key=lambda x: x.lock_order):
                    locks.enter_context(backend.lock)
                locks.enter_context(self._lock)
                if self.holder is holder:
                    yield
                    return

    def read(self, index: Any = ...) -> np.ndarray:
        """A copy of `state[index]`. Only the part that a basic index spans is fetched."""
        layout = self._layout_of(index)
        if layout is None:
            return self._indexed(self.read(), index)
        low, high = layout.bounds
        with self._locked():
            part = layout._replace(offset=layout.offset - low).of(self._fetch(low, high))
        return part if layout.contiguous else part.copy()

    def write(self, value: Any, index: Any = ...) -> None:
        """Set `state[index]` to `value`, which is broadcast to fit."""
        who = f"state {self.name!r}" if self.name else "state"
        given = arrays.as_numbers(who, value)
        if given.dtype == bool and self.is_added_to_scores:
            raise ShapeError(
                f"{who}: it is a mask that is added to scores, so write 0 and -inf, not booleans"
            )
        converted = dtypes.convert(who, given, self.dtype)
        with self._locked():
            self._write(who, converted, index)
            if index is ...:
                self.boolean |= given.dtype == bool

    def _write(self, who: str, value: np.ndarray, index: Any) -> None:
        layout = self._layout_of(index)
        if layout is None:
            values = self.read()
            values[index] = _fitted(who, value, self._indexed(values, index).shape)
            return self._put(0, values)
        value = _fitted(who, value, layout.shape)
        low, high = layout.bounds
        if layout.contiguous:
            return self._put(low, np.ascontiguousarray(value))
        values = self._fetch(low, high)
        layout._replace(offset=layout.offset - low).of(values)[...] = value
        return self._put(low, values)

    def _layout_of(self, index: Any) -> Layout | None:
        items = index if isinstance(index, tuple) else (index,)
        advanced = any(isinstance(item, list | np.ndarray) for item in items)
        return None if advanced else self.layout.indexed(... if index is None else index)

    def _indexed(self, values: np.ndarray, index: Any) -> np.ndarray:
        try:
            return values[index]
        except IndexError as error:
            raise ShapeError(f"index: {error} (shape {self.shape})") from None

    def _fetch(self, low: int, high: int) -> np.ndarray:
        kind = dtypes.numpy_type(self.dtype)
        if self.holder is None or low == high:
            if self._host is None:
                return np.zeros(high - low, kind)
            return self._host.reshape(-1)[low:high].copy()
        part = self.buffer(self.holder).part(low * kind.itemsize, (high - low) * kind.itemsize)
        return self.holder.read(part).view(kind)

    def _put(self, low: int, values: np.ndarray) -> None:
        if self.holder is None:
            if self._host is None:
                self._host = np.zeros(self.shape, values.dtype)
            self._host.reshape(-1)[low : low + values.size] = values.reshape(-1)
        elif values.size:
            part = self.buffer(self.holder).part(low * values.itemsize, values.nbytes)
            self.holder.write(part, values)


def _restored(values: np.ndarray | None, *traits: Any) -> State:
    # A pickle's out-of-band buffers may be read-only, or loaded twice.
    return State(None if values is None else values.copy(), *traits)


def _fitted(who: str, value: np.ndarray, shape: Shape) -> np.ndarray:
    try:
        return np.broadcast_to(value, shape)
    except ValueError:
        raise ShapeError(f"{who}: cannot write {value.shape} values into {shape}") from None


def state(values: Any, dtype: str | None = None, name: str | None = None) -> State:
    """A value that stays on the device between calls, starting as `values`.

    A zero that `np.broadcast_to` spreads over the shape takes no memory on the host.
    """
    who = f"state {name!r}" if name else "state"
    array = arrays.as_numbers(who, values)
    dtype = dtypes.natural_dtype(array) if dtype is None else dtype
    dtypes.check_dtype(who, dtype, dtypes.PLAIN)
    spread = all(stride == 0 or size == 1 for size, stride in zip(array.shape, array.strides))
    zeros = not array.size or (spread and not any(array.flat[:1].tobytes()))
    start = None if zeros else np.array(dtypes.convert(who, array, dtype), order="C")
    return State(start, array.shape, dtype, name, array.dtype == bool)
