"""A CUDA device's stream, and the context in which it is the current device."""

import os
from collections.abc import Callable
from typing import Any

from ggpy.errors import BackendError
from ggpy.runtime.backend import Buffer


def address(buffer: Buffer) -> int:
    return buffer.memory.ptr + buffer.offset


class Device:
    """A `with` block makes it current, and turns CuPy's errors into `BackendError`."""

    def __init__(self, name: str, cupy: Any, index: int) -> None:
        self._name, self._index, self._runtime = name, index, cupy.cuda.runtime
        self._errors = (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)
        self._outer: list[int] = []
        self._process = os.getpid()
        self.is_capturing = False
        with self:
            self.stream = cupy.cuda.Stream(non_blocking=True)

    def __enter__(self) -> None:
        if os.getpid() != self._process:
            raise BackendError(
                f"{self._name}: a forked child cannot use the GPU that its parent opened; "
                "start the process with multiprocessing's 'spawn'"
            )
        self._outer.append(self._runtime.getDevice())
        self._runtime.setDevice(self._index)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if (outer := self._outer.pop()) != self._index:
            self._runtime.setDevice(outer)
        if isinstance(error, self._errors):
            raise BackendError(f"{self._name}: {error}") from error

    def capture(self, enqueue: Callable[[], None]) -> Any:
        """The CUDA graph of the work that a function puts on the stream."""
        with self:
            self.stream.begin_capture()
            self.is_capturing = True
            try:
                enqueue()
            finally:
                graph = self.stream.end_capture()
                self.is_capturing = False
        return graph

    def wait(self, event: Any) -> None:
        """Any thread may call this, without the backend's lock."""
        try:
            event.synchronize()
        except self._errors as error:
            raise BackendError(f"{self._name}: {error}") from error

    @property
    def is_in_a_fork(self) -> bool:
        return os.getpid() != self._process

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        kind = self._runtime.memcpyDefault
        self._runtime.memcpyAsync(destination, source, nbytes, kind, self.stream.ptr)
