"""Running cases in other processes, so that a crash or a hang costs only its own case."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Self

from ggpy.errors import BackendError, Error
from ggpy.runtime import discovery
from ggpy_tools.conformance.case import Case
from ggpy_tools.conformance.catalogue import cases_of, speed_cases_of, subjects
from ggpy_tools.conformance.random_graphs import RANDOM, random_case
from ggpy_tools.conformance.result import Result
from ggpy_tools.conformance.tester import Tester

BATCH = 24
"""Neighbouring cases share kernels, so each process takes a run of them."""


class Settings(NamedTuple):
    backend: str
    mode: str = "test"  # or "perf"
    seed: int = 0
    fuse: bool = True
    threads: int | None = None
    timeout: float = 300.0  # seconds, for one case


class Workers:
    """Up to `count` processes, each started on first use, and again after a crash."""

    def __init__(self, settings: Settings, count: int = 1) -> None:
        self._workers = [_Worker(settings) for _ in range(count)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers:
            worker.stop()

    def run(self, cases: Sequence[Case]) -> Iterator[Result]:
        """The results, in the order of the cases, each as soon as it can be."""
        waiting = deque(enumerate(cases))
        results: dict[int, Result] = {}
        try:
            for wanted in range(len(cases)):
                while wanted not in results:
                    results.update(self._next_results(waiting))
                yield results.pop(wanted)
        finally:
            for worker in self._workers:
                if worker.queue:  # the caller gave up
                    worker.queue.clear()
                    worker.stop()

    def _next_results(self, waiting: deque[tuple[int, Case]]) -> Iterator[tuple[int, Result]]:
        for worker in self._workers:
            if waiting and not worker.queue:
                worker.queue.extend(waiting.popleft() for _ in range(min(BATCH, len(waiting))))
                worker.send()
        busy = [worker for worker in self._workers if worker.queue]
        soonest = min(worker.deadline for worker in busy)
        ready = wait([worker.pipe for worker in busy], max(soonest - time.monotonic(), 0))
        for worker in busy:
            if worker.pipe in ready or worker.deadline <= time.monotonic():
                yield worker.receive()


class _Worker:
    pipe: Any

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.queue: deque[tuple[int, Case]] = deque()
        self.deadline = 0.0
        self._process: Any = None

    def send(self) -> None:
        """Start on the first case in the queue."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")  # a device does not survive a fork
            self.pipe, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self.settings), daemon=True)
            process.start()
            theirs.close()
            self._process = process
        case = self.queue[0][1]
        self.deadline = time.monotonic() + self.settings.timeout
        with contextlib.suppress(OSError):  # `receive` will find that it has died
            self.pipe.send((case.subject.name, case.params))

    def receive(self) -> tuple[int, Result]:
        at, case = self.queue.popleft()
        answer = self._answer()
        if isinstance(answer, Error):
            self.stop()
            raise answer
        if isinstance(answer, str):
            names = (self.settings.backend, case.subject.name, case.params)
            answer = Result(*names, passed=False, message=answer, crashed=True)
        if answer.crashed:
            self.stop()
        if self.queue:
            self.send()
        return at, answer

    def _answer(self) -> Result | Error | str:
        try:
            if self.pipe.poll():
                return self.pipe.recv()
            return f"it did not end within {self.settings.timeout:g} s"
        except (EOFError, OSError):
            self._process.join(10)
            code = self._process.exitcode or 0
            return f"its process died: {signal.strsignal(-code) if code < 0 else f'status {code}'}"

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self.pipe.close()
            self._process = None


def _serve(pipe: Connection, settings: Settings) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent takes Ctrl-C, and stops us
    os.dup2(2, 1)  # what a kernel prints must stay out of the report
    try:
        backend = discovery.backend(settings.backend)
    except BackendError as error:
        pipe.send(error)
        return
    tester = Tester(backend, settings.seed, fuse=settings.fuse, threads=settings.threads)
    timed = settings.mode == "perf"
    listed, run = (speed_cases_of, tester.perf) if timed else (cases_of, tester.test)
    named = {subject.name: subject for subject in subjects(backend)}
    with contextlib.suppress(EOFError, OSError):
        while True:
            name, params = pipe.recv()
            if name == RANDOM.name:
                case = random_case(int(params.removeprefix("number=")))
            else:
                case = next(case for case in listed(named[name]) if case.params == params)
            pipe.send(run(case))
