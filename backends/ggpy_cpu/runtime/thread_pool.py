"""The thread pool. Its workers share a job with the calling thread, and park when idle."""

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial

import numpy as np

from ggpy_cpu.kernels import dispatch
from ggpy_cpu.kernels.dispatch import Shared
from ggpy_cpu.runtime.compiler import routine_address
from ggpy_cpu.target import Target

_TWO_WORDS = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)  # called without the GIL


def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _Worker(threading.Thread):
    def __init__(self, work: Callable[[], None], number: int) -> None:
        super().__init__(name=f"ggpy-cpu-{number}", daemon=True)
        self._work = work
        self._wakeup = threading.Lock()  # released to wake it, which is far quicker than an Event
        self.stopped = False

    def run(self) -> None:
        while self._wakeup.acquire() and not self.stopped:
            self._work()

    def wake(self) -> None:
        if self._wakeup.locked():
            self._wakeup.release()


def _stop_workers(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.stopped = True
        worker.wake()


class ThreadPool:
    """It runs one job at a time: callers hold their backend's lock."""

    def __init__(self, target: Target) -> None:
        self._run_job = _TWO_WORDS(routine_address(target, dispatch.run_job))
        self._run_worker = _TWO_WORDS(routine_address(target, dispatch.run_worker))
        self._workers: list[_Worker] = []
        self._reset()
        weakref.finalize(self, _stop_workers, self._workers)

    def _reset(self) -> None:
        self._process = os.getpid()
        self._workers.clear()
        self._shared = np.zeros(Shared.SIZE, np.int64)
        self._shared[Shared.YIELD] = _yield_address()
        self._shared_address = self._shared.ctypes.data

    def run(self, job: int, threads: int) -> None:
        if self._workers and self._process != os.getpid():  # a fork leaves the workers behind
            self._reset()
        if threads > 1:
            self._spawn(threads - 1)
            for worker in self._workers[: threads - 1]:
                worker.wake()
        self._run_job(self._shared_address, job)

    def shrink(self, threads: int) -> None:
        """End the workers that a job of this many threads leaves idle. A larger one starts them."""
        spare, self._workers[threads - 1 :] = self._workers[threads - 1 :], []
        _stop_workers(spare)
        for worker in spare:  # its number, and so its workspace, may go to another
            worker.join()

    def _spawn(self, count: int) -> None:
        while len(self._workers) < count:
            self._process = os.getpid()
            number = len(self._workers) + 1
            # `ctypes` keeps the shared words alive, for a worker that outlives the pool.
            worker = _Worker(partial(self._run_worker, self._shared.ctypes, number), number)
            try:
                worker.start()
            except RuntimeError:  # the system allows no more threads; the caller does the work
                return
            self._workers.append(worker)
