"""Turns a plan's tasks into dispatches, with resolved addresses and barriers."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ggpy import BackendError, Span, Tensor
from ggpy.codegen.gpu.ranges import picked
from ggpy.graph import dtypes
from ggpy.graph.dims import AT_THE_BOUNDS, Size, Sizes, lower, upper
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

COUNTER_BYTES = 4096
"""Counters get room in units of this, so that another range seldom needs more."""
PLAIN_FLOP = 4
"""An operation outside a matmul counts as so many inside one."""


class Dispatch(NamedTuple):
    code: Code
    blocks: int
    values: dict[str, float]
    waits: bool  # whether a barrier comes first
    flops: float = 0
    nbytes: float = 0
    first_block: int = 0


class _Resolved(NamedTuple):
    """A launch with its addresses. `variables` are the values that depend on a dim."""

    launch: Launch
    values: dict[str, float]
    variables: list[tuple[str, int]]
    reads: list[Range]
    writes: list[Range]
    used: list[Buffer]


class Dispatches:
    """The launches of some tasks, for any sizes. Those of a range are resolved on first use."""

    def __init__(
        self,
        tasks: Sequence[Task],
        buffers: Buffers,
        gpu: Gpu,
        copy: Callable[[Copy, Gpu], Launch],
        allocate_scratch: Callable[[int, int], Buffer],
    ) -> None:
        self._buffers, self._gpu, self._allocate_scratch = buffers, gpu, allocate_scratch
        runs = {x.span: x for x in tasks if isinstance(x, Run)}  # a profile repeats its spans
        launches = {span: launches_of(run, gpu, buffers) for span, run in runs.items()}
        self._tasks = [
            (x, [copy(x, gpu)] if isinstance(x, Copy) else launches[x.span]) for x in tasks
        ]
        firsts: dict[Hashable, Span] = {}
        self._alike = {span: firsts.setdefault(span.signature, span) for span in runs}
        self._resolved: dict[int, _Resolved] = {}  # by the launch's id
        self._scratch, self._counter_bytes = Buffer(None, 0, -1), 0  # the counters come first
        self._resolve(AT_THE_BOUNDS)

    def at(self, sizes: Sizes) -> tuple[list[Dispatch], list[Buffer], list[Buffer]]:
        """The dispatches, the buffers that they use, and those to back up: every written one if a
        thread might reach MAX_LOOP_ITERATIONS, and otherwise none."""
        works = {x: _work(x, sizes) for x in set(self._alike.values())}
        hazards, dispatches, used = Hazards(), [], []
        for (task, _), own in zip(self._tasks, self._resolve(sizes)):
            work = (
                (0, 2 * sizes(task.source.nbytes))
                if isinstance(task, Copy)
                else works[self._alike[task.span]]
            )
            for launch, values, variables, reads, writes, buffers in own:
                if blocks := sizes(launch.blocks):
                    values = values | {name: sizes(size) for name, size in variables}
                    waits, share = (
                        hazards.must_wait(reads, writes),
                        (0, 0) if launch.light else work,
                    )
                    dispatches.append(Dispatch(launch.code, blocks, values, waits, *share))
                    used += buffers
        is_long = any(max(x.flops, x.nbytes) >= MAX_LOOP_ITERATIONS * x.blocks for x in dispatches)
        return dispatches, used, self._written() if is_long and self._gpu.limits_loops else []

    def _written(self) -> list[Buffer]:
        outputs = (x for task, _ in self._tasks for x in _outputs(task))
        return [self._scratch, *(self._buffers(x) if isinstance(x, Tensor) else x for x in outputs)]

    def _resolve(self, sizes: Sizes) -> list[list[_Resolved]]:
        launches = [list(picked(own, sizes)) for _, own in self._tasks]
        self._provide([x for own in launches for x in own if id(x) not in self._resolved])
        for (task, _), own in zip(self._tasks, launches):
            for launch in own:
                if id(launch) not in self._resolved:
                    self._resolved[id(launch)] = self._placed(launch, _outputs(task))
        return [[self._resolved[id(launch)] for launch in own] for own in launches]

    def _provide(self, launches: Sequence[Launch]) -> None:
        """Split-K can make fewer rows need more scratch memory than the bound."""
        for code in (launch.code for launch in launches):
            if code.shared_bytes > self._gpu.shared_bytes:
                raise BackendError(
                    f"vulkan: the shader {code.name} needs {code.shared_bytes:,} bytes of shared "
                    f"memory, and this device has {self._gpu.shared_bytes:,}; try fuse=False"
                )
        arguments = [x for launch in launches for x in launch.arguments.values()]
        words = max((upper(x.words) for x in arguments if isinstance(x, Counters)), default=0)
        most = max((upper(x.stop) for x in arguments if isinstance(x, Scratch)), default=0)
        room = self._scratch.nbytes - self._counter_bytes
        if 4 * words > self._counter_bytes or most > room:
            counter_bytes = max(round_up(4 * words, COUNTER_BYTES), self._counter_bytes)
            # Counters must stay zero, so only recordings with as many may share the memory.
            self._scratch = self._allocate_scratch(counter_bytes + max(most, room), counter_bytes)
            self._counter_bytes = counter_bytes
            self._resolved.clear()  # a span's launches must agree on where its scratch lies

    def _placed(self, launch: Launch, outputs: Sequence[Argument]) -> _Resolved:
        found = _Resolved(launch, {}, [], [], [], [])
        for name, argument in launch.arguments.items():
            if isinstance(argument, int | Size):
                found.values[name] = argument
            elif isinstance(argument, Scale):
                found.values[name] = _f16_scale(argument, self._buffers)
            else:
                buffer, first = self._place(argument)
                start = buffer.memory.address + buffer.offset
                own = isinstance(argument, Scratch | Counters)
                written = own or any(argument is x for x in outputs)
                (found.writes if written else found.reads).append(
                    (start, start + upper(buffer.nbytes))
                )
                found.values[name] = start + first
                found.used.append(buffer)
        found.variables.extend((name, x) for name, x in found.values.items() if isinstance(x, Size))
        return found

    def _place(self, argument: Tensor | Buffer | Scratch | Counters) -> tuple[Buffer, int]:
        """An argument's buffer, and where its first element lies in that."""
        if isinstance(argument, Scratch):
            least = lower(argument.start)
            part = self._scratch.part(self._counter_bytes + least, argument.stop - least)
            return part, argument.start - least
        if isinstance(argument, Counters):
            return self._scratch.part(0, 4 * argument.words), 0
        if isinstance(argument, Buffer):
            return argument, 0
        first = dtypes.nbytes((argument.layout.offset,), argument.dtype)
        return self._buffers(argument.base), first


def launches_of(task: Run, gpu: Gpu, buffers: Buffers) -> list[Any]:
    """A matmul stays in f32 if f16 cannot hold all rows of its weights."""
    launches = task.launch(gpu)
    arguments = (x for each in picked(launches, AT_THE_BOUNDS) for x in each.arguments.values())
    if all(_f16_scale(x, buffers) for x in arguments if isinstance(x, Scale)):
        return launches
    return task.launch(replace(gpu, matrices=False))


def _f16_scale(scale: Scale, buffers: Buffers) -> float:
    return buffers(scale.weights).memory.f16_scale


def _outputs(task: Task) -> Sequence[Tensor | Buffer]:
    return [task.destination] if isinstance(task, Copy) else task.span.outputs


def _work(span: Span, sizes: Sizes) -> tuple[float, float]:
    plain, matmul = cost.flops(span, sizes)
    return PLAIN_FLOP * plain + matmul, cost.traffic(span, sizes)
