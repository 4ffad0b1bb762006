"""Which slots and pages each sequence has. Callers hold the model's lock."""

import collections
import contextlib
import weakref
from collections.abc import Sequence

import numpy as np

import ggpy as gg
from ggpy.llm.cache import encoding
from ggpy.llm.cache.allocator import Allocator, SlotHandle
from ggpy.llm.cache.pools import PAGE_SIZE, pages_for
from ggpy.llm.cache.prefix import PrefixCache
from ggpy.llm.cache.storage import Storage
from ggpy.rounding import power_above
from ggpy.system.interrupts import Uninterrupted

_NARROWEST_TABLE = 32


class CacheManager:
    """A slot is a row of the recurrent states and a page table. A snapshot has a slot too.

    Forks share full pages. A partial page has one owner, so a step never copies before it writes.
    A `reserve` or `prepare` method may fail, and changes no sequence. The others need its room.
    With `insist`, it drops plans before it gives up.
    """

    def __init__(self, states: Storage, caches: Storage, context: int | None) -> None:
        self.states, self.caches = states, caches
        self.saved_states = [pool for pool in states.pools if not pool.is_draft]
        self.saved_caches = [pool for pool in caches.pools if not pool.is_draft]
        self.state_size = sum(pool.size for pool in self.saved_states)
        self.slots, self.pages = Allocator(), Allocator()
        self.prefixes = PrefixCache(is_recurrent=bool(states.pools))
        self.prefix_bytes = 0
        """The pools do not grow while the prefix cache holds more. With 0 it holds nothing."""
        self.widest_table = pages_for(context or 2**31) if caches.pools else 1
        # Entries past a sequence's pages are stale, and so still name valid pages.
        self._tables = np.zeros((1, self.table_width(1)), np.int32)
        self._held = [0]  # how many pages each slot has
        self._owners: dict[weakref.ref[SlotHandle], int] = {}
        self._dropped: collections.deque[weakref.ref[SlotHandle]] = collections.deque()

    def collect(self) -> None:
        """Free the slots whose handles are gone, with their pages."""
        while self._dropped:
            with Uninterrupted():
                slot = self._owners.pop(self._dropped.popleft())
                self._release(slot, 0)
                self.slots.release([slot])

    def reserve_slots(self, count: int, insist: bool = True) -> None:
        self._reserve(self.slots, self.states, count, insist)

    def reserve_pages(self, count: int, insist: bool = True) -> None:
        if count and self.caches.pools:
            self._reserve(self.pages, self.caches, count, insist)

    def _reserve(self, allocator: Allocator, storage: Storage, count: int, insist: bool) -> None:
        def is_short() -> bool:
            self.collect()
            return allocator.used + count > storage.rows

        if not is_short():
            return
        with Uninterrupted():
            while self.prefixes and is_short() and self._held_by_prefixes() > self.prefix_bytes:
                self.prefixes.evict()
            if self.prefixes and is_short():
                with contextlib.suppress(gg.BackendError):
                    storage.grow(allocator.used + count, insist=False)
            while self.prefixes and is_short():
                self.prefixes.evict()
            if is_short():
                storage.grow(allocator.used + count, insist)

    def _held_by_prefixes(self) -> int:
        slot, page = (sum(x.row_bytes for x in each.pools) for each in (self.states, self.caches))
        return slot * len(self.prefixes) + page * self.prefixes.own_pages(self.pages.references)

    def remember(self, tokens: np.ndarray, handle: SlotHandle) -> None:
        """Give the prefix cache a slot that has these tokens, and that will not change again."""
        if self.prefix_bytes:
            self.prefixes.insert(tokens, handle, self._pages_of(handle.slot))

    def reserve_tokens(
        self, lengths: Sequence[int], counts: Sequence[int], insist: bool = True
    ) -> None:
        """Room for so many more tokens in sequences of these lengths."""
        if self.caches.pools:
            ends = ((length - 1) % PAGE_SIZE + count for length, count in zip(lengths, counts))
            self.reserve_pages(sum(end // PAGE_SIZE for end in ends), insist)

    def blank_slot(self, insist: bool = True) -> SlotHandle:
        """One for an empty sequence."""
        handle = self.take_slot(insist)
        self.states.copy(None, handle.slot)
        return handle

    def take_slot(self, insist: bool = True) -> SlotHandle:
        """It has no pages, and its states hold anything."""
        self.reserve_slots(1, insist)
        if self.slots.used == len(self._tables):
            self._resize_tables(2 * len(self._tables), self._tables.shape[1])
        with Uninterrupted():
            handle = SlotHandle(self.slots.take())
            self._owners[weakref.ref(handle, self._dropped.append)] = handle.slot
        return handle

    def table_width(self, length: int) -> int:
        """The entries that a step gets. They change seldom, so that a GPU's recording lasts."""
        return min(max(power_above(pages_for(length)), _NARROWEST_TABLE), self.widest_table)

    def extend(self, slots: list[int], lengths: list[int]) -> np.ndarray | None:
        """Give the slots pages for so many tokens, and return their page tables."""
        if not self.caches.pools:
            return None
        width, held = self.table_width(max(lengths)), self._held
        if width > self._tables.shape[1]:
            self._resize_tables(len(self._tables), width)
        for slot, length in zip(slots, lengths):
            if length > held[slot] * PAGE_SIZE:
                pages = [self.pages.take() for _ in range(held[slot], pages_for(length))]
                self._tables[slot, held[slot] : pages_for(length)] = pages
                held[slot] += len(pages)
        return self._tables[slots if len(slots) > 1 else slice(slots[0], slots[0] + 1), :width]

    def _resize_tables(self, slots: int, width: int) -> None:
        old, tables = self._tables, np.zeros((slots, width), np.int32)
        tables[: old.shape[0], : old.shape[1]] = old
        self._held += [0] * (slots - len(self._held))
        self._tables = tables

    def _pages_of(self, slot: int, start: int = 0) -> list[int]:
        return self._tables[slot, start : self._held[slot]].tolist()

    def _release(self, slot: int, kept: int) -> None:
        self.pages.release(self._pages_of(slot, kept))
        self._held[slot] = min(self._held[slot], kept)

    def fork(self, slot: int, length: int, insist: bool = True) -> SlotHandle:
        """A new slot with the same states, and the first `length` tokens."""
        twin, pages = self.take_slot(insist), self._pages_of(slot)
        if self.caches.pools and length % PAGE_SIZE:
            self.reserve_pages(1, insist)
            self.caches.prepare_copy()
        self.states.prepare_copy()
        with Uninterrupted():
            self.states.copy(slot, twin.slot)
            self.pages.share(pages)
            self._tables[twin.slot, : len(pages)], self._held[twin.slot] = pages, len(pages)
            self.truncate(twin.slot, length)
        return twin

    def prepare_truncate(self, slot: int, length: int, regrown: int) -> None:
        """For a `truncate` to `length`, after which the sequence grows to `regrown` again."""
        self.collect()
        first = length // PAGE_SIZE
        rewritten = self._pages_of(slot, first)[: pages_for(regrown) - first]
        shared = [self.pages.references[page] > 1 for page in rewritten]
        self.reserve_pages(sum(shared))
        if length % PAGE_SIZE and any(shared[:1]):
            self.caches.prepare_copy()

    def truncate(self, slot: int, length: int) -> None:
        """Keep the first `length` tokens of the caches."""
        self._release(slot, pages_for(length))
        if length % PAGE_SIZE and self.caches.pools:
            (last,) = self._pages_of(slot, length // PAGE_SIZE)
            if self.pages.references[last] > 1:
                self._tables[slot, length // PAGE_SIZE] = own = self.pages.take()
                self.pages.release([last])
                self.caches.copy(last, own)

    def read_states(self, slot: int) -> np.ndarray:
        """Layer by layer, as one flat array."""
        parts = [self.states.read(pool, [slot])[0].ravel() for pool in self.saved_states]
        return np.concatenate(parts) if parts else np.zeros(0, np.float32)

    def write_states(self, slot: int, flat: np.ndarray) -> None:
        if flat.shape != (self.state_size,):
            raise gg.ShapeError(f"state: expected shape ({self.state_size},), got {flat.shape}")
        for pool in self.states.pools:
            if pool.is_draft:
                self.states.write(pool, [slot], pool.blank(1))
            else:
                self.states.write(pool, [slot], [flat[: pool.size].reshape(1, *pool.shape)])
                flat = flat[pool.size :]

    def read_caches(self, slot: int, length: int) -> list[np.ndarray]:
        """`[length, width]` for each cache, as floats."""
        caches, pages = self.caches, self._pages_of(slot)
        return [encoding.from_pages(x, caches.read(x, pages), length) for x in self.saved_caches]

    def write_caches(self, slot: int, length: int, caches: list[np.ndarray]) -> None:
        """Fill a slot that has no pages."""
        self.reserve_tokens([0], [length])
        with Uninterrupted():
            self.extend([slot], [length])
        pages, given = self._pages_of(slot), dict(zip(self.saved_caches, caches, strict=True))
        for pool in self.caches.pools:
            is_given = pool in given
            parts = encoding.to_pages(pool, given[pool]) if is_given else pool.blank(len(pages))
            self.caches.write(pool, pages, parts)
