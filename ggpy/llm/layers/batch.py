"""`Batch`: a step's inputs, and a layer's access to its KV caches and recurrent states."""

from collections.abc import Callable

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.cache import overflow
from ggpy.llm.cache.pools import Pool, Pools


class Batch:
    """The inputs of a step of `[sequences, tokens]`, and the updates that it makes.

    Slots and positions are inputs, so one plan serves any sequences at any position.
    Padding tokens follow a sequence's real ones, and padding sequences sit in free slots.
    """

    def __init__(self, pools: Pools, sequences: int, tokens: int) -> None:
        self.tokens = gg.input("tokens", (sequences, tokens), "i32")
        self.positions = gg.input("positions", (sequences, tokens), "i32")
        self.slots = gg.input("slots", (sequences,), "i32")
        self.lengths = gg.input("lengths", (sequences,), "i32") if tokens > 1 else None
        self.carried: dict[str, Tensor] = {}  # what a layer leaves for later layers
        self.updates: dict[gg.State, Tensor] = {}
        self._states = pools.states
        self._last_rows = gg.input("last_rows", (sequences,), "i32")
        self._cache_rows = gg.input("cache_rows", (sequences, tokens), "i32")

    def last(self, x: Tensor) -> Tensor:
        """`[sequences, width]`: the row of each sequence's last real token."""
        rows = x.reshape(-1, x.shape[-1])
        return rows if x.shape[1] == 1 else gg.get_rows(rows, self._last_rows)

    def previous(self, pool: Pool, x: Tensor) -> Tensor:
        """`x` one token earlier; the pool carries the last row over to the next step."""
        state = self._states[pool]
        self._update(pool, gg.set_rows(state, self.last(x), self.slots))
        remembered = gg.get_rows(state, self.slots)[:, None]
        return remembered if x.shape[1] == 1 else gg.concat(remembered, x[:, :-1], 1)

    def convolve(self, pool: Pool, x: Tensor, taps: Tensor) -> Tensor:
        """Each channel convolved with `taps[count, channels]`; the pool has `count - 1` rows."""
        earlier = self._states[pool].mT
        out, state = gg.ssm_conv(x.mT, taps.mT, earlier, slots=self.slots, lengths=self.lengths)
        self._update(pool, state.mT)
        return out

    def recur(
        self, pool: Pool, op: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor
    ) -> Tensor:
        """The output of a recurrence, such as `gg.rwkv_wkv7`, whose state is in the pool."""
        out, state = op(*inputs, self._states[pool], slots=self.slots, lengths=self.lengths)
        self._update(pool, state)
        return out

    def attend(self, keys: Pool, values: Pool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Causal attention over all tokens so far, on `[sequences, tokens, heads, size]`."""
        return self._attend(q, self._append(keys, k), self._append(values, v), q.shape[-1] ** -0.5)

    def attend_to_latents(
        self, pool: Pool, q: Tensor, k: Tensor, value_size: int, scale: float
    ) -> Tensor:
        """The same, where all heads share `k[sequences, tokens, size]`, which starts with `v`."""
        cache = self._append(pool, k[:, :, None])
        return self._attend(q, cache, cache[..., :value_size], scale)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        q = q.transpose(0, 2, 1, 3)
        return gg.flash_attn_ext(q, k, v, scale=scale, slots=self.slots, positions=self.positions)

    def _append(self, pool: Pool, x: Tensor) -> Tensor:
        """Store the new rows, and view the whole cache as `[slots, heads, length, size]`."""
        slots, length, width = self._states[pool].shape
        table = self._states[pool].reshape(-1, width)
        rows = overflow.marked(x) if table.dtype == "f16" else x
        table = gg.set_rows(table, rows.reshape(*x.shape[:2], width), self._cache_rows)
        self._update(pool, table.reshape(slots, length, width))
        return table.reshape(slots, length, *x.shape[2:]).transpose(0, 2, 1, 3)

    def _update(self, pool: Pool, value: Tensor) -> None:
        if self._states[pool] in self.updates:
            raise gg.Error(f"the pool {pool.name!r} is used twice in a step; give each use its own")
        self.updates[self._states[pool]] = value
