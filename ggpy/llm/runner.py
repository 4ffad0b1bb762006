"""Fits feeds and batches of any size to a few sizes of step, and keeps the pools large enough."""

import logging
import threading
from typing import Any, NamedTuple

import numpy as np

import ggpy as gg
from ggpy.llm.copier import Copier
from ggpy.llm.network import Network
from ggpy.llm.pools import Pool, Pools
from ggpy.llm.relay import Relay
from ggpy.llm.step import Logits, Step

_log = logging.getLogger("ggpy.load")

LARGEST_STEP = 512
_MOST_PADDING = 64  # past this, two steps cost less than one padded step
_FIRST_CACHE_LENGTH = 512


def bucket(size: int) -> int:
    """The next power of two."""
    return 1 << (size - 1).bit_length()


class Piece(NamedTuple):
    """The part of a feed that one step takes."""

    step: Step
    tokens: list[int]


class Runner:
    """Callers hold `lock`, as all of a model's sequences share its pools and plans."""

    def __init__(
        self, network: Network, pools: list[Pool], context: int | None, options: dict[str, Any]
    ) -> None:
        if context and network.context and context > network.context:
            _log.warning("the model was trained on %d tokens, not %d", network.context, context)
        self.network = network
        self.context = context or network.context
        self.lock = threading.RLock()
        self.pools = Pools(pools, self._within_context(_FIRST_CACHE_LENGTH))
        self.shelf = Pools(self.pools.recurrent, 0)  # for snapshots; no step reads it
        self.copier = Copier(self.pools, options)
        self.relay = Relay(network.vocabulary)
        self.options = options
        self._steps: dict[tuple[int, int, Logits], Step] = {}

    def take_slot(self) -> int:
        (slot,) = self.pools.free_slots(1)
        self._reserve_slots(slot + 1)
        self.copier.prepare()
        self.copier.clear(slot)
        self.pools.taken.add(slot)
        return slot

    def take_shelf_slot(self) -> int:
        (slot,) = self.shelf.free_slots(1)
        if slot == self.shelf.slots:
            self.copier.forget(self.shelf)
            self.shelf.grow(2 * slot, 0)
        self.shelf.taken.add(slot)
        return slot

    def check_room(self, length: int, more: int) -> None:
        if self.context is not None and length + more > self.context:
            raise gg.Error(
                f"context: {length} tokens and {more} more do not fit in {self.context}; "
                "load the model with a larger context"
            )

    def reserve_length(self, length: int) -> None:
        if length > self.pools.length and self.pools.caches:
            self._grow(self.pools.slots, self._within_context(bucket(length)))

    def split(self, start: int, count: int) -> list[int]:
        """How many tokens each step of a feed takes. The caches grow once, for all of them."""
        self.check_room(start, count)
        sizes, end = [], start
        while count:
            width = min(bucket(count), LARGEST_STEP)
            # Padding is written to the caches too, so it must fit in the context.
            overflows = self._within_context(start + width) < start + width
            if width - count > _MOST_PADDING or (width > count and overflows):
                width //= 2
            sizes.append(min(width, count))
            start, count, end = start + sizes[-1], count - sizes[-1], start + width
        self.reserve_length(end)
        return sizes

    def pieces(self, start: int, tokens: list[int], logits: Logits) -> list[Piece]:
        """A feed with all its plans built, so that it cannot fail half way."""
        pieces, done = [], 0
        for size in self.split(start, len(tokens)):
            done += size
            wanted = "none" if logits == "last" and done < len(tokens) else logits
            pieces.append(Piece(self.step(1, bucket(size), wanted), tokens[done - size : done]))
        return pieces

    def step(self, sequences: int, tokens: int, logits: Logits) -> Step:
        key = (sequences, tokens, logits)
        if key not in self._steps:
            self._reserve_slots(sequences)
            shape = (sequences, tokens)
            self._steps[key] = Step(
                self.network, self.pools, self.relay, shape, logits, self.options
            )
        return self._steps[key]

    def run(
        self, step: Step, slots: list[int], starts: list[int], tokens: list[int]
    ) -> np.ndarray | None:
        """As `Step.run`, with a batch padded by free slots. The result includes the padding."""
        sequences, width = step.shape
        if spare := sequences - len(slots):
            slots, starts = slots + self.pools.free_slots(spare), starts + [0] * spare
        if self.pools.caches:
            written = self.pools.written
            for slot, start in zip(slots, starts):
                if written[slot] < start + width:
                    written[slot] = start + width
        return step.run(slots, starts, tokens)

    def _reserve_slots(self, sequences: int) -> None:
        """Also keep enough free to pad any batch of them, so that no step has to grow the pools."""
        most = bucket(sequences)
        slots = most + max(min(most, LARGEST_STEP) // 2 - 1, 0)
        if slots > self.pools.slots:
            self._grow(slots, self.pools.length)

    def _grow(self, slots: int, length: int) -> None:
        self._steps.clear()  # they hold the old states
        self.copier.forget(self.pools)
        self.pools.grow(slots, length)
        if self.pools.taken:
            self.copier.prepare()

    def _within_context(self, length: int) -> int:
        return length if self.context is None else min(length, self.context)
