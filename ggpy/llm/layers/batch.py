"""`Batch`: a step's inputs, and a layer's access to its KV caches and recurrent states."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.cache import encoding
from ggpy.llm.cache.pools import PAGES, WINDOW_PAGES, Pool, States, most_rows, new_states

CACHE_ROWS = {PAGES: "cache_rows", WINDOW_PAGES: "window_rows"}
"""For the input of each page table, that of the rows which the step writes."""


class BatchShape(NamedTuple):
    """Any size may be a dim."""

    sequences: int = 1
    tokens: int | None = None  # of all sequences together; None is one token of each
    logit_rows: int = 1  # in a ragged step
    table_width: int = 1


class Batch:
    """The inputs of a step, and the updates that it makes.

    Activations are `[sequences, 1, width]` in a decode step. In a ragged step they are
    `[1, tokens, width]`, with one sequence's tokens after another's. Slots, pages and positions are
    inputs, so one plan serves any sequences at any position.
    """

    def __init__(self, states: States, shape: BatchShape) -> None:
        sequences, tokens = shape.sequences, shape.tokens
        axes = (sequences, 1) if tokens is None else (1, tokens)
        self.shape = shape
        self.states = states
        self.input_names: set[str] = set()
        self.tokens = self._input("tokens", *axes)
        self.positions = self._input("positions", *axes)
        self.carried: dict[str, Tensor] = {}  # what a layer leaves for later layers
        self.updates: dict[gg.State, Tensor] = {}
        self.head_sizes: dict[Pool, tuple[int, ...]] = {}  # those that each cache is read with
        self.attended: list[Pool] = []  # the caches of keys that have been read
        self._slots = self._input("slots", sequences)
        self._pages = {x: self._input(x, sequences, shape.table_width) for x in CACHE_ROWS}
        self._cache_rows = {x: self._input(name, *axes) for x, name in CACHE_ROWS.items()}
        self._appended: dict[Pool, list[Tensor]] = {}
        self._offsets = None if tokens is None else self._input("offsets", sequences + 1)
        self._last_rows = self._input("last_rows", sequences)
        self._logit_rows = self._input("logit_rows", shape.logit_rows)
        self._token_slots = self._input("token_slots", *axes)
        self._previous_rows = self._input("previous_rows", *axes)
        self._is_first = self._input("is_first", *axes, 1, dtype="f32")  # of its sequence's tokens
        self._is_long = self._input("is_long", *axes, dtype="f32")

    def _input(self, name: str, *shape: int, dtype: str = "i32") -> Tensor:
        self.input_names.add(name)
        return gg.input(name, shape, dtype)

    @classmethod
    def blank(cls, pools: list[Pool], shape: BatchShape) -> "Batch":
        """One with states of its own, for a graph that is only looked at."""
        return cls(new_states(pools, 1, gg.dim("rows", most_rows(pools))), shape)

    def logit_rows(self, x: Tensor) -> Tensor:
        """`[rows, width]`: those whose logits are wanted, which are each sequence's last."""
        rows = x.reshape(-1, x.shape[-1])
        return rows if self.shape.tokens is None else gg.get_rows(rows, self._logit_rows)

    def is_long(self, short_context: int) -> Tensor:
        """For each token, whether its sequence ends beyond the network's `short_context`."""
        return self._is_long

    def previous(self, pool: Pool, x: Tensor) -> Tensor:
        """`x` one token earlier; the pool carries the last row over to the next step."""
        state, rows = self.states[pool][0], x.reshape(-1, x.shape[-1])
        if self.shape.tokens is None:
            self._update(state, gg.set_rows(state, rows, self._slots))
            return gg.get_rows(state, self._slots)[:, None]
        self._update(state, gg.set_rows(state, gg.get_rows(rows, self._last_rows), self._slots))
        remembered = gg.get_rows(state, self._token_slots)
        return gg.where(self._is_first, remembered, gg.get_rows(rows, self._previous_rows))

    def convolve(self, pool: Pool, x: Tensor, taps: Tensor) -> Tensor:
        """Each channel convolved with `taps[count, channels]`; the pool has `count - 1` rows."""
        state = self.states[pool][0]
        out, new = gg.ssm_conv(x.mT, taps.mT, state.mT, slots=self._slots, offsets=self._offsets)
        self._update(state, new.mT)
        return out

    def recur(
        self, pool: Pool, op: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor
    ) -> Tensor:
        """The output of a recurrence, such as `gg.rwkv_wkv7`, whose state is in the pool."""
        state = self.states[pool][0]
        out, new = op(*inputs, state, slots=self._slots, offsets=self._offsets)
        self._update(state, new)
        return out

    def attend(
        self, keys: Pool, values: Pool, q: Tensor, k: Tensor, v: Tensor, **options: Any
    ) -> Tensor:
        """Causal attention on `[sequences, tokens, heads, size]`, within the pools' window.

        The options are `gg.paged_attn`'s `scale`, `logit_softcap` and `sinks`.
        """
        self.head_sizes[keys] = self.head_sizes[values] = (k.shape[-1], v.shape[-1])
        self._append(keys, k)
        self._append(values, v)
        return self.attend_again(keys, values, q, **options)

    def attend_again(self, keys: Pool, values: Pool, q: Tensor, **options: Any) -> Tensor:
        """The same, on caches that an earlier layer has written."""
        if keys not in self._appended or values not in self._appended:
            raise gg.Error(f"attend_again: no earlier layer of this step has written {keys.name!r}")
        if keys.window != values.window:
            raise gg.Error(f"attend: {keys.name!r} and {values.name!r} must have the same window")
        return self._attend(keys, q, self._appended[keys], self._appended[values], **options)

    def attend_to_latents(
        self, pool: Pool, q: Tensor, k: Tensor, value_size: int, scale: float
    ) -> Tensor:
        """The same, where all heads share `k[sequences, tokens, size]`, which starts with `v`."""
        self.head_sizes[pool] = (k.shape[-1], value_size)
        keys = self._append(pool, k[:, :, None])
        values = [x[..., : x.shape[-1] * value_size // k.shape[-1]] for x in keys]
        return self._attend(pool, q, keys, values, scale=scale)

    def _attend(
        self, pool: Pool, q: Tensor, k: list[Tensor], v: list[Tensor], **options: Any
    ) -> Tensor:
        self.attended.append(pool)
        k_scales, v_scales = (x[1] if len(x) > 1 else None for x in (k, v))
        options |= {"offsets": self._offsets, "window": pool.window}
        options |= {"k_scales": k_scales, "v_scales": v_scales}
        return gg.paged_attn(q, k[0], v[0], self._pages[pool.unit], self.positions, **options)

    def _append(self, pool: Pool, x: Tensor) -> list[Tensor]:
        """Store the new rows, and view the pool's states as `[pages, tokens, heads, size]`."""
        views, places = [], self._cache_rows[pool.unit]
        for state, rows in zip(self.states[pool], encoding.encode(pool, x), strict=True):
            pages, page_size, width = state.shape
            rows = rows.reshape(*x.shape[:2], width)
            table = gg.set_rows(state.reshape(pages * page_size, width), rows, places)
            self._update(state, table.reshape(state.shape))
            views.append(table.reshape(pages, page_size, x.shape[2], width // x.shape[2]))
        self._appended[pool] = views
        return views

    def _update(self, state: gg.State, value: Tensor) -> None:
        if state in self.updates:
            raise gg.Error(
                f"the pool {state.name!r} is used twice in a step; give each use its own"
            )
        self.updates[state] = value
