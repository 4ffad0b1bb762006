"""Chooses each step's work: decoding goes first, and prompts fill the rest in chunks.

When memory runs out, cached prefixes go first, and then the newest request waits.
"""

import collections
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

import ggpy as gg
from ggpy.llm.cache.allocator import SlotHandle
from ggpy.llm.cache.pools import pages_for
from ggpy.llm.engine.chunks import MOST_LOGIT_ROWS
from ggpy.llm.engine.runner import Runner
from ggpy.llm.sampling.picking import Wanted
from ggpy.llm.scheduler.request import Generation, Request
from ggpy.llm.scheduler.sharing import Sharing
from ggpy.rounding import ceil_div

_LARGEST_MIXED_HOST_STEP = 128
"""A CPU is at full speed by then, and a larger step would only hold up those that decode."""
_FULLEST_MIXED_STEP = 3 / 4
"""When decoding takes a larger share of a ragged step's sequences, it gets steps of its own."""


@dataclass
class Work:
    """One step. The requests in `picking` have its logit rows, in order."""

    requests: list[Request] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    picking: list[Request] = field(default_factory=list)
    wanted: list[Wanted] = field(default_factory=list)

    @classmethod
    def decoding(cls, requests: list[Generation]) -> "Work":
        """A token that is still on the device is named by its row; see `SamplerBuffers`."""
        starts = [x.fed for x in requests]
        tokens = [x.tokens[-1] if x.sampled_row is None else ~x.sampled_row for x in requests]
        counts, rows = [1] * len(requests), list(range(len(requests)))
        wanted = [x.wanted(0, 0) for x in requests]
        return cls([*requests], starts, counts, tokens, rows, [*requests], wanted)

    def add(self, request: Request, count: int) -> None:
        start, end = request.fed, request.fed + count
        if (first := max(request.first_row, start)) < end:
            self.rows += range(len(self.tokens) + first - start, len(self.tokens) + count)
            self.picking.append(request)
            self.wanted.append(request.wanted(first, end))
        self.requests.append(request)
        self.starts.append(start)
        self.counts.append(count)
        self.tokens += request.tokens[start:end]


class Scheduler:
    """Callers hold the runner's lock, but any thread may `submit`."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._cache = runner, runner.cache
        self.sharing = Sharing(runner.cache)
        self.arrivals = collections.deque[Request]()
        self.waiting: list[Request] = []
        self.running: list[Request] = []  # the oldest first
        self.pinned: list[SlotHandle | None] = []  # a cancelled request's slot outlasts its step
        self._is_full = False  # memory ran out, and no request has ended since
        self._has_prefilled = False

    def submit(self, requests: Iterable[Request]) -> None:
        """No step would come for one that asks for nothing, so it would keep its model alive."""
        self.arrivals.extend([x for x in requests if not x.has_ended])

    def schedule(self, is_busy: bool, passes_tokens: bool) -> Work | None:
        """The next step, with its pages reserved. `is_busy` says that one is still in flight."""
        while True:
            self._sweep()
            work = self._choose(is_busy, passes_tokens)
            if not work.requests:
                return None
            self._cache.slide((x.slot for x in work.requests), work.starts)
            try:
                self._cache.reserve_tokens(work.starts, work.counts, insist=self._is_last_resort(1))
            except gg.BackendError as error:
                if is_busy:
                    return None
                if not self._make_room(spared=1):
                    self.running[0].fail(error)
            else:
                return work

    def drop_ended(self) -> None:
        """This alone needs no lock, as their slots are gone."""
        self.waiting = [x for x in self.waiting if not x.has_ended]
        if ended := {x for x in self.running if x.has_ended}:
            self.running = [x for x in self.running if x not in ended]
            self._is_full = False
        for request in ended:
            request.cancel()  # again, if it was while it got its slot
            self.sharing.release(request)

    def _sweep(self) -> None:
        self.pinned = [x.handle for x in self.running]
        new = [self.arrivals.popleft() for _ in range(len(self.arrivals))]
        if self._runner.short_context:
            self._choose_sides(new)
        if new:
            for leader in (x for x in self.running if x.unfed > 1 and x.handle):
                self.sharing.follow(leader, new)
            self.waiting += new
        self.drop_ended()

    def _choose_sides(self, new: list[Request]) -> None:
        """A reply that passes the network's `short_context` gives up its slot and starts again."""
        for request in [x for x in self.running if x.fed + x.unfed > x.most_fed]:
            if not request.has_ended:
                self._put_back(request)
        for request in (*new, *(x for x in self.waiting if x.unfed > x.most_fed)):
            request.choose_side(self._runner.short_context)

    def _choose(self, is_busy: bool, passes_tokens: bool) -> Work:
        runner = self._runner
        decoding, prefilling, active = list[Generation](), list[Request](), 0
        for request in self.running:
            unfed = request.unfed
            if type(request) is not Generation or unfed > 1:
                if unfed > 0:
                    prefilling.append(request)
            elif not request.is_paused:
                active += 1
                if unfed or (passes_tokens and request.needs_next_step):
                    decoding.append(request)
        decoding = decoding[: min(runner.most_sequences, ceil_div(active, runner.stages))]
        if not prefilling and not self.waiting:
            return Work.decoding(decoding)
        is_mixed = len(decoding) <= _FULLEST_MIXED_STEP * runner.ragged_sequences
        if is_mixed or not self._has_prefilled:
            work = Work.decoding(decoding if is_mixed else [])
            room = runner.most_sequences * runner.stages - active - len(prefilling)
            self._add_prompts(work, prefilling, room, is_busy or bool(decoding))
            self._has_prefilled = bool(work.requests)
            if work.requests:
                return work
        self._has_prefilled = False
        return Work.decoding(decoding)

    def _add_prompts(self, work: Work, prefilling: list[Request], room: int, is_busy: bool) -> None:
        """`room` is for requests that are not running yet."""
        runner = self._runner
        most_tokens, most_rows = runner.largest_step, min(runner.largest_step, MOST_LOGIT_ROWS)
        if work.requests and not runner.uses_a_gpu:
            most_tokens = min(most_tokens, _LARGEST_MIXED_HOST_STEP)

        def is_full() -> bool:
            return (
                len(work.tokens) >= most_tokens
                or len(work.requests) >= runner.ragged_sequences
                or len(work.rows) >= most_rows
            )

        def add(request: Request) -> None:
            without_logits = max(request.first_row - request.fed, 0)
            limits = most_tokens - len(work.tokens), without_logits + most_rows - len(work.rows)
            work.add(request, min(request.unfed, self.sharing.next_cut(request), *limits))

        for request in prefilling:
            if not is_full():
                add(request)
        promised = [_pages_to_come(x, x.fed) for x in prefilling]
        for request in list(self.waiting):
            is_idle = not is_busy and not work.requests
            if is_full() or room <= 0 or (self._is_full and not is_idle):
                return
            if self._admit(request, promised, is_idle):
                add(request)
                promised.append(_pages_to_come(request, request.fed))
                room -= 1

    def _admit(self, request: Request, promised: list[int], is_idle: bool) -> bool:
        """Give it a slot, if its prompt fits beside the `promised` pages of other prompts."""
        if request.has_ended or request.is_paused or (request.leader and request.leader.handle):
            return False
        sharing, request.leader = self.sharing, None
        reuses = True
        while True:
            try:
                handle, start, common = self._take_slot(request, promised, reuses)
                break
            except gg.BackendError as error:
                self._is_full = True
                if not is_idle:
                    return False
                if self._make_room(spared=0):
                    continue
                self._is_full = False
                if not reuses:  # so the error's traceback holds no slot
                    request.fail(error)
                    return False
                reuses = False  # it may fit alone, though not beside the prefix that it forks
        self.pinned.append(handle)
        if request.is_long:
            self._cache.long_slots.add(handle.slot)
        self.waiting.remove(request)
        self.running.append(request)
        request.handle, request.slot, request.source = handle, handle.slot, None
        request.start = request.fed = start
        if not request.was_admitted:
            request.was_admitted, request.cached_tokens = True, start
        sharing.plan_checkpoints(request, common)
        sharing.follow(request, self.waiting)
        return True

    def _take_slot(
        self, request: Request, promised: list[int], reuses: bool
    ) -> tuple[SlotHandle, int, int]:
        """With the tokens that it has, and where the request parts from cached tokens."""
        cache, insist = self._cache, self._is_last_resort(0)
        prefix, common = self.sharing.find(request) if reuses else (None, 0)
        start = prefix.length if prefix else 0
        handle = cache.fork(prefix.handle.slot, start, insist) if prefix else None
        del prefix  # or to evict it would free none of its later pages
        pages = [*promised, _pages_to_come(request, start), *[1] * len(self.running)]
        cache.reserve_pages(pages, insist, itertools.repeat(self._runner.largest_step))
        return handle or cache.blank_slot(insist), start, common

    def _is_last_resort(self, spared: int) -> bool:
        """Whether no request could give up memory, so that plans may be dropped for it."""
        return len(self.running) <= spared and not any(x.source for x in self.waiting)

    def _make_room(self, spared: int) -> bool:
        """Free something, and leave so many requests running. No step may be in flight."""
        if sourced := [x for x in self.waiting if x.source]:
            for request in sourced:
                request.source = None
            return True
        if len(self.running) <= spared:
            return False
        victim = next((x for x in reversed(self.running) if x.is_paused), self.running[-1])
        self._put_back(victim)
        self._is_full = True
        return True

    def _put_back(self, request: Request) -> None:
        """It waits first in line. None of its steps may be in flight."""
        self.pinned = [x for x in self.pinned if x is not request.handle]
        self.sharing.release(request)
        self.running.remove(request)
        self.waiting.insert(0, request)


def _pages_to_come(request: Request, start: int) -> int:
    return pages_for(request.fed + request.unfed) - pages_for(start)
