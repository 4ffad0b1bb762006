"""Turns a plan's tasks into dispatches, with resolved addresses and barriers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ggpy import Backend, BackendError, Span, Tensor
from ggpy.graph import dtypes
from ggpy.rounding import round_up
from ggpy.runtime import cost
from ggpy.runtime.backend import Buffer, Buffers, Copy, Run, Task
from ggpy.runtime.hazards import Hazards, Range
from ggpy_vulkan.runtime.launch import (
    MAX_LOOP_ITERATIONS,
    Argument,
    Code,
    Counters,
    Gpu,
    Launch,
    Scale,
    Scratch,
)

PLAIN_FLOP = 4
"""The work of an operation outside a matmul. One inside it, or a byte moved, counts as 1."""


class Dispatch(NamedTuple):
    code: Code
    blocks: int
    values: dict[str, float]
    waits: bool  # whether a barrier comes first
    work: float
    first_block: int = 0


class Dispatches:
    """The launches of some tasks, which lack only their scratch memory."""

    def __init__(
        self, tasks: Sequence[Task], buffers: Buffers, gpu: Gpu, copy: Callable[[Copy, Gpu], Launch]
    ) -> None:
        self._buffers = buffers
        self._launches: list[tuple[Launch, Sequence[Argument], float]] = []  # outputs, and work
        for task in tasks:
            if isinstance(task, Copy):
                self._launches.append((copy(task, gpu), [task.destination], task.source.nbytes))
            else:
                work = _work(task.span)
                self._launches += ((x, task.span.outputs, work) for x in self._of(task, gpu))
        for code in (launch.code for launch, *_ in self._launches):
            if code.shared_bytes > gpu.shared_bytes:
                raise BackendError(
                    f"vulkan: the shader {code.name} needs {code.shared_bytes:,} bytes of shared "
                    f"memory, and this device has {gpu.shared_bytes:,}; try fuse=False"
                )
        arguments = [x for launch, *_ in self._launches for x in launch.arguments.values()]
        words = max((x.words for x in arguments if isinstance(x, Counters)), default=0)
        self._counter_bytes = round_up(4 * words, Backend.alignment)  # they come first
        most = max((x.stop for x in arguments if isinstance(x, Scratch)), default=0)
        self.scratch_bytes = self._counter_bytes + most
        self.used = [buffers(x.base) for x in arguments if isinstance(x, Tensor)]
        self.used += (x for x in arguments if isinstance(x, Buffer))

    def buffers_to_back_up(self) -> list[Buffer]:
        """Every written buffer, if a thread might reach MAX_LOOP_ITERATIONS; otherwise none."""
        if all(work < MAX_LOOP_ITERATIONS * launch.blocks for launch, _, work in self._launches):
            return []
        outputs = (x for _, own, _ in self._launches for x in own)
        written = (self._buffers(x) if isinstance(x, Tensor) else x for x in outputs)
        return list(dict.fromkeys(x for x in written if isinstance(x, Buffer)))

    def resolved(self, scratch: Buffer) -> Iterator[Dispatch]:
        hazards = Hazards()
        for launch, outputs, work in self._launches:
            reads: list[Range] = []
            writes: list[Range] = []
            values: dict[str, float] = {}
            for name, argument in launch.arguments.items():
                if isinstance(argument, int):
                    values[name] = argument
                elif isinstance(argument, Scale):
                    values[name] = self._f16_scale(argument)
                else:
                    buffer, first = self._place(argument, scratch)
                    start = buffer.memory.address + buffer.offset
                    own = isinstance(argument, Scratch | Counters)
                    written = own or any(argument is x for x in outputs)
                    (writes if written else reads).append((start, start + buffer.nbytes))
                    values[name] = start + first
            waits = hazards.must_wait(reads, writes)
            yield Dispatch(launch.code, launch.blocks, values, waits, 0 if launch.light else work)

    def _of(self, task: Run, gpu: Gpu) -> list[Launch]:
        """A matmul stays in f32 if f16 cannot hold all rows of its weights."""
        launches = task.launch(gpu)
        scales = (x for each in launches for x in each.arguments.values() if isinstance(x, Scale))
        if all(map(self._f16_scale, scales)):
            return launches
        return task.launch(replace(gpu, matrices=False))

    def _f16_scale(self, scale: Scale) -> float:
        return self._buffers(scale.weights).memory.f16_scale

    def _place(
        self, argument: Tensor | Buffer | Scratch | Counters, scratch: Buffer
    ) -> tuple[Buffer, int]:
        """An argument's buffer, and where its first element lies in that."""
        if isinstance(argument, Scratch):
            return scratch.part(self._counter_bytes + argument.start, argument.nbytes), 0
        if isinstance(argument, Counters):
            return scratch.part(0, 4 * argument.words), 0
        if isinstance(argument, Buffer):
            return argument, 0
        first = dtypes.nbytes((argument.layout.offset,), argument.dtype)
        return self._buffers(argument.base), first


def _work(span: Span) -> float:
    plain, matmul = cost.flops(span)
    return max(PLAIN_FLOP * plain + matmul, cost.traffic(span))
