"""Streaming weights: a stream of their own copies them into a ring, ahead of the kernels."""

import itertools
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ggpy.codegen.gpu.unpack import Chunk, chunks, panel_field
from ggpy.graph.const import Const
from ggpy.rounding import ceil_div
from ggpy.runtime.backend import Buffer
from ggpy.runtime.uploads import SLOTS, HostWeight, Uploader
from ggpy_cuda.runtime import driver, weights
from ggpy_cuda.runtime.device import Releases, address
from ggpy_cuda.runtime.launch import THREADS, Code
from ggpy_cuda.runtime.recording import Recorder

SMALLEST_LOCKED = 16 << 20
"""A smaller array may share its pages with others."""


class _Slot(NamedTuple):
    address: int
    filled: Any  # events
    emptied: Any


class CudaUploader(Uploader):
    """`overflows` says of each const that streams whether it `overflows_f16`."""

    def __init__(
        self,
        cupy: Any,
        recorder: Recorder,
        releases: Releases,
        ring: Buffer,
        unpack_code: Callable[[str, int, tuple[str, ...]], Code],
        overflows: MutableMapping[Const, bool],
    ) -> None:
        self._recorder, self._device, self._ring = recorder, recorder.device, ring
        self._unpack_code, self._overflows = unpack_code, overflows
        self._slot_bytes = ring.nbytes // SLOTS
        event = partial(cupy.cuda.Event, disable_timing=True)
        with self._device:
            self._stream = cupy.cuda.Stream(non_blocking=True)
            starts = range(address(ring), address(ring) + ring.nbytes, self._slot_bytes)
            slots = [_Slot(start, event(), event()) for start in starts]
            for slot in slots:  # the ring is still being zeroed
                slot.emptied.record(self._device.stream)
        self._slots = itertools.cycle(slots)
        self._seen: dict[int, np.ndarray] = {}
        self._locked: list[np.ndarray] = []
        releases.when_dropped(self, _unlock, self._locked)

    def buffer(self, weight: HostWeight, room: Buffer) -> Buffer:
        if (const := weight.const) not in self._overflows:
            self._overflows[const] = weights.overflows_f16(const, partial(panel_field, weight))
        return weights.BeyondF16(*room) if self._overflows[const] else room

    def upload(self, weight: HostWeight, room: Buffer) -> Callable[[], None]:
        device, copies = self._device, self._stream
        parts = [(x.source, self._taker(weight, x, room)) for x in chunks(weight, self._slot_bytes)]

        def enqueue() -> None:
            with device:
                self._lock_pages(weight)
                for (source, take), slot in zip(parts, self._slots):
                    copies.wait_event(slot.emptied)
                    device.copy(slot.address, source.ctypes.data, source.nbytes, copies)
                    slot.filled.record(copies)
                    device.stream.wait_event(slot.filled)
                    take(slot.address)
                    slot.emptied.record(device.stream)

        return enqueue

    def _taker(self, weight: HostWeight, chunk: Chunk, room: Buffer) -> Callable[[int], None]:
        """The function that moves the chunk from a slot to its place."""
        device = self._device
        if not chunk.numbers:
            return lambda slot: device.copy(address(room) + chunk.start, slot, chunk.source.nbytes)
        code = self._unpack_code(weight.const.dtype, weight.panel_rows, tuple(chunk.numbers))
        function = self._recorder.loaded.get(code) or self._recorder.load([code])[code]
        arguments = [[x] for x in (0, address(room), *chunk.numbers.values())]
        launch = driver.PreparedLaunch(
            function.ptr, THREADS, device.stream.ptr, arguments, pdl=False, streamed=None
        )

        def unpack(slot: int, alive: object = (function, room)) -> None:
            launch.words[0] = slot
            launch.launch(ceil_div(chunk.words, THREADS), 1, 0)

        return unpack

    def _lock_pages(self, weight: HostWeight) -> None:
        """The GPU reads locked pages by itself, several times as fast as the driver copies others.

        The system may refuse, and the copy then goes the slow way. A mapped file is never locked.
        """
        memory = weight.buffer.memory
        if id(memory) not in self._seen:
            self._seen[id(memory)] = memory
            if weight.may_lock and memory.flags.owndata and memory.nbytes >= SMALLEST_LOCKED:
                cuda = driver.bindings()
                flags = cuda.CU_MEMHOSTREGISTER_PORTABLE
                if not any(cuda.cuMemHostRegister(memory.ctypes.data, memory.nbytes, flags)):
                    self._locked.append(memory)


def _unlock(locked: list[np.ndarray]) -> None:
    for memory in locked:
        driver.bindings().cuMemHostUnregister(memory.ctypes.data)
