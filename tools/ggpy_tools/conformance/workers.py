"""Running cases in other processes, so that a crash or a hang costs only its own case."""

import contextlib
import functools
import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Self

from ggpy.errors import Error
from ggpy.rounding import ceil_div
from ggpy.runtime import discovery
from ggpy_tools.conformance import imports
from ggpy_tools.conformance.case import Case
from ggpy_tools.conformance.catalogue import cases_of, speed_cases_of, subjects
from ggpy_tools.conformance.random_graphs import RANDOM, random_case
from ggpy_tools.conformance.result import Result
from ggpy_tools.conformance.shrinking import family_of
from ggpy_tools.conformance.sizes.family import Sizes
from ggpy_tools.conformance.tester import Tester

BATCH = 24
"""Neighbouring cases share kernels, so each process takes a run of them."""
TAPER = 3
"""Runs get shorter near the end, so that all processes finish together."""
_BLAS_THREADS = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


class Settings(NamedTuple):
    backend: str
    mode: str = "test"  # or "perf"
    seed: int = 0
    fuse: bool = True
    threads: int | None = None
    timeout: float = 300.0  # seconds, for one case
    imports: tuple[str, ...] = ()  # as `--import` names them


class _Job(NamedTuple):
    """Cases hold functions, so each process finds its own by their names."""

    subject: str
    params: str
    sizes: Sizes | None = None


class Workers:
    """Up to `count` processes, each started on first use, and again after a crash."""

    def __init__(self, settings: Settings, count: int = 1) -> None:
        self._workers = [_Worker(settings, alone=count == 1) for _ in range(count)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers:
            worker.stop()

    def run(self, cases: Sequence[Case]) -> Iterator[Result]:
        """The results, in the order of the cases, each as soon as it can be."""
        return self._results([_Job(case.subject.name, case.params) for case in cases])

    def resized(self, case: Case, sizes: Sizes) -> Result:
        """The result of the case at other sizes."""
        family, _ = family_of(case)
        other = family.make(**sizes)
        (result,) = self._results([_Job(case.subject.name, case.params, dict(sizes))])
        return replace(result, params=other.params)

    def _results(self, jobs: Sequence[_Job]) -> Iterator[Result]:
        waiting = deque(enumerate(jobs))
        results: dict[int, Result] = {}
        try:
            for wanted in range(len(jobs)):
                while wanted not in results:
                    results.update(self._next_results(waiting))
                yield results.pop(wanted)
        finally:
            for worker in self._workers:
                if worker.queue:  # the caller gave up
                    worker.queue.clear()
                    worker.stop()

    def _next_results(self, waiting: deque[tuple[int, _Job]]) -> Iterator[tuple[int, Result]]:
        for worker in self._workers:
            if waiting and not worker.queue:
                count = min(BATCH, ceil_div(len(waiting), TAPER * len(self._workers)))
                worker.queue.extend(waiting.popleft() for _ in range(count))
                worker.send()
        busy = [worker for worker in self._workers if worker.queue]
        soonest = min(worker.deadline for worker in busy)
        ready = wait([worker.pipe for worker in busy], max(soonest - time.monotonic(), 0))
        for worker in busy:
            if worker.pipe in ready or worker.deadline <= time.monotonic():
                yield worker.receive()


class _Worker:
    pipe: Any

    def __init__(self, settings: Settings, alone: bool) -> None:
        self.settings = settings
        self._alone = alone
        self.queue: deque[tuple[int, _Job]] = deque()
        self.deadline = 0.0
        self._process: Any = None

    def send(self) -> None:
        """Start on the first case in the queue."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")  # a device does not survive a fork
            self.pipe, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self.settings), daemon=True)
            with contextlib.nullcontext() if self._alone else _one_blas_thread():
                process.start()
            theirs.close()
            self._process = process
        self.deadline = time.monotonic() + self.settings.timeout
        with contextlib.suppress(OSError):  # `receive` will find that it has died
            self.pipe.send(self.queue[0][1])

    def receive(self) -> tuple[int, Result]:
        at, job = self.queue.popleft()
        answer = self._answer()
        if isinstance(answer, Error):
            self.stop()
            raise answer
        if isinstance(answer, str):
            names = (self.settings.backend, job.subject, job.params)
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


@contextlib.contextmanager
def _one_blas_thread() -> Iterator[None]:
    """For a process that starts now. Otherwise the reference of each would spin on every core."""
    unset = [name for name in _BLAS_THREADS if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, "1"))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


def _serve(pipe: Connection, settings: Settings) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent takes Ctrl-C, and stops us
    os.dup2(2, 1)  # what a kernel prints must stay out of the report
    try:
        imports.load(settings.imports)
        backend = discovery.backend(settings.backend)
    except Error as error:
        pipe.send(error)
        return
    tester = Tester(backend, settings.seed, fuse=settings.fuse, threads=settings.threads)
    timed = settings.mode == "perf"
    named = {subject.name: subject for subject in subjects(backend)}

    @functools.cache
    def listed(name: str) -> dict[str, Case]:
        cases = speed_cases_of(named[name]) if timed else cases_of(named[name], backend)
        return {case.params: case for case in cases}

    def found(name: str, params: str) -> Case:
        if name == RANDOM.name:
            return random_case(int(params.removeprefix("number=")), tester.claims.runs)
        return listed(name)[params]

    with contextlib.suppress(EOFError, OSError):
        while True:
            name, params, sizes = pipe.recv()
            case = found(name, params)
            case = case if sizes is None else family_of(case)[0].make(**sizes)
            pipe.send(tester.perf(case) if timed else tester.test(case))
