"""Which slots and pages each sequence has. Callers hold the model's lock."""

import collections
import contextlib
import weakref
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

import ggpy as gg
from ggpy.llm.cache import encoding
from ggpy.llm.cache.allocator import Allocator, SlotHandle
from ggpy.llm.cache.page_tables import PageTables
from ggpy.llm.cache.pools import PAGE_SIZE, PAGES, SLOTS, WINDOW_PAGES, pages_for
from ggpy.llm.cache.prefix import PrefixCache
from ggpy.llm.cache.storage import Storage
from ggpy.rounding import power_above
from ggpy.system.interrupts import Uninterrupted

_NARROWEST_TABLE = 32


class CacheManager:
    """A slot is a row of the recurrent states and its page tables. A snapshot has a slot too.

    A `reserve` or `prepare` method may fail, and changes no sequence. The others need its room.
    With `insist`, it drops plans before it gives up.
    """

    def __init__(self, storages: Mapping[str, Storage], context: int | None) -> None:
        self.storages = storages
        self.states, self.caches = storages[SLOTS], storages[PAGES]
        self._full, self.windows = PageTables(self.caches), PageTables(storages[WINDOW_PAGES])
        self.tables = [x for x in (self._full, self.windows) if x.storage.pools]
        self.saved_states = [pool for pool in self.states.pools if not pool.is_draft]
        self.saved_caches = [y for x in self.tables for y in x.storage.pools if not y.is_draft]
        self.state_size = sum(pool.size for pool in self.saved_states)
        self.slots, self.pages = Allocator(), self._full.allocator
        self.long_slots: set[int] = set()
        """Those whose caches were written for a sequence beyond the network's `short_context`."""
        self.prefixes = PrefixCache()
        self.prefix_bytes = 0
        """The pools do not grow while the prefix cache holds more. With 0 it holds nothing."""
        self.needs_checkpoints = bool(self.states.pools or self.windows.window)
        """Whether a slot may be unable to serve the prefixes of its tokens."""
        self.widest_table = pages_for(context or 2**31) if self.tables else 1
        self._table_rows = 0
        self._owners: dict[weakref.ref[SlotHandle], int] = {}
        self._dropped: collections.deque[weakref.ref[SlotHandle]] = collections.deque()

    def collect(self) -> None:
        """Free the slots whose handles are gone, with their pages."""
        while self._dropped:
            with Uninterrupted():
                slot = self._owners.pop(self._dropped.popleft())
                self.truncate(slot, 0)
                self.long_slots.discard(slot)
                self.slots.release([slot])

    def reserve_slots(self, count: int, insist: bool = True) -> None:
        self._reserve(self.slots, self.states, count, insist)

    def reserve_pages(
        self, counts: Sequence[int], insist: bool = True, reaches: Iterable[int] | None = None
    ) -> None:
        """So many more for each of some sequences.

        A sliding window needs fewer, if each sequence keeps at most its `reaches` more tokens.
        """
        for tables in self.tables:
            count = sum(counts)
            if tables.window and reaches is not None:
                count = sum(map(min, counts, map(tables.most_new, reaches)))
            if count:
                self._reserve(tables.allocator, tables.storage, count, insist)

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
        held = len(self.prefixes) * sum(pool.row_bytes for pool in self.states.pools)
        for group, tables in enumerate(self.tables):
            held += tables.page_bytes * self.prefixes.own_pages(tables.allocator.references, group)
        return held

    def remember(self, tokens: np.ndarray, handle: SlotHandle) -> None:
        """Give the prefix cache a slot that has these tokens, and that will not change again."""
        earliest = len(tokens) if self.states.pools else self.earliest(handle.slot)
        if self.prefix_bytes:
            pages = [tables.pages_of(handle.slot) for tables in self.tables]
            self.prefixes.insert(tokens, handle, pages, earliest)

    def reserve_tokens(
        self,
        lengths: Sequence[int],
        counts: Sequence[int],
        insist: bool = True,
        reaches: Iterable[int] | None = None,
    ) -> None:
        """Room for so many more tokens in sequences of these lengths."""
        if self.tables:
            pages = [((at - 1) % PAGE_SIZE + n) // PAGE_SIZE for at, n in zip(lengths, counts)]
            self.reserve_pages(pages, insist, reaches)

    def blank_slot(self, insist: bool = True) -> SlotHandle:
        """One for an empty sequence."""
        handle = self.take_slot(insist)
        self.states.copy(None, handle.slot)
        return handle

    def take_slot(self, insist: bool = True) -> SlotHandle:
        """It has no pages, and its states hold anything."""
        self.reserve_slots(1, insist)
        if self.slots.used == self._table_rows:
            rows = max(2 * self._table_rows, 1)
            for tables in (self._full, self.windows):
                tables.resize(rows, 0)
            self._table_rows = rows
        with Uninterrupted():
            handle = SlotHandle(self.slots.take())
            self._owners[weakref.ref(handle, self._dropped.append)] = handle.slot
        return handle

    def table_width(self, length: int) -> int:
        """The entries that a step gets. They change seldom, so that a GPU's recording lasts."""
        return min(max(power_above(pages_for(length)), _NARROWEST_TABLE), self.widest_table)

    def extend(
        self, slots: list[int], lengths: list[int]
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Give the slots pages for so many tokens. Returns their tables, and the windows'."""
        if not self.tables:
            return None, None
        width = self.table_width(max(lengths))
        return (
            self._full.extend(slots, lengths, width) if self.caches.pools else None,
            self.windows.extend(slots, lengths, width) if self.windows.window else None,
        )

    def slide(self, slots: Iterable[int], floors: Iterable[int]) -> None:
        """Free what the windows have passed, as no sequence will be cut below its floor."""
        if self.windows.window:
            with Uninterrupted():
                for slot, floor in zip(slots, floors):
                    self.windows.slide(slot, floor)

    def earliest(self, slot: int) -> int:
        """The shortest length but 0 that `fork` and `truncate` can give its caches."""
        return self.windows.earliest(slot)

    def fork(self, slot: int, length: int, insist: bool = True) -> SlotHandle:
        """A new slot with the same states, and the first `length` tokens."""
        twin = self.take_slot(insist)
        if length % PAGE_SIZE:
            self.reserve_pages([1], insist)
            for tables in self.tables:
                tables.storage.prepare_copy()
        self.states.prepare_copy()
        with Uninterrupted():
            self.states.copy(slot, twin.slot)
            for tables in self.tables:
                tables.share(slot, twin.slot)
            self.truncate(twin.slot, length)
            if slot in self.long_slots:
                self.long_slots.add(twin.slot)
        return twin

    def prepare_truncate(self, slot: int, length: int, regrown: int) -> None:
        """For a `truncate` to `length`, after which the sequence grows to `regrown` again."""
        self.collect()
        shared = {tables: tables.shared(slot, length, regrown) for tables in self.tables}
        self.reserve_pages([max(map(sum, shared.values()), default=0)])
        for tables, flags in shared.items():
            if length % PAGE_SIZE and any(flags[:1]):
                tables.storage.prepare_copy()

    def truncate(self, slot: int, length: int) -> None:
        """Keep the first `length` tokens of the caches."""
        for tables in self.tables:
            tables.truncate(slot, length)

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
        """`[rows, width]` for each cache, as floats. A window has only its last rows."""
        caches = []
        for tables in self.tables:
            pages, rows = tables.pages_of(slot), length - tables.first_row(slot)
            own = (pool for pool in tables.storage.pools if not pool.is_draft)
            caches += [encoding.from_pages(x, tables.storage.read(x, pages), rows) for x in own]
        return caches

    def can_write(self, caches: list[np.ndarray], length: int, floor: int) -> bool:
        """Whether they have all the rows that a sequence needs, if it may be cut to `floor`."""
        given = dict(zip(self.saved_caches, caches, strict=True))
        if any(x.shape[1:] != pool.shape for pool, x in given.items()):
            return False
        for tables in self.tables:
            firsts = {length - len(given[x]) for x in tables.storage.pools if x in given}
            if len(firsts) > 1 or not all(
                x in range(0, tables.first_needed(floor) + 1, PAGE_SIZE) for x in firsts
            ):
                return False
        return True

    def write_caches(self, slot: int, length: int, caches: list[np.ndarray]) -> None:
        """Fill a slot that has no pages."""
        given = dict(zip(self.saved_caches, caches, strict=True))
        for tables in self.tables:
            storage = tables.storage
            rows = next((len(given[x]) for x in storage.pools if x in given), length)
            self._reserve(tables.allocator, storage, pages_for(rows), insist=True)
            with Uninterrupted():
                tables.start_at(slot, length - rows)
                tables.extend([slot], [length], self.table_width(length))
            pages = tables.pages_of(slot)
            for pool in storage.pools:
                is_given = pool in given
                parts = encoding.to_pages(pool, given[pool]) if is_given else pool.blank(len(pages))
                storage.write(pool, pages, parts)
