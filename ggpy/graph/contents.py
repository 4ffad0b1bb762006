"""Where a state's values are: on the host at first, and then on one device at a time."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ggpy.graph import dtypes
from ggpy.graph.layout import Shape
from ggpy.graph.storage import Buffer, Region, Storage
from ggpy.rounding import round_up


class Contents:
    """`shape` is the present one, and it may grow to `most_bytes`. `None` stands for zeros."""

    def __init__(
        self, values: np.ndarray | None, shape: Shape, dtype: str, most_bytes: int
    ) -> None:
        self.shape, self.dtype, self._most_bytes = shape, dtype, most_bytes
        self._can_grow = self.nbytes < most_bytes
        self.holder: Any = None
        self.regions: WeakKeyDictionary[Storage, Region] = WeakKeyDictionary()
        self._host = values  # until a device holds them
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        return dtypes.nbytes(self.shape, self.dtype)

    @property
    def is_blank(self) -> bool:
        return self.holder is None and self._host is None

    def bytes_for(self, rows: int) -> int:
        return dtypes.nbytes((rows, *self.shape[1:]), self.dtype)

    def bytes_on(self, backend: Storage, nbytes: int) -> int:
        """What so many bytes of it take there."""
        return round_up(nbytes, self._can_grow * backend.growth_bytes or 1)

    def region(self, backend: Storage) -> Region:
        if backend not in self.regions:
            with self.locked(backend):
                if backend not in self.regions:
                    self.regions[backend] = Region(self._allocated(backend))
        return self.regions[backend]

    def _allocated(self, backend: Storage) -> Buffer:
        if not self._can_grow:
            return backend.allocate(self.nbytes)
        return backend.reserve(max(self.nbytes, 1), self._most_bytes)

    def make_room(self, rows: int) -> None:
        nbytes = self.bytes_for(rows)
        for backend, region in list(self.regions.items()):
            with backend.lock:
                if region.buffer.nbytes < nbytes:
                    region.replace(backend.extend(region.buffer, nbytes))

    def set_rows(self, rows: int) -> None:
        with self.locked():
            self.shape = (int(rows), *self.shape[1:])
            if self._host is not None:
                old, self._host = self._host, np.zeros(self.shape, self._host.dtype)
                self._host[: len(old)] = old

    def move_to(self, backend: Storage) -> None:
        with self.locked(backend):
            if self.holder is not backend:
                values = self._host
                if self.holder is not None:
                    values = self.fetch(0, int(np.prod(self.shape)))
                if values is not None:
                    backend.write(self.region(backend).buffer.part(0, self.nbytes), values)
                self._host, self.holder = None, backend

    @contextlib.contextmanager
    def locked(self, target: Storage | None = None) -> Iterator[None]:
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

    def fetch(self, low: int, high: int) -> np.ndarray:
        """A copy of some elements, counted in flat order."""
        kind = dtypes.numpy_type(self.dtype)
        if self.holder is None or low == high:
            if self._host is None:
                return np.zeros(high - low, kind)
            return self._host.reshape(-1)[low:high].copy()
        buffer = self.region(self.holder).buffer
        part = buffer.part(low * kind.itemsize, (high - low) * kind.itemsize)
        return self.holder.read(part).view(kind)

    def put(self, low: int, values: np.ndarray) -> None:
        if self.holder is None:
            if self._host is None:
                self._host = np.zeros(self.shape, values.dtype)
            self._host.reshape(-1)[low : low + values.size] = values.reshape(-1)
        elif values.size:
            buffer = self.region(self.holder).buffer
            self.holder.write(buffer.part(low * values.itemsize, values.nbytes), values)
