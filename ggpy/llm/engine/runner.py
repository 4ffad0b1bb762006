"""The model runner: pads prefill and decode to a few sizes of step, and grows the pools."""

import logging
import threading
from typing import Any, NamedTuple

import numpy as np

import ggpy as gg
from ggpy.llm.cache.pools import MOST_SEQUENCES, Pool, Pools, slots_for
from ggpy.llm.cache.slot_ops import SlotOps
from ggpy.llm.engine.placement import USUAL_LENGTH, place
from ggpy.llm.engine.step import Logits, SamplerBuffers, Step
from ggpy.llm.layers.network import Network
from ggpy.rounding import power_above
from ggpy.runtime.budget import Budget, NoRoomError
from ggpy.system.forks import pause_for_forks
from ggpy.system.mapped import MappedFile, unchanged

_log = logging.getLogger("ggpy.load")

_MOST_PADDING = 64  # past this, two steps cost less than one padded step
_FIRST_CACHE_LENGTH = 512


class PrefillChunk(NamedTuple):
    """The tokens that one step of a prefill takes."""

    step: Step
    tokens: list[int]


class Runner:
    """Callers hold `lock`, as all of a model's sequences share its pools and plans."""

    def __init__(
        self,
        network: Network,
        pools: list[Pool],
        weights: list[gg.Tensor],
        context: int | None,
        sequences: int,
        options: dict[str, Any],
    ) -> None:
        self._set_up(network, pools, context)
        self.sampler_buffers = SamplerBuffers(network.vocabulary)
        self._budget = Budget(options["backend"], options.get("budgets"), options.get("pin"))
        self._budget.make_room = self._steps.clear
        self._budget.advice = "; load the model with the sequences= and context= that it will have"
        self.options: dict[str, Any] = options | {"budgets": self._budget}
        length = context or self._within_context(USUAL_LENGTH)
        devices, self.largest_step = place(
            self._budget, network, self.pools, weights, sequences, length
        )
        self.slot_ops = SlotOps(self.pools, self.checkpoint_pool, devices, self.options)
        pause_for_forks(self.lock)

    def _set_up(self, network: Network, pools: list[Pool], context: int | None) -> None:
        if context and network.context and context > network.context:
            _log.warning("the model was trained on %d tokens, not %d", network.context, context)
        self.network = network
        self.context = context or network.context
        self.lock = threading.RLock()
        self.files: list[MappedFile] = []  # the mapped files that hold the weights
        self.pools = Pools(pools, self._within_context(_FIRST_CACHE_LENGTH))
        self.can_overflow = any(pool.dtype is np.float16 for pool in self.pools.caches)
        self.checkpoint_pool = Pools(self.pools.recurrent, 0)  # holds snapshots; no step reads it
        self._steps: dict[tuple[int, int, Logits], Step] = {}

    @property
    def on_one_accelerator(self) -> bool:
        """Whether one GPU runs the whole model. If not, the host takes part in every step."""
        budget = self._budget
        used = {budget.backends[0], *budget.pins.values(), *(budget.device_map or {}).values()}
        return len(used) == 1 and not used.pop().host

    @property
    def most_sequences(self) -> int:
        """In one step."""
        return min(self.largest_step, MOST_SEQUENCES)

    def take_slot(self) -> int:
        (slot,) = self.pools.free_slots(1)
        self._reserve_slots(slot + 1)
        self.slot_ops.prepare()
        self.slot_ops.clear(slot)
        self.pools.taken.add(slot)
        return slot

    def take_checkpoint_slot(self) -> int:
        self.reserve_checkpoints(1)
        (slot,) = self.checkpoint_pool.free_slots(1)
        self.checkpoint_pool.taken.add(slot)
        return slot

    def reserve_checkpoints(self, count: int) -> None:
        if (needed := len(self.checkpoint_pool.taken) + count) > self.checkpoint_pool.slots:
            self.grow(self.checkpoint_pool, power_above(needed), 0)

    def check_room(self, length: int, more: int) -> None:
        if self.context is not None and length + more > self.context:
            raise gg.Error(
                f"context: {length} tokens and {more} more do not fit in {self.context}; "
                "load the model with a larger context"
            )

    def reserve_length(self, length: int) -> None:
        if length > self.pools.length and self.pools.caches:
            self.grow(self.pools, self.pools.slots, self._within_context(power_above(length)))

    def chunk_sizes(self, start: int, count: int) -> list[int]:
        """The size of each prefill chunk. The caches grow once, for all of them."""
        self.check_room(start, count)
        sizes, end = [], start
        while count:
            width = min(power_above(count), self.largest_step)
            # Padding is written to the caches too, so it must fit in the context.
            overflows = self._within_context(start + width) < start + width
            if width - count > _MOST_PADDING or (width > count and overflows):
                width //= 2
            sizes.append(min(width, count))
            start, count, end = start + sizes[-1], count - sizes[-1], start + width
        self.reserve_length(end)
        return sizes

    def prefill_chunks(self, start: int, tokens: list[int], logits: Logits) -> list[PrefillChunk]:
        """Cut tokens into chunks and build all their plans, so the prefill cannot fail half way."""
        chunks, done = [], 0
        for size in self.chunk_sizes(start, len(tokens)):
            done += size
            wanted = "none" if logits != "all" and done < len(tokens) else logits
            try:
                step = self.step(1, power_above(size), wanted)
            except NoRoomError:
                if size == 1:
                    raise
                break
            chunks.append(PrefillChunk(step, tokens[done - size : done]))
        else:
            return chunks
        self.largest_step = power_above(size) // 2
        _log.warning("memory is short, so steps now take %d tokens at most", self.largest_step)
        chunks.clear()
        return self.prefill_chunks(start, tokens, logits)

    def step(self, sequences: int, tokens: int, logits: Logits) -> Step:
        key = (sequences, tokens, logits)
        if key not in self._steps:
            self._reserve_slots(sequences)
            with unchanged(self.files):  # this uploads the weights
                step = self._new_step((sequences, tokens), logits)
            self._steps[key] = step
        step = self._steps[key]
        for file in step.files:
            file.check()
        return step

    def run(self, step: Step, slots: list[int], starts: list[int], tokens: list[int]) -> Any:
        """As `Step.run`, with a batch padded by free slots. The result is for `wait`."""
        sequences, width = step.shape
        if spare := sequences - len(slots):
            slots, starts = slots + self.pools.free_slots(spare), starts + [0] * spare
        if self.pools.caches:
            written = self.pools.written
            for slot, start in zip(slots, starts):
                if written[slot] < start + width:
                    written[slot] = start + width
        result = step.run(slots, starts, tokens)
        for file in step.files:
            file.check()
        return result

    def wait(self, result: Any) -> np.ndarray | None:
        """The logits of a run, with their padding. This alone is called without the lock."""
        return result[0] if result else None

    def grow(self, pools: Pools, slots: int, length: int) -> None:
        if pools is self.pools:
            self._steps.clear()  # they hold the old states
        self.slot_ops.forget(pools)
        pools.grow(slots, length, self._budget)
        if self.pools.taken:
            self.slot_ops.prepare()

    def _reserve_slots(self, sequences: int) -> None:
        slots = slots_for(sequences)
        if slots > self.pools.slots:
            self.grow(self.pools, slots, self.pools.length)

    def _new_step(self, shape: tuple[int, int], logits: Logits) -> Step:
        step = Step(self.network, self.pools, self.sampler_buffers, shape, logits, self.options)
        backends = (*self._budget.backends, *self._budget.pins.values())
        with_copies = {backend.name for backend in backends if not backend.host}
        if any(each.backend not in with_copies for each in step.plan.steps):
            step.files = self.files
        return step

    def _within_context(self, length: int) -> int:
        return length if self.context is None else min(length, self.context)
