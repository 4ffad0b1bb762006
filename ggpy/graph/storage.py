"""Device memory as consts and states see it. Every `gg.Backend` is a `Storage`."""

from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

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
    growth_bytes: int

    def allocate(self, nbytes: int) -> Buffer: ...

    def reserve(self, nbytes: int, most: int) -> Buffer: ...

    def extend(self, buffer: Buffer, nbytes: int) -> Buffer: ...

    def write(self, buffer: Buffer, values: np.ndarray) -> None: ...

    def store(self, const: Any) -> Buffer: ...


class Region:
    """Memory that can grow. If it has to move for that, its users must record their work again."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.users: WeakSet[Any] = WeakSet()

    def replace(self, buffer: Buffer) -> None:
        """The caller holds the device's lock."""
        has_moved = buffer.memory is not self.buffer.memory
        self.buffer = buffer
        for user in list(self.users) if has_moved else ():
            user.forget_recordings()
