"""Watching a backend's memory: a run may change its outputs, and no other byte."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

import ggpy as gg
from ggpy.fusion.span import Options
from ggpy.graph.const import Const
from ggpy.graph.dims import AT_THE_BOUNDS, Sizes
from ggpy.graph.op import Kind
from ggpy.rounding import round_up
from ggpy.runtime.backend import Buffer, Buffers, Copy, Recording, Run, Task
from ggpy_tools.conformance.standins import Forwarder

GUARD_BYTES = 1024

# NaN in every float type. It varies, so that poison copied from elsewhere is seen as a change.
_POISON = np.random.default_rng(0).integers(0xFFC0, 0x10000, 4099, np.uint16).view(np.uint8)


class Guarded(Forwarder):
    """Before each run, poisons all but the inputs and states. After it, fills in `faults`."""

    def __init__(self, original: gg.Backend) -> None:
        super().__init__(original)
        self.guard = round_up(GUARD_BYTES, self.alignment)
        self.faults: list[str] = []
        self._allocations: list[Buffer] = []
        self._given: list[Buffer] = []
        self._written: list[list[Buffer]] = []  # by each recording

    def allocate(self, nbytes: int) -> Buffer:
        whole = self.original.allocate(round_up(nbytes, self.alignment) + 2 * self.guard)
        self._allocations.append(whole)
        return whole.part(self.guard, nbytes)

    def record(
        self, tasks: Sequence[Task], buffers: Buffers, options: Options
    ) -> Callable[[], None]:
        replay = self.original.record(tasks, buffers, options)
        return self._watched(lambda sizes: replay, tasks, buffers)(AT_THE_BOUNDS)

    def record_dims(self, tasks: Sequence[Task], buffers: Buffers, options: Options) -> Recording:
        """A tensor's memory past the size of the call is poisoned and watched too."""
        return self._watched(self.original.record_dims(tasks, buffers, options), tasks, buffers)

    def _watched(self, recording: Recording, tasks: Sequence[Task], buffers: Buffers) -> Recording:
        def used(x: gg.Tensor) -> Buffer:
            return buffers(x) if isinstance(x, Const) else buffers(x).part(0, x.nbytes)

        spans = [task.span for task in tasks if isinstance(task, Run)]
        touched = (x for span in spans for x in span.inputs + span.outputs)
        placed = {x: used(x) for x in touched if x.size and x.literal is None}
        self._given += [buffer for x, buffer in placed.items() if x.kind is Kind.LEAF]
        consts = [buffer for x, buffer in placed.items() if isinstance(x, Const)]
        written = [used(x) for span in spans for x in span.outputs]
        written += [task.destination for task in tasks if isinstance(task, Copy)]
        self._written.append(written)

        def watched(replay: Callable[[], None], sizes: Sizes) -> None:
            def sized(buffer: Buffer) -> Buffer:
                return buffer.part(0, sizes(buffer.nbytes))

            # A plan that checks computed indices is two recordings, and each needs the other's.
            kept = self._given + [x for own in self._written if own is not written for x in own]
            before = [self._poisoned(whole, map(sized, kept)) for whole in self._allocations]
            before += map(self.read, consts)
            replay()
            for whole, old in zip(self._allocations + consts, before):
                changed = self.read(whole) != old
                for part in _parts(whole, map(sized, written)):
                    changed[part] = False
                if changed.any():
                    near = {x: sized(buffer) for x, buffer in placed.items()}
                    self.faults.append(_described(whole, int(changed.argmax()), near))

        return lambda sizes: partial(watched, recording(sizes), sizes)

    def _poisoned(self, whole: Buffer, kept: Iterable[Buffer]) -> np.ndarray:
        start = 2 * 101 * next(at for at, x in enumerate(self._allocations) if x is whole)
        content = np.resize(np.roll(_POISON, start), whole.nbytes)
        for part in _parts(whole, kept):
            content[part] = self.read(whole.part(part.start, part.stop - part.start))
        self.write(whole, content)
        return content


def _parts(whole: Buffer, buffers: Iterable[Buffer]) -> Iterator[slice]:
    for buffer in buffers:
        start = buffer.offset - whole.offset
        if buffer.memory is whole.memory and 0 <= start < whole.nbytes and buffer.nbytes:
            yield slice(start, start + buffer.nbytes)


def _described(whole: Buffer, byte: int, placed: dict[gg.Tensor, Buffer]) -> str:
    """What a change to this byte is, told by the nearest tensor."""
    near = [(x, part) for x, buffer in placed.items() for part in _parts(whole, [buffer])]
    if not near:
        return "it wrote to memory that it was not given"
    tensor, part = min(near, key=lambda pair: max(pair[1].start - byte, byte - pair[1].stop))
    if byte >= part.stop:
        return f"it wrote past the end of {tensor!r}, from byte {byte - part.stop} after it"
    if byte < part.start:
        return f"it wrote before the start of {tensor!r}, from {part.start - byte} bytes before it"
    return f"it changed its input {tensor!r}, from byte {byte - part.start}"
