"""Records launches as a table for the dispatch loop, with barriers only where buffers overlap."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ggpy import Tensor
from ggpy.rounding import round_up
from ggpy.runtime.backend import Buffer, Buffers
from ggpy.runtime.hazards import Hazards, Range
from ggpy_cpu.runtime.launch import Call, Launch, Workspace
from ggpy_cpu.runtime.thread_pool import ThreadPool

SMALLEST_SHARE = 20_000
"""Less work than this, about two microseconds, is not worth sharing between threads."""
WORK_FOR_A_THREAD = 250_000
"""A job gets one thread for each such amount of work, which pays for waking it."""
_PAGE = 4096


def address(buffer: Buffer) -> int:
    return buffer.memory.ctypes.data + buffer.offset


def _extents(buffers: Iterable[Buffer]) -> list[Range]:
    return [(start := address(buffer), start + buffer.nbytes) for buffer in buffers]


class BoundLaunch(NamedTuple):
    launch: Launch
    reads: Sequence[Buffer] = ()
    writes: Sequence[Buffer] = ()


def waves(launches: Iterable[BoundLaunch]) -> list[list[Call]]:
    """The calls, in groups that have a barrier between them and none within."""
    found: list[list[Call]] = [[]]
    hazards = Hazards()
    for bound in launches:
        reads, writes = _extents(bound.reads), _extents(bound.writes)
        if bound.launch.workspace_bytes:
            writes.append((-1, 0))  # stands for the one workspace
        for calls in bound.launch.stages:  # all have the same writes, so each waits for the last
            if hazards.must_wait(reads, writes):
                found.append([])
            found[-1] += calls
    return found


class Recording:
    """Calling it runs the launches. It keeps alive all the memory whose addresses it holds."""

    def __init__(
        self,
        launches: Sequence[BoundLaunch],
        buffers: Buffers,
        allocate: Callable[[int], Buffer],
        thread_pool: ThreadPool,
        threads: int,
    ) -> None:
        self.waves = waves(launches)
        calls = [call for wave in self.waves for call in wave]
        shared = sum(call.work for call in calls if call.items > 1)
        widest = max(sum(call.items for call in wave) for wave in self.waves)
        self.threads = max(min(threads, widest, int(shared // WORK_FOR_A_THREAD)), 1)
        self._thread_pool = thread_pool
        self._launches = launches
        self._workspace = allocate(max((s.launch.workspace_bytes for s in launches), default=0))
        pitch = round_up(max((call.kernel.scratch_bytes for call in calls), default=0), _PAGE)
        self._scratch = allocate(pitch * self.threads)
        fields = [call.fields[name] for call in calls for name in call.kernel.fields]
        self._fields = np.array([self._word(field, buffers) for field in fields], np.int64)
        items = sum(call.items for call in calls)
        head = [len(calls), items, self.threads, address(self._scratch), pitch]
        self._job = np.array(head + self._entries(), np.int64)
        self._job_address = self._job.ctypes.data

    def _word(self, field: float | Tensor | Workspace, buffers: Buffers) -> int:
        if isinstance(field, float):
            return int(np.float64(field).view(np.int64))
        if isinstance(field, Workspace):
            return address(self._workspace) + field.offset
        return address(buffers(field)) if isinstance(field, Tensor) else field

    def _entries(self) -> list[int]:
        words: list[int] = []
        fields, first = self._fields.ctypes.data, 0
        for wave in self.waves:
            after = first
            for call in wave:
                share = SMALLEST_SHARE / max(call.work, 1) if self.threads > 1 else 1
                grain = math.ceil(call.items * share)
                words += [call.kernel.address, fields, first, first + call.items, after, grain]
                fields += self._fields.itemsize * len(call.kernel.fields)
                first += call.items
        return words

    def __call__(self) -> None:
        self._thread_pool.run(self._job_address, self.threads)
