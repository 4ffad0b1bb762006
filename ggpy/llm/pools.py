"""The memory of all a model's sequences: a slot for each, in states that its plans share."""

import itertools
from dataclasses import dataclass

import numpy as np

import ggpy as gg


@dataclass(frozen=True, eq=False)
class Pool:
    """Names a state of `[slots, *shape]`, or of `[slots, length, *shape]` if it is per token."""

    name: str
    shape: tuple[int, ...]
    dtype: type[np.floating]
    per_token: bool

    def zeros(self, slots: int, length: int) -> np.ndarray:
        """A broadcast view, so that it takes no host memory."""
        leading = (slots, length) if self.per_token else (slots,)
        return np.broadcast_to(self.dtype(0), leading + self.shape)


class Pools:
    def __init__(self, pools: list[Pool], length: int) -> None:
        self.slots = 1
        self.length = length
        self.states = {pool: gg.state(pool.zeros(1, length), name=pool.name) for pool in pools}
        # `Sequence.close` discards from this at any moment, as the collector may call it.
        self.taken: set[int] = set()

    def free_slots(self, count: int) -> list[int]:
        """The lowest free slots; they may lie past `slots`, until `grow`."""
        free = (slot for slot in itertools.count() if slot not in self.taken)
        return list(itertools.islice(free, count))

    def take(self, slot: int) -> None:
        # Overwrite: the last owner, or padding, may have left NaN here.
        for pool, state in self.states.items():
            state.write(pool.zeros(1, self.length)[0], index=slot)
        self.taken.add(slot)

    def grow(self, slots: int, length: int) -> None:
        """Move to larger states. If memory runs out on the way, the old ones stay in use."""
        states = dict(self.states)
        for pool, old in self.states.items():
            zeros = pool.zeros(slots, length)
            if zeros.shape == old.shape:
                continue
            states[pool] = new = gg.state(zeros, name=pool.name)
            for slot in list(self.taken):
                where = (slot, slice(self.length)) if pool.per_token else slot
                new.write(old.read(index=slot), index=where)
        self.states, self.slots, self.length = states, slots, length

    def read_recurrent(self, slot: int) -> np.ndarray:
        parts = [self.states[pool].read(index=slot).ravel() for pool in self._recurrent()]
        return np.concatenate(parts) if parts else np.zeros(0, np.float32)

    def write_recurrent(self, slot: int, flat: np.ndarray) -> None:
        pools = self._recurrent()
        ends = np.cumsum([0] + [np.prod(pool.shape) for pool in pools])
        if flat.shape != (ends[-1],):
            raise gg.ShapeError(f"state: expected shape ({ends[-1]},), got {flat.shape}")
        for pool, start, end in zip(pools, ends, ends[1:]):
            self.states[pool].write(flat[start:end].reshape(pool.shape), index=slot)

    def _recurrent(self) -> list[Pool]:
        return [pool for pool in self.states if not pool.per_token]
