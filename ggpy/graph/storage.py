"""Device memory as consts and states see it. Every `gg.Backend` is a `Storage`."""

from typing import Any, NamedTuple, Protocol

import numpy as np


class Buffer(NamedTuple):
    """A range of bytes in one of a backend's allocations, which lives as long as it is held."""

    memory: Any
    offset: int
    nbytes: int

    def part(self, offset: int, nbytes: int) -> "Buffer":
        return Buffer(self.memory, self.offset + offset, nbytes)


class Storage(Protocol):
    lock: Any
    lock_order: int

    def allocate(self, nbytes: int) -> Buffer: ...

    def write(self, buffer: Buffer, values: np.ndarray) -> None: ...

    def store(self, const: Any) -> Buffer: ...
