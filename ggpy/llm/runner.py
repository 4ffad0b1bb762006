"""Fits feeds and batches of any size to a few sizes of step, and keeps the pools large enough."""

import logging
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

import ggpy as gg
from ggpy.llm.network import Network
from ggpy.llm.pools import Pool, Pools
from ggpy.llm.step import Logits, Row, Step

_log = logging.getLogger("ggpy.load")

LARGEST_STEP = 512
_MOST_PADDING = 64  # past this, two steps cost less than one padded step
_FIRST_CACHE_LENGTH = 512


def bucket(size: int) -> int:
    """The next power of two."""
    return 1 << (size - 1).bit_length()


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
        self._has_caches = any(pool.per_token for pool in pools)
        self.pools = Pools(pools, self._within_context(_FIRST_CACHE_LENGTH))
        self._options = options
        self._steps: dict[tuple[int, int, Logits], Step] = {}

    def take_slot(self) -> int:
        (slot,) = self.pools.free_slots(1)
        self._reserve(slot + 1, 1)
        self.pools.take(slot)
        return slot

    def check_room(self, length: int, more: int) -> None:
        if self.context is not None and length + more > self.context:
            raise gg.Error(
                f"context: {length} tokens and {more} more do not fit in {self.context}; "
                "load the model with a larger context"
            )

    def make_room(self, length: int, more: int) -> None:
        """Grow the caches once for a whole feed, as each growth builds the plans again."""
        self.check_room(length, more)
        if self._has_caches:
            self._reserve(1, length + more)

    def pieces(self, start: int, count: int) -> Iterator[int]:
        """How many tokens each step of a feed takes."""
        while count:
            width = min(bucket(count), LARGEST_STEP)
            # Padding is written to the caches too, so it must fit in the context.
            overflows = self._within_context(start + width) < start + width
            if width - count > _MOST_PADDING or (width > count and overflows):
                width //= 2
            size = min(width, count)
            yield size
            start, count = start + size, count - size

    def run(self, rows: list[Row], logits: Logits) -> np.ndarray | None:
        """One step, for rows of equally many tokens. The result includes the padding."""
        sequences, tokens = bucket(len(rows)), bucket(len(rows[0].tokens))
        if sequences > len(rows):
            spare = self.pools.free_slots(sequences - len(rows))
            self._reserve(spare[-1] + 1, 1)
            rows = rows + [Row(slot, 0, []) for slot in spare]
        if self._has_caches:
            self._reserve(1, max([row.start for row in rows]) + tokens)
        return self.step(sequences, tokens, logits).run(rows)

    def step(self, sequences: int, tokens: int, logits: Logits) -> Step:
        key = (sequences, tokens, logits)
        if key not in self._steps:
            self._reserve(sequences, tokens if self._has_caches else 1)
            shape = (sequences, tokens)
            self._steps[key] = Step(self.network, self.pools, shape, logits, self._options)
        return self._steps[key]

    def _reserve(self, slots: int, length: int) -> None:
        pools = self.pools
        if slots > pools.slots or length > pools.length:
            self._steps.clear()  # they hold the old states
            length = self._within_context(bucket(length))
            pools.grow(max(pools.slots, bucket(slots)), max(pools.length, length))

    def _within_context(self, length: int) -> int:
        return length if self.context is None else min(length, self.context)
