"""Speculation in the loop: adds drafts to a step of decoding requests, and settles them after."""

import weakref
from typing import NamedTuple

import ggpy as gg
from ggpy.llm.cache.allocator import SlotHandle
from ggpy.llm.engine.runner import Runner, Scheduled
from ggpy.llm.sampling.picking import Picker
from ggpy.llm.scheduler.request import Generation, Request
from ggpy.llm.scheduler.scheduler import Work
from ggpy.llm.speculation.drafter import DraftRequest
from ggpy.llm.speculation.speculator import LONGEST_DRAFT, Speculator
from ggpy.runtime.budget import NoRoomError

_STEPS_AFTER_NO_ROOM = 256
"""A plan that did not fit may have cost the others their place, so it is not tried again soon."""


class Verifying(NamedTuple):
    work: Work
    scheduled: Scheduled
    handles: list[SlotHandle | None]  # a cancelled request's slot must last until the commit


class Drafting:
    """One verify step at most awaits its commit. Steps are chosen under the runner's lock."""

    def __init__(self, runner: Runner, speculator: Speculator) -> None:
        self._runner, self.speculator = runner, speculator
        self._known: dict[Request, tuple[int, weakref.ref[SlotHandle]]] = {}
        self._resting = 0
        self._since = 0.0

    def sweep(self) -> None:
        """Free what the drafter holds for requests that have lost their slots."""
        for request, (slot, handle) in list(self._known.items()):
            if not request.handle or request.handle is not handle():
                self.speculator.forget(slot)
                del self._known[request]

    def should_wait(self, work: Work) -> bool:
        """Whether drafts are worth waiting for the tokens that are still on the device."""
        requests = self._requests(work) if min(work.tokens) < 0 else []
        return bool(requests) and self.speculator.is_promising(requests, self._most(work))

    def add_drafts(self, work: Work, picker: Picker, on_device: bool) -> Verifying | None:
        """The same work as a verify step, ready to launch, if drafts pay and there is room."""
        handles = [x.handle for x in work.requests]  # now, as any thread may cancel one
        if min(work.tokens) < 0 or not (requests := self._requests(work)):
            return None
        runner = self._runner
        try:
            drafts = self.speculator.drafts(requests, self._most(work))
            if not any(drafts):
                return None
            counts = [1 + len(x) for x in drafts]
            tokens = [x for first, own in zip(work.tokens, drafts) for x in (first, *own)]
            wanted = [x._replace(tokens=own) for x, own in zip(work.wanted, drafts)]
            runner.cache.reserve_tokens(work.starts, counts, insist=False)
        except gg.BackendError:
            return None
        try:
            scheduled = runner.schedule_verify(work.starts, counts, on_device)
            picker.prepare(wanted)
            scheduled[0].record()
        except NoRoomError:
            self._resting = _STEPS_AFTER_NO_ROOM
            return None
        rows = list(range(len(tokens)))
        work = Work(work.requests, work.starts, counts, tokens, rows, work.picking, wanted)
        return Verifying(work, scheduled, handles)

    def _commit(self, verifying: Verifying) -> None:
        """Keep the drafts that the requests have taken. Without room they are fed again."""
        work, scheduled, _ = verifying
        kept = [max(len(x.tokens) - 1 - at, 1) for x, at in zip(work.requests, work.starts)]
        for request, count, own in zip(work.requests, work.counts, kept):
            request.drafted_tokens += count - 1
            request.accepted_tokens += own - 1
        try:
            self._runner.commit(scheduled, [x.slot for x in work.requests], work.starts, kept)
        except NoRoomError:
            self._resting, kept = _STEPS_AFTER_NO_ROOM, [0] * len(kept)
        for request, start, own in zip(work.requests, work.starts, kept):
            if request.handle:
                request.fed = start + own

    def start_clock(self) -> None:
        """A step's time counts from here, or from the end of the one before."""
        self._since = self.speculator.clock()

    def finish(self, work: Work, verifying: Verifying | None) -> None:
        """The requests have taken a step's tokens."""
        if verifying:
            with self._runner.lock:
                self._commit(verifying)
        start, self._since = self._since, self.speculator.clock()
        self._resting = max(self._resting - 1, 0)
        count, rows = len(work.requests), len(work.tokens)
        if len(work.rows) == rows and all(x.sampler for x in work.wanted):
            self.speculator.record(count, rows - count, self._since - start)

    def _most(self, work: Work) -> int:
        return self._runner.most_verified - len(work.requests)

    def _requests(self, work: Work) -> list[DraftRequest]:
        """Nothing, unless the step can take drafts."""
        count, requests = len(work.requests), []
        is_decode = count == len(work.tokens) == len(work.rows)
        if not is_decode or self._resting:
            return []
        if count > self._runner.ragged_sequences or self._most(work) < 1:
            return []
        self.sweep()
        for request in work.requests:
            handle = request.handle
            if not isinstance(request, Generation) or request.checkpoints or not handle:
                return []
            if request not in self._known:
                self._known[request] = request.slot, weakref.ref(handle)
            room = min(request.longest - 1, request.most_fed) - len(request.tokens)
            most = min(room, LONGEST_DRAFT)
            requests.append(DraftRequest(request.tokens, request.slot, most))
        return requests
