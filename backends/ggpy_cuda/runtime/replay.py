"""Running a recording's launches at some sizes: one by one at first, and then as a CUDA graph."""

from collections.abc import Callable, Mapping, MutableSequence, Sequence
from functools import partial
from typing import NamedTuple

from ggpy_cuda.runtime.device import Device

DIRECT_CALLS = 2
"""A size may never come again, so it gets its graph only when it has."""


class Pointer(NamedTuple):
    """An argument of a prepared launch."""

    words: MutableSequence[int]
    at: int


class Replay:
    """`enqueue` puts some of the tasks on the stream, by their places. `results` has the pointer to
    each of the last launch's `Launch.results`, by its address."""

    def __init__(
        self,
        device: Device,
        enqueue: Callable[[Sequence[int]], None],
        tasks: int,
        results: Mapping[int, Pointer],
        direct_calls: int,
    ) -> None:
        self._device, self._enqueue, self._last = device, enqueue, tasks - 1
        self.results = results
        self._all = _Graph(device, partial(enqueue, range(tasks)), direct_calls)
        self._before_last = _Graph(device, partial(enqueue, range(self._last)), DIRECT_CALLS)

    def __call__(self) -> None:
        with self._device:
            self._all.launch()

    def redirected(self, result: int, destination: int) -> None:
        """Run with a result at another address. A graph holds its arguments, so the last launch
        stays out of it."""
        words, at = self.results[result]
        with self._device:
            if self._last:
                self._before_last.launch()
            words[at] = destination
            try:
                self._enqueue([self._last])
            finally:
                words[at] = result


class _Graph:
    """It enqueues its first calls directly, and is captured while the last of them runs."""

    def __init__(self, device: Device, enqueue: Callable[[], None], direct_calls: int) -> None:
        self._device, self._enqueue, self._direct_calls = device, enqueue, direct_calls
        self._graph = None if direct_calls else device.capture(enqueue)

    def launch(self) -> None:
        if self._graph is not None:
            return self._graph.launch(self._device.stream)
        self._enqueue()
        self._direct_calls -= 1
        if self._direct_calls <= 0:
            self._graph = self._device.capture(self._enqueue)
        return None
