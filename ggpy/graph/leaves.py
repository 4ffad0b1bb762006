"""The tensors that nothing computes: inputs, consts and states."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from ggpy.errors import ShapeError
from ggpy.graph import arrays, dtypes
from ggpy.graph.layout import Layout, Shape, as_shape
from ggpy.graph.op import Kind, structural
from ggpy.graph.tensor import Operand, Tensor
from ggpy.system.mapped import release_pages

if TYPE_CHECKING:
    from ggpy.runtime.backend import Backend, Buffer

INPUT = structural("INPUT", Kind.LEAF)
CONST = structural("CONST", Kind.LEAF)
STATE = structural("STATE", Kind.LEAF)


class Const(Tensor):
    """Fixed values."""

    __slots__ = ("_boolean", "_buffers", "_read", "_values")

    def __init__(
        self,
        data: np.ndarray | Callable[[], "Const"],
        shape: Shape,
        dtype: str,
        name: str | None = None,
        boolean: bool = False,
    ) -> None:
        super().__init__(CONST, shape, dtype)
        self._read: Callable[[], Const] | None = data if callable(data) else None
        self._values: np.ndarray | None = None if callable(data) else data
        self.name = name
        self._boolean = None if callable(data) else boolean
        self._buffers: WeakKeyDictionary[Backend, Buffer] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Const, (self._data, self.shape, self.dtype, self.name, self.boolean)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Const":
        return self

    @property
    def _data(self) -> np.ndarray:
        if (values := self._values) is None:
            assert self._read
            made = self._read()
            self._boolean = made.boolean
            values = self._values = made._data
        return values

    @property
    def boolean(self) -> bool:
        """Whether it was made from booleans, so that as a mask it selects."""
        if self._boolean is None:
            self._data  # noqa: B018  (only its function can tell)
        return bool(self._boolean)

    def has_buffer(self, backend: "Backend") -> bool:
        return backend in self._buffers

    @property
    def data(self) -> np.ndarray:
        """A contiguous array of the values, or of GGUF blocks if they are quantised."""
        return self._data.view(dtypes.numpy_type("bf16")) if self.dtype == "bf16" else self._data

    @property
    def bytes(self) -> np.ndarray:
        """The same memory, flat. Unlike `data`, it needs no import for bf16."""
        return self._data.reshape(-1).view(np.uint8)

    def buffer(self, backend: "Backend") -> "Buffer":
        """Its one buffer on a device, made on first use."""
        if backend not in self._buffers:
            with backend.lock:
                if backend in self._buffers:  # another thread was making it
                    return self._buffers[backend]
                memory, _, _ = self._buffers[backend] = backend.store(self)
            values = self._values
            kept = isinstance(memory, np.ndarray) and np.may_share_memory(memory, values)
            if values is not None and not kept:
                release_pages(values)
                self._values = None if self._read else values
        return self._buffers[backend]


class Literal(Const):
    """A Python scalar in a graph."""

    __slots__ = ()

    def __init__(self, value: float, dtype: str = "f32") -> None:
        super().__init__(dtypes.convert("scalar", np.asarray(value), dtype), (), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Literal, (self.literal, self.dtype)

    @property
    def literal(self) -> float:
        return self._data.item()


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
        self._buffers: WeakKeyDictionary[Backend, Buffer] = WeakKeyDictionary()
        self._lock = threading.RLock()
        self.holder: Backend | None = None

    def __copy__(self) -> "State":
        return copy.deepcopy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle has the current values, and memory of its own."""
        with self._still():
            values = None if self.holder is None and self._host is None else self.read()
        traits = self.name, self.boolean, self.is_added_to_scores
        return _restored, (values, self.shape, self.dtype, *traits)

    def buffer(self, backend: "Backend") -> "Buffer":
        """Its one buffer on a device. Only the holder's has the current values."""
        if backend not in self._buffers:
            self._buffers.setdefault(backend, backend.allocate(self.nbytes))  # threads may race
        return self._buffers[backend]

    def has_buffer(self, backend: "Backend") -> bool:
        return backend in self._buffers

    def move_to(self, backend: "Backend") -> None:
        with self._still(backend):
            if self.holder is not backend:
                values = self._host if self.holder is None else self.read()
                if values is not None:
                    backend.write(self.buffer(backend), values)
                self._host, self.holder = None, backend

    @contextlib.contextmanager
    def _still(self, target: "Backend | None" = None) -> Iterator[None]:
        """No other thread moves or changes it meanwhile. Locks are taken in a plan's order."""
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
        with self._still():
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
        with self._still():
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


def input(name: str, shape: Any, dtype: str = "f32") -> Tensor:
    """A value that the caller passes to the plan under `name`."""
    if not isinstance(name, str) or not name:
        raise ShapeError(f"input: the first argument is its name; got {name!r}")
    who = f"input {name!r}"
    tensor = Tensor(INPUT, as_shape(who, shape), dtypes.check_dtype(who, dtype, dtypes.PLAIN))
    tensor.name = name
    return tensor


def const(
    values: Any, dtype: str | None = None, shape: Any = None, name: str | None = None
) -> Tensor:
    """Fixed values, such as weights.

    Numbers are converted or quantised to `dtype`. Bytes that are already quantised come as uint8
    with their `shape`. Both are copied unless their memory is read-only, as a mapped file's is;
    but an array that owns such bytes is made read-only instead.
    A function that returns the values comes with `dtype` and `shape`, and is called only when a
    device needs them.
    """
    who = f"const {name!r}" if name else "const"
    if callable(values):
        if dtype is None or shape is None:
            raise ShapeError(f"{who}: a function needs the dtype= and shape= of its values")
        dtype, shape = dtypes.check_dtype(who, dtype), as_shape(who, shape)
        _check_rows(who, shape, dtype)
        return Const(lambda: _called(who, values, dtype, shape), shape, dtype, name)
    return _made(who, _given(who, values), dtype, shape, name)


def _given(who: str, values: Any) -> np.ndarray:
    if isinstance(values, bytes | bytearray | memoryview):
        values = np.frombuffer(values, np.uint8)
    return arrays.as_numbers(who, values)


def _called(who: str, function: Callable[[], Any], dtype: str, shape: Shape) -> Const:
    """Bytes that a function returns are the const's to keep, as a model's weights are."""
    array = _given(who, function())
    is_raw = array.dtype == np.uint8 and array.size == dtypes.nbytes(shape, dtype)
    keeps = is_raw and (dtype in dtypes.QUANTISED or not array.flags.writeable)
    return _made(who, array, dtype, shape, None, keeps)


def _made(
    who: str,
    array: np.ndarray,
    dtype: str | None,
    shape: Any,
    name: str | None,
    keeps: bool = False,
) -> Const:
    dtype = dtypes.check_dtype(who, dtypes.natural_dtype(array) if dtype is None else dtype)
    sizes = array.shape if shape is None else as_shape(who, shape)
    if dtype in dtypes.QUANTISED:
        if array.dtype == np.uint8 and shape is None:
            raise ShapeError(f"{who}: bytes of {dtype} need shape=, the shape of their values")
        data = _blocks(who, array, sizes, dtype)
        if array.base is None and not keeps and np.may_share_memory(data, array):
            array.flags.writeable = False
    elif array.dtype == np.uint8 and array.size != Layout.dense(sizes).size:
        kind = np.uint16 if dtype == "bf16" else dtypes.numpy_type(dtype)  # see `Const.bytes`
        data = _checked_bytes(who, array, sizes, dtype).view(kind).reshape(sizes)
    else:
        data = dtypes.convert(who, _reshaped(who, array, sizes), dtype)
    if np.may_share_memory(data, array) and not keeps and not arrays.is_immutable(array):
        data = data.copy()
    return Const(np.require(data, requirements=("C", "A")), sizes, dtype, name, array.dtype == bool)


def _reshaped(who: str, array: np.ndarray, shape: Shape) -> np.ndarray:
    if array.size != Layout.dense(shape).size:
        raise ShapeError(f"{who}: the {array.size} values of {array.shape} do not fill {shape}")
    return array.reshape(shape)


def _checked_bytes(who: str, array: np.ndarray, shape: Shape, dtype: str) -> np.ndarray:
    expected = dtypes.nbytes(shape, dtype)
    if array.size != expected:
        raise ShapeError(f"{who}: {shape} of {dtype} takes {expected} bytes; got {array.size}")
    return np.ascontiguousarray(array).reshape(-1)


def _check_rows(who: str, shape: Shape, dtype: str) -> None:
    block = dtypes.BLOCKS[dtype].values
    if block > 1 and (not shape or shape[-1] % block):
        raise ShapeError(f"{who}: rows of {dtype} hold a multiple of {block} values; got {shape}")


def _blocks(who: str, array: np.ndarray, shape: Shape, dtype: str) -> np.ndarray:
    _check_rows(who, shape, dtype)
    if array.dtype != np.uint8:
        values = _reshaped(who, array, shape)
        if not np.isfinite(values).all():
            raise ShapeError(f"{who}: {dtype} cannot hold NaN or infinity")
        array = dtypes.quantise(who, values, dtype) if values.size else np.zeros(0, np.uint8)
    rows = (*shape[:-1], dtypes.nbytes(shape[-1:], dtype))
    return _checked_bytes(who, array, shape, dtype).reshape(rows)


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


def as_tensor(who: str, value: Operand, target: str = "f32") -> Tensor:
    """An op's operand: a tensor as it is, a number as a literal, an array as a const.

    A number must be an integer, and stays one, if the `target` that it is written to is i32.
    """
    if isinstance(value, Tensor):
        return value
    if isinstance(value, bool):
        raise ShapeError(f"{who}: got {value}, not a number; to compare values, use gg.equal")
    if isinstance(value, int | float | np.integer | np.floating):
        return scalar(who, value, "i32" if target == "i32" else "f32")
    if isinstance(value, np.ndarray) or hasattr(value, "__dlpack__"):
        return _made(who, arrays.as_numbers(who, value), None, None, None)
    raise ShapeError(f"{who}: expected a tensor, an array or a number; got {type(value).__name__}")


def scalar(who: str, value: Any, dtype: str = "f32") -> Literal:
    """A caller's number. A float type may round it, but not to infinity."""
    try:
        wide = np.asarray(float(value))
    except OverflowError:
        raise ShapeError(f"{who}: {dtype} cannot hold an integer of that size") from None
    return Literal(dtypes.convert(who, wide, dtype).item(), dtype)
