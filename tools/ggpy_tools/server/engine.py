"""A model's steps run in one thread. The queue, and all else here, belongs to the event loop."""

import asyncio
import collections
import contextlib
import itertools
import logging
import math
import threading
import time
from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple

import ggpy as gg
from ggpy import llm
from ggpy.llm.scheduler.request import Generation, Request
from ggpy_tools.server.base_engine import BaseEngine
from ggpy_tools.server.errors import ApiError
from ggpy_tools.server.settings import Settings

_log = logging.getLogger("ggpy.serve")

MOST_UNSENT = 1024
"""A reply gives up its turn when it is so many tokens ahead of its client."""
MOST_WRITES, WRITES_AT_ONCE = 3000, 16
"""Streams are written so often in a second, and so many in a row, or a GPU would wait for the GIL.

When there are more, they take turns, and a write has several tokens.
"""


class Update(NamedTuple):
    """The tokens from `start` to `end` of one of a job's requests are new."""

    at: int
    start: int
    end: int
    is_last: bool


class _Job:
    def __init__(self, requests: Sequence[Request], is_streamed: bool) -> None:
        self.requests, self.is_streamed = requests, is_streamed
        self.has_news = asyncio.Event()
        self.longest, self.arrived = 0, time.monotonic()  # the most tokens of one request


class Engine(BaseEngine):
    def __init__(self, model: llm.Model, settings: Settings) -> None:
        super().__init__(model, settings)
        self._waiting = collections.deque[tuple[Request, _Job]]()
        self._running: dict[Request, _Job] = {}
        self._wake, self._is_closed, self._is_due = threading.Event(), False, False
        self._unsent: dict[_Job, None] = {}  # streams with new tokens, the longest waiting first
        self._is_resting = False
        self._thread: threading.Thread | None = None
        self.metrics.processing.set_function(lambda: len(self._running))
        self.metrics.deferred.set_function(lambda: len(self._waiting))

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        if self._thread:
            self._thread.join()

    async def run(
        self, requests: Sequence[Request], is_streamed: bool, is_first: bool = False
    ) -> AsyncGenerator[list[Update], None]:
        """What is new, until all have ended. Closing this cancels them."""
        job, sent = _Job(requests, is_streamed), dict.fromkeys(range(len(requests)), 0)
        if is_first:
            self._start([(x, job) for x in requests])
        else:
            self._waiting.extend((x, job) for x in requests)
        try:
            self._admit()
            while sent:
                await job.has_news.wait()
                job.has_news.clear()
                if updates := _updates(requests, sent):
                    yield updates
                if is_streamed:
                    self._let_run_on(requests, sent)
        finally:
            self._cancel(job)

    def _held(self) -> int:
        return len(self._running) + len(self._waiting)

    async def _probe(self) -> None:
        probe = self.model.request([0], 1, temperature=0)
        async for _ in self.run([probe], is_streamed=False, is_first=True):
            pass

    def _let_run_on(self, requests: Sequence[Request], sent: dict[int, int]) -> None:
        for at, count in sent.items():
            if isinstance(request := requests[at], Generation):
                was_at, request.pause_at = (
                    request.pause_at,
                    len(request.prompt) + count + MOST_UNSENT,
                )
                if len(request.tokens) >= was_at:
                    self._wake.set()

    def _cancel(self, job: _Job) -> None:
        if unfinished := [x for x in job.requests if not x.has_ended]:
            for request in unfinished:
                request.cancel()
            self._waiting = collections.deque(x for x in self._waiting if x[1] is not job)
            self._wake.set()
            self._deliver()

    def _admit(self) -> None:
        if self._waiting:
            room = self.parallel - sum(not x.is_paused for x in self._running)
            self._start([self._waiting.popleft() for _ in range(min(room, len(self._waiting)))])

    def _start(self, entries: list[tuple[Request, _Job]]) -> None:
        if not entries:
            return
        for request, job in entries:
            if isinstance(request, Generation) and job.is_streamed:
                request.pause_at = len(request.prompt) + MOST_UNSENT
        self._running.update(entries)
        self.model.submit([request for request, _ in entries])
        if self._thread is None:
            loop = asyncio.get_running_loop()
            self._thread = threading.Thread(target=self._step, args=[loop], daemon=True)
            self._thread.start()
        self._wake.set()

    def _step(self, loop: asyncio.AbstractEventLoop) -> None:
        while self._wake.wait() and not self._is_closed:
            self._wake.clear()
            try:
                if self.model.advance():
                    self._wake.set()
            except Exception as error:
                for request in list(self._running):
                    request.fail(error)
            if not self._is_due:  # a busy event loop takes several steps' tokens at once
                self._is_due = True
                with contextlib.suppress(RuntimeError):  # the event loop has closed
                    loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_due, now = False, time.monotonic()
        for request, job in list(self._running.items()):
            if (count := _count(request)) > job.longest:
                if not job.longest:
                    self.metrics.first_token.observe(now - job.arrived)
                    if job.is_streamed:
                        job.has_news.set()
                job.longest, self._went_well = count, now
            if request.has_ended:
                del self._running[request]
                self._account(request, now)
                job.has_news.set()
            elif job.is_streamed and count:
                self._unsent[job] = None
        self._admit()
        if not self._is_resting:
            self._wake_streams()

    def _wake_streams(self) -> None:
        jobs = list(itertools.islice(self._unsent, WRITES_AT_ONCE))
        for job in jobs:
            del self._unsent[job]
            job.has_news.set()
        self._is_resting = bool(jobs)
        if jobs:
            asyncio.get_running_loop().call_later(len(jobs) / MOST_WRITES, self._wake_streams)

    def _account(self, request: Request, now: float) -> None:
        metrics = self.metrics
        metrics.ended.labels("error" if request.error else request.finish_reason or "left").inc()
        if request.error and (failure := _failure(request)).status >= 500:
            self._went_well = -math.inf
            _log.warning("a reply failed: %s", failure)
        elif request.finish_reason and request.was_admitted:
            self._went_well = now
        if request.was_admitted:
            metrics.cached.inc(request.cached_tokens)
            metrics.computed.inc(len(request.prompt) - request.cached_tokens)
            metrics.predicted.inc(len(request.tokens) - len(request.prompt))


def _count(request: Request) -> int:
    """A token joins its reply before its logprobs do."""
    if isinstance(request, Generation) and request.sampler.logprobs is None:
        return len(request.reply.tokens)
    return len(request.choices)


def _updates(requests: Sequence[Request], sent: dict[int, int]) -> list[Update]:
    """`sent` has the count of tokens of each that has not yet ended."""
    updates = []
    for at, start in list(sent.items()):
        is_last = requests[at].has_ended  # first, since another step may end at any time
        sent[at] = end = _count(requests[at])
        if is_last and requests[at].error:
            raise _failure(requests[at])
        if is_last or end > start:
            updates.append(Update(at, start, end, is_last))
        if is_last:
            del sent[at]
    return updates


def _failure(request: Request) -> ApiError:
    """The reason that a grammar gives may quote the request, so only its client sees that."""
    error = request.error
    if isinstance(error, gg.BackendError):
        return ApiError(503, str(error))
    sampler = request.sampler if isinstance(request, Generation) else None
    if type(error) is gg.Error and sampler and (sampler.grammar or sampler.penalties):
        return ApiError(400, str(error))
    return ApiError(500, f"{type(error).__name__}: {error}")
