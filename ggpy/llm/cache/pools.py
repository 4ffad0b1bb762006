"""Pools of KV caches and recurrent states. Each sequence has a slot, and all plans share them."""

import itertools
import math
import weakref
from dataclasses import dataclass

import numpy as np

import ggpy as gg
from ggpy.rounding import power_above
from ggpy.runtime.budget import Budget

MOST_SEQUENCES = 512
"""In one step."""


def slots_for(sequences: int) -> int:
    """Slots for this many sequences and for padding, so that no step has to grow the pools."""
    most = power_above(sequences)
    return most + max(min(most, MOST_SEQUENCES) // 2 - 1, 0)


@dataclass(frozen=True, eq=False)
class Pool:
    """Includes slots for padding any batch, so that no step has to grow the pools."""

    name: str
    shape: tuple[int, ...]
    dtype: type[np.floating]
    per_token: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def zeros(self, slots: int, length: int) -> np.ndarray:
        """A broadcast view, so that it takes no host memory."""
        leading = (slots, length) if self.per_token else (slots,)
        return np.broadcast_to(self.dtype(0), leading + self.shape)


DeviceMap = dict[Pool, gg.Backend]


class Pools:
    def __init__(self, pools: list[Pool], length: int, slots: int = 1) -> None:
        self.slots = slots
        self.length = length
        self.states = {pool: gg.state(pool.zeros(slots, length), name=pool.name) for pool in pools}
        self.recurrent = [pool for pool in pools if not pool.per_token]
        self.caches = [pool for pool in pools if pool.per_token]
        self.recurrent_size = sum(pool.size for pool in self.recurrent)
        self.written = [0] * slots  # for each slot, the row from which its caches are all zero
        # The garbage collector may free a slot at any moment, through `SlotHandle`.
        self.taken: set[int] = set()

    def free_slots(self, count: int) -> list[int]:
        """The lowest free slots; they may lie past `slots`, until `grow`."""
        free = (slot for slot in itertools.count() if slot not in self.taken)
        return list(itertools.islice(free, count))

    def grow(self, slots: int, length: int, budget: Budget) -> None:
        """Move to larger states. If memory runs out on the way, the old ones stay in use."""
        states = dict(self.states)
        for pool, old in self.states.items():
            zeros = pool.zeros(slots, length)
            if zeros.shape == old.shape:
                continue
            states[pool] = new = gg.state(zeros, name=pool.name)
            if old.holder is not None:
                budget.charge(old.holder, {new: new.nbytes})
                new.buffer(old.holder)  # so that a lack of memory shows now
                new.move_to(old.holder)
            for slot in list(self.taken):
                where = (slot, slice(self.written[slot])) if pool.per_token else slot
                new.write(old.read(where), where)
        self.written += [0] * (slots - self.slots)
        self.states, self.slots, self.length = states, slots, length

    def read_recurrent(self, slot: int) -> np.ndarray:
        parts = [self.states[pool].read(slot).ravel() for pool in self.recurrent]
        return np.concatenate(parts) if parts else np.zeros(0, np.float32)

    def write_recurrent(self, slot: int, flat: np.ndarray) -> None:
        if flat.shape != (self.recurrent_size,):
            raise gg.ShapeError(f"state: expected shape ({self.recurrent_size},), got {flat.shape}")
        for pool in self.recurrent:
            self.states[pool].write(flat[: pool.size].reshape(pool.shape), slot)
            flat = flat[pool.size :]

    def read_caches(self, slot: int, length: int) -> list[np.ndarray]:
        return [self.states[pool].read((slot, slice(length))) for pool in self.caches]

    def write_caches(self, slot: int, caches: list[np.ndarray]) -> None:
        for pool, rows in zip(self.caches, caches, strict=True):
            self.written[slot] = max(self.written[slot], len(rows))
            self.states[pool].write(rows.astype(pool.dtype, copy=False), (slot, slice(len(rows))))


class SlotHandle:
    """Frees a slot when it is garbage collected. That takes no lock."""

    def __init__(self, pools: Pools, slot: int) -> None:
        self.slot = slot
        weakref.finalize(self, pools.taken.discard, slot)
