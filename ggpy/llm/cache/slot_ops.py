"""Copies and clears slots on their device, with small plans that take the slots as inputs."""

from collections import defaultdict
from typing import Any

import numpy as np

import ggpy as gg
from ggpy.llm.cache.pools import DeviceMap, Pool, Pools

# How many rows of a cache one run moves: a rollback clears few, and a fork copies many.
_FEW_ROWS, _MANY_ROWS = 64, 512


class SlotOps:
    """Clearing writes zeros rather than multiplying by zero, since the old values may be NaN."""

    def __init__(
        self, live: Pools, checkpoints: Pools, device_map: DeviceMap, options: dict[str, Any]
    ) -> None:
        self._live = live
        self._checkpoints = checkpoints
        self._device_map = device_map  # used until a step has placed the pools
        self._options: dict[str, Any] = {name: options.get(name) for name in ("threads", "budgets")}
        self._plans: dict[tuple[object, ...], list[gg.Plan]] = {}

    def forget(self, pools: Pools) -> None:
        """Drop the plans that hold the states of these pools, which are about to grow."""
        self._plans = {key: plans for key, plans in self._plans.items() if pools not in key}

    def prepare(self) -> None:
        """Build now what `clear` and `fork` need, so that a sequence may join at any time."""
        live = self._live
        self._plans_for(live, live, live.recurrent, 1)
        self._plans_for(live, live, live.caches, min(_MANY_ROWS, live.length))

    def _copy_recurrent(
        self, source: Pools, slot: int, target: Pools, to: int, keep: bool = True
    ) -> None:
        for plan in self._plans_for(source, target, source.recurrent, 1):
            plan(sources=[slot], targets=[to], kept=[[int(keep)]])

    def prepare_snapshot(self) -> None:
        self._plans_for(self._live, self._checkpoints, self._live.recurrent, 1)

    def snapshot(self, slot: int, to: int) -> None:
        """Copy the recurrent states to slot `to` of the checkpoint pool."""
        self._copy_recurrent(self._live, slot, self._checkpoints, to)

    def fork(self, slot: int, to: int, length: int) -> None:
        """Copy a sequence to slot `to`, which must be clear."""
        self._copy_recurrent(self._live, slot, self._live, to)
        if self._live.caches:
            self._live.written[to] = length
            self._copy_caches(slot, to, range(length), length, _MANY_ROWS)

    def clear(self, slot: int) -> None:
        self._copy_recurrent(self._live, slot, self._live, slot, keep=False)
        self._truncate(slot, 0, _MANY_ROWS)

    def prepare_rewind(self, snapshot: int | None) -> None:
        live = self._live
        self._plans_for(live, live, live.caches, min(_FEW_ROWS, live.length))
        if snapshot is not None:
            self._plans_for(self._checkpoints, live, live.recurrent, 1)

    def rewind(self, slot: int, length: int, snapshot: int | None) -> None:
        """Keep `length` rows of the caches, and take the recurrent states from a snapshot."""
        if snapshot is not None:
            self._copy_recurrent(self._checkpoints, snapshot, self._live, slot)
        self._truncate(slot, length, _FEW_ROWS)

    def _truncate(self, slot: int, length: int, at_once: int) -> None:
        """Clear the rows of the caches from `length` on."""
        written = self._live.written
        self._copy_caches(slot, slot, range(length, written[slot]), length, at_once)
        written[slot] = min(written[slot], length)

    def _copy_caches(self, slot: int, to: int, rows: range, length: int, at_once: int) -> None:
        """Copy at least these rows, with zeros for those from `length` on."""
        live, count = self._live, min(at_once, self._live.length)
        for start in rows[::count]:
            positions = np.arange(count) + min(start, live.length - count)
            for plan in self._plans_for(live, live, live.caches, count):
                plan(
                    sources=positions + slot * live.length,
                    targets=positions + to * live.length,
                    kept=(positions < length).astype(np.int32)[:, None],
                )

    def _plans_for(
        self, source: Pools, target: Pools, pools: list[Pool], count: int
    ) -> list[gg.Plan]:
        """A plan for each device that holds some of the pools, as a model may be split."""
        devices = [self._live.states[pool].holder or self._device_map[pool] for pool in pools]
        key = (source, target, count, *pools[:1], *devices)
        if key not in self._plans:
            self._plans[key] = self._compile(source, target, dict(zip(pools, devices)), count)
        return self._plans[key]

    def _compile(
        self, source: Pools, target: Pools, device_map: DeviceMap, count: int
    ) -> list[gg.Plan]:
        sources, targets = (gg.input(name, (count,), "i32") for name in ("sources", "targets"))
        kept = gg.input("kept", (count, 1))
        updates: dict[gg.Backend, dict[gg.State, gg.Tensor]] = defaultdict(dict)
        for pool, device in device_map.items():
            if not pool.size:  # such as that of a convolution with one tap
                continue
            state = target.states[pool]
            rows = gg.get_rows(source.states[pool].reshape(-1, pool.size), sources)
            table = gg.set_rows(state.reshape(-1, pool.size), gg.where(kept, rows, 0.0), targets)
            updates[device][state] = table.reshape(state.shape)
        return [
            gg.compile([], device, updates=own, **self._options) for device, own in updates.items()
        ]
