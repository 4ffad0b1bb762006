"""Records launches as a table for the dispatch loop, with barriers only where buffers overlap."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ggpy import Tensor
from ggpy.graph.dims import AT_THE_BOUNDS, Sizes, upper
from ggpy.rounding import round_up
from ggpy.runtime.backend import Buffer, Buffers
from ggpy.runtime.hazards import Hazards, Range
from ggpy.runtime.numbers import Numbers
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
    return [(start := address(buffer), start + upper(buffer.nbytes)) for buffer in buffers]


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
        for stage, calls in enumerate(bound.launch.stages):
            if hazards.must_wait(reads, writes) or stage:
                found.append([])
            found[-1] += calls
    return found


class Recording:
    """The launches for any sizes. It keeps alive all the memory whose addresses it holds."""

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
        self._thread_pool, self._launches = thread_pool, launches
        self._items = Numbers([call.items for call in calls])
        self._work = Numbers([call.work for call in calls])
        lengths = np.array([len(wave) for wave in self.waves])
        self._wave_ends = lengths.cumsum()
        self._wave_starts = np.repeat(self._wave_ends - lengths, lengths)
        most = self._items.at(AT_THE_BOUNDS), self._work.at(AT_THE_BOUNDS)
        self._most_threads = self._threads(threads, *most) if self._items.is_fixed else threads
        self._workspace = allocate(
            max((upper(x.launch.workspace_bytes) for x in launches), default=0)
        )
        self._pitch = round_up(max((call.kernel.scratch_bytes for call in calls), default=0), _PAGE)
        self._scratch = allocate(self._pitch * self._most_threads)
        fields = [call.fields[name] for call in calls for name in call.kernel.fields]
        self._fields = Numbers([self._word(field, buffers) for field in fields])
        self._kernels = np.array([call.kernel.address for call in calls], np.int64)
        counts = np.array([len(call.kernel.fields) for call in calls], np.int64)
        self._field_offsets = 8 * (counts.cumsum() - counts)

    def _word(self, field: float | Tensor | Workspace, buffers: Buffers) -> int:
        if isinstance(field, float):
            return int(np.float64(field).view(np.int64))
        if isinstance(field, Workspace):
            return address(self._workspace) + field.offset
        return address(buffers(field)) if isinstance(field, Tensor) else field

    def _threads(self, most: int, items: np.ndarray, work: np.ndarray) -> int:
        ends = np.concatenate([[0], items.cumsum()])[self._wave_ends]
        widest, shared = np.diff(ends, prepend=0).max(), work[items > 1].sum(dtype=float)
        return max(int(min(most, widest, shared // WORK_FOR_A_THREAD)), 1)

    def at(self, sizes: Sizes) -> Callable[[], None]:
        items, work, fields = (x.at(sizes) for x in (self._items, self._work, self._fields))
        threads = self._threads(self._most_threads, items, work)
        grains = np.ceil(items * (SMALLEST_SHARE / np.maximum(work, 1))) if threads > 1 else items
        firsts = items.cumsum() - items
        places, afters = fields.ctypes.data + self._field_offsets, firsts[self._wave_starts]
        entries = [self._kernels, places, firsts, firsts + items, afters, grains.astype(np.int64)]
        head = [len(items), items.sum(), threads, address(self._scratch), self._pitch]
        words = np.concatenate([np.array(head, np.int64), np.stack(entries, 1).ravel()])
        run, job = self._thread_pool.run, words.ctypes.data
        return lambda alive=(self, words, fields): run(job, threads)  # type: ignore[misc]
