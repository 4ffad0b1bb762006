"""Laying tasks out as the runner's table, with a barrier only where their memory meets."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ggpy import Tensor
from ggpy.rounding import round_up
from ggpy.runtime.backend import Buffer, Buffers, Copy, Task
from ggpy_cpu.crew import Crew
from ggpy_cpu.kernels.copy import copy_call
from ggpy_cpu.launch import Call, Launch, Workspace
from ggpy_cpu.target import Target

SMALLEST_CLAIM = 20_000
"""Less work than this, about two microseconds, is done sooner than shared."""
WORK_FOR_A_THREAD = 250_000
"""A job gets a thread for each so much work, which pays for waking it."""
LONGEST_WAVE = 32
"""After so many steps comes a barrier anyway, so that finding them takes linear time."""
_PAGE = 4096


def address(buffer: Buffer) -> int:
    return buffer.memory.ctypes.data + buffer.offset


def _extents(buffers: Iterable[Buffer]) -> list[range]:
    return [range(start := address(buffer), start + buffer.nbytes) for buffer in buffers]


def _meet(some: Iterable[range], others: Sequence[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in some for b in others)


class Step(NamedTuple):
    launch: Launch
    reads: Sequence[Buffer] = ()
    writes: Sequence[Buffer] = ()


def step_of(task: Task, buffers: Buffers, target: Target) -> Step:
    if isinstance(task, Copy):
        source, destination = task
        call = copy_call(target, address(source), address(destination), source.nbytes)
        return Step(Launch([[call]]), [source], [destination])
    span = task.span
    if not any(output.size for output in span.outputs):
        return Step(Launch([]))
    reads, writes = ([buffers(x) for x in tensors] for tensors in (span.inputs, span.outputs))
    return Step(task.launch(span, target), reads, writes)


def waves(steps: Iterable[Step]) -> list[list[Call]]:
    """The calls, in groups that have a barrier between them and none within."""
    found: list[list[Call]] = []
    wave: list[Step] = []
    read: list[range] = []
    written: list[range] = []
    for step in steps:
        reads, writes = _extents(step.reads), _extents(step.writes)
        if step.launch.workspace_bytes:
            writes.append(range(-1, 0))  # stands for the one workspace
        for number, calls in enumerate(step.launch.stages):
            depends = number or _meet(reads + writes, written) or _meet(writes, read)
            if depends or len(wave) in (0, LONGEST_WAVE):
                found.append([])
                wave, read, written = [], [], []
            found[-1] += calls
            wave.append(step)
            read += reads
            written += writes
    return found


class Recording:
    """Calling it runs the steps. It keeps alive all the memory whose addresses it holds."""

    def __init__(
        self,
        steps: Sequence[Step],
        buffers: Buffers,
        allocate: Callable[[int], Buffer],
        crew: Crew,
        threads: int,
    ) -> None:
        self.waves = waves(steps)
        calls = [call for wave in self.waves for call in wave]
        shared = sum(call.work for call in calls if call.items > 1)
        widest = max((sum(call.items for call in wave) for wave in self.waves), default=1)
        self.threads = max(min(threads, widest, int(shared // WORK_FOR_A_THREAD)), 1)
        self._crew = crew
        self._steps = steps
        self._workspace = allocate(max((s.launch.workspace_bytes for s in steps), default=0))
        pitch = round_up(max((call.kernel.scratch_bytes for call in calls), default=0), _PAGE)
        self._scratch = allocate(pitch * self.threads)
        fields = [call.fields[name] for call in calls for name in call.kernel.fields]
        self._fields = np.array([self._word(field, buffers) for field in fields], np.int64)
        items = sum(call.items for call in calls)
        head = [len(calls), items, self.threads, address(self._scratch), pitch]
        self._job = np.array(head + self._entries(), np.int64)
        self._job_address = self._job.ctypes.data

    def _word(self, field: int | Tensor | Workspace, buffers: Buffers) -> int:
        if isinstance(field, Workspace):
            return address(self._workspace) + field.offset
        return address(buffers(field)) if isinstance(field, Tensor) else field

    def _entries(self) -> list[int]:
        words: list[int] = []
        fields, first = self._fields.ctypes.data, 0
        for wave in self.waves:
            after = first
            for call in wave:
                share = SMALLEST_CLAIM / max(call.work, 1) if self.threads > 1 else 1
                grain = math.ceil(call.items * share)
                words += [call.kernel.address, fields, first, first + call.items, after, grain]
                fields += self._fields.itemsize * len(call.kernel.fields)
                first += call.items
        return words

    def __call__(self) -> None:
        self._crew.run(self._job_address, self.threads)
