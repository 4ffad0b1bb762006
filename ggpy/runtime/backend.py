"""The interface that a backend implements."""

import abc
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ggpy.errors import BackendError
from ggpy.fusion.registry import Registry
from ggpy.fusion.span import Options, Span
from ggpy.graph import dtypes
from ggpy.graph.const import Const
from ggpy.graph.dims import Sizes, Undecided
from ggpy.graph.storage import Buffer
from ggpy.graph.tensor import Tensor
from ggpy.rounding import round_up
from ggpy.runtime.uploads import Uploader

_lock_orders = itertools.count(0, -1)


class Run(NamedTuple):
    """Run a span. `launch` is whatever its kernel returned."""

    span: Span
    launch: Any


class Copy(NamedTuple):
    """Copy bytes between two buffers of one size on the same device."""

    source: Buffer
    destination: Buffer

    def at(self, sizes: Sizes) -> "Copy":
        return Copy(*(x.part(0, sizes(x.nbytes)) for x in self))


Task = Run | Copy
Buffers = Callable[[Tensor], Buffer]
"""Where a span's input or output lies."""
Recording = Callable[[Sizes], Callable[[], None]]
"""Gives the function that runs some tasks at a call's sizes. A plan keeps that for later calls."""


@dataclass(frozen=True)
class Rates:
    """A device's speeds, for the scheduler's cost model."""

    launch: float  # seconds that a launch costs, however small
    bandwidth: float  # bytes a second
    flops: float  # a second, outside matmuls
    matmul_flops: float


class Backend(abc.ABC):
    """One device. Name a subclass in the `ggpy.backends` entry point group, and ggpy finds it.

    Creating one raises `BackendError`, with the remedy, where it cannot run. Work may be queued,
    but takes effect in the order asked for, and `read` waits for it.
    """

    registry: ClassVar[Registry]
    rates = Rates(launch=2e-6, bandwidth=10e9, flops=2e9, matmul_flops=20e9)
    description = ""
    hardware = ""
    """The key of its tuning file, if that is not the description. It must never change."""
    priority = 0
    """`backend=None` picks the highest; a negative one is used only by name."""
    host = False
    """Whether it computes on the CPU, and so can take the ops that others cannot run."""
    asks_device = False
    """Whether what it supports depends on its device. Each object then has a `registry` of its own,
    and `ggpy ops` opens the device, and only when the backend is named."""
    alignment = 256
    """Every tensor's buffer starts at a multiple of this, from its allocation."""
    guard = 0
    """Bytes left unused after each tensor of an arena, where a stray write can be seen."""
    growth_bytes = 0
    """The unit in which `extend` adds memory in place, or 0 if it has to move the buffer."""
    link_bandwidth = 0.0
    """The bytes a second at which its `uploader` streams weights, or 0 if it has none."""
    panel_rows = 0
    """On a host whose weights may stream: the rows that `store` interleaves, a multiple of 4.

    A panel of a quantised const holds block after block. A block holds GGUF's fields in order, and
    a field its words, or its one or two bytes, each for all the rows. Other consts are unchanged.
    """
    speedup = 1.0
    """How many times its `rates` it reaches in matmuls, as a CPU with more cores does. Offload goes
    by this until the device is tuned."""
    max_span_nodes = 96
    attention_types: Sequence[str] = ("f32",)
    """The types of keys and values that its attention kernel shares among many queries: "f32" for
    any floats, and "f16" if it is quicker with those in fast precision."""
    tile_shapes: Sequence[str] = ()
    """The shapes of its matmul tiles, if it chooses among several. `compile(form=)` forces one, and
    `ggpy tune` measures each."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.lock = threading.RLock()
        self.lock_order = next(_lock_orders)
        """To avoid deadlock, several backends' locks are taken in this order, newest first."""
        self.claim_scratch: Callable[[int], None] = lambda nbytes: None
        """`record` calls this before it allocates memory of its own, which a budget may refuse."""
        self.plan_scratch: dict[Hashable, Buffer] | None = None
        """What `scratch_allocator` has given to the plan that is being recorded."""
        self.favours_start = False
        """Set by a short-lived process: an early first result is worth a little speed after it."""

    def __repr__(self) -> str:
        return f"<backend {self.name}>"

    @classmethod
    def open(cls, family: str, index: int) -> Self:
        """Device `index` of this kind. Override this and `count` if there can be several."""
        if index:
            raise BackendError(f"{family}:{index}: there is only one {family} device")
        return cls(family)

    @classmethod
    def count(cls) -> int:
        return 1

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Zeroed memory."""

    @abc.abstractmethod
    def write(self, buffer: Buffer, values: np.ndarray) -> None:
        """Fill the buffer from a contiguous array of its size, which the caller may then reuse."""

    @abc.abstractmethod
    def read(self, buffer: Buffer) -> np.ndarray:
        """The buffer's bytes, in a uint8 array of the caller's own."""

    @abc.abstractmethod
    def record(
        self, tasks: Sequence[Task], buffers: Buffers, options: Options
    ) -> Callable[[], None]:
        """A function that runs the tasks in order, each time it is called."""

    def read_later(self, buffer: Buffer) -> Callable[[], np.ndarray]:
        """Queue a `read`. The function waits for it and not for later work; any thread calls it."""
        data = self.read(buffer)
        return lambda: data

    def reader(self, buffers: Sequence[Buffer]) -> Callable[[], Sequence[np.ndarray]]:
        """A function that reads them all, for a copy to another backend. Its arrays need only last
        until this backend is next used."""
        return lambda: [wait() for wait in [self.read_later(x) for x in buffers]]

    def scratch_allocator(self, allocate: Callable[[int], Buffer]) -> Callable[..., Buffer]:
        """For `record`: a function that gives at least so many bytes, claimed from the budget.

        A plan's recordings never run at once, so those that name the same `use` share memory.
        """
        claim, given = self.claim_scratch, {} if self.plan_scratch is None else self.plan_scratch

        def scratch(nbytes: int, use: Hashable = None) -> Buffer:
            if use not in given or given[use].nbytes < nbytes:
                claim(nbytes)
                given[use] = allocate(nbytes)
            return given[use]

        return scratch

    def record_dims(self, tasks: Sequence[Task], buffers: Buffers, options: Options) -> Recording:
        """`record`, for spans and copies whose sizes depend on dims.

        Without this, each size gets a plan with fixed shapes.
        """
        raise Undecided(f"{self.name} takes only fixed shapes")

    def compile_ahead(self, runs: Sequence[Run], buffers: Buffers) -> None:  # noqa: B027
        """Compile the kernels that only some sizes of these spans need, so that no call has to."""

    def reserve(self, nbytes: int, most: int) -> Buffer:
        """Zeroed memory that `extend` may grow to `most` bytes."""
        return self.allocate(nbytes)

    def extend(self, buffer: Buffer, nbytes: int) -> Buffer:
        """A reserved buffer with zeros added. It has the same `memory` if it did not move."""
        larger = self.allocate(nbytes)
        copy = Copy(buffer, larger.part(0, buffer.nbytes))
        self.record([copy], lambda tensor: buffer, Options())()
        self.read(larger.part(0, min(nbytes, 4)))  # so that the copy ends before the old one goes
        return larger

    def store(self, const: Const) -> Buffer:
        """A const's one buffer here. It may be repacked, in a way that all kernels read."""
        buffer = self.allocate(const.nbytes)
        if const.nbytes:
            self.write(buffer, const.bytes)
        return buffer

    def stored_bytes(self, const: Const) -> int:
        """The size of the buffer that a const streams into."""
        return const.nbytes

    def uploader(self, ring_bytes: int) -> Uploader:
        """For a device with a `link_bandwidth`. It may allocate up to `ring_bytes` there."""
        raise NotImplementedError

    def free_memory(self) -> int | None:
        """The bytes that can still be allocated, if known."""
        return None

    def footprint(self, nbytes: int) -> int:
        """What an allocation of this size takes from the device."""
        return round_up(nbytes, self.alignment)

    def adopt(self, buffer: Buffer, tensor: Tensor, value: Any) -> bool:
        """Fill an input from a DLPack array of its shape, if that is on this device already."""
        return False

    def export(self, buffer: Buffer, tensor: Tensor) -> Any:
        """A copy of an output as a DLPack array, left on this device if that is possible."""
        return self.fetch(buffer, tensor)

    def fetch(self, buffer: Buffer, tensor: Tensor) -> np.ndarray:
        """A copy of a whole tensor, as a NumPy array."""
        kind = dtypes.numpy_type(tensor.dtype)
        if not tensor.size:
            return np.empty(tensor.shape, kind)
        return np.ndarray(tensor.shape, kind, self.read(buffer))

    def run_and_fetch(
        self, replay: Callable[[], None], buffer: Buffer, tensor: Tensor
    ) -> np.ndarray:
        """Run a recording, and `fetch` a tensor that its last span writes whole. Nothing else reads
        the buffer, so that span may write to the host instead."""
        replay()
        return self.fetch(buffer, tensor)

    def fetch_later(self, buffer: Buffer, tensor: Tensor) -> Callable[[], np.ndarray]:
        """`fetch` through `read_later`, of a tensor that is not empty."""
        kind, data = dtypes.numpy_type(tensor.dtype), self.read_later(buffer)
        return lambda: np.ndarray(tensor.shape, kind, data())
