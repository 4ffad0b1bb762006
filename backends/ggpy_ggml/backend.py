"""ggml's devices as backends. The CPU is "ggml", and the others follow as "ggml:1" and so on."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

import ggpy as gg
from ggpy.fusion.registry import Condition
from ggpy.fusion.span import Options
from ggpy.runtime.backend import Buffers, Task
from ggpy_ggml import differences
from ggpy_ggml.ops import TRANSLATIONS
from ggpy_ggml.program import Program, Refusal
from ggpy_ggml.runtime.client import Client, libraries

CPU = "CPU"


def translated(span: gg.Span) -> Program:
    program = Program(span)
    if (value := TRANSLATIONS[span.node.op](program, span.node)) is not None:
        program.result(value)
    return program


@functools.cache
def _devices(paths: tuple[str, ...]) -> list[tuple[str, str]]:
    """Each one's name in ggml, and its description."""
    version, found = Client(paths)("devices")
    if not found:
        raise gg.BackendError(f"ggml: the libggml in {paths[0]} finds no device")
    found.sort(key=lambda device: device[0] != CPU)
    return [(name, f"libggml {version}, {name}: {description}") for name, description in found]


class GgmlBackend(gg.Backend):
    registry = gg.Registry()
    priority = -1
    asks_device = True

    def __init__(self, name: str, index: int = 0) -> None:
        super().__init__(name)
        devices = _devices(paths := libraries())
        if index >= len(devices):
            names = ", ".join(device for device, _ in devices)
            raise gg.BackendError(f"{name}: ggml has {len(devices)} devices here: {names}")
        self.device, self.description = devices[index]
        # A question may end in an assert too, and must not take the memory of plans with it.
        self._ggml, self._asked = Client(paths, self.device), Client(paths, self.device)
        registry = gg.Registry()
        conditions: list[Condition] = [self._unsupported]
        if self.device == CPU:
            conditions.append(differences.unsafe)
            differences.declare(registry)
        registry.runs(*TRANSLATIONS, kernel=translated, when=conditions)
        self.registry = registry  # type: ignore[misc]

    @classmethod
    def open(cls, family: str, index: int) -> Self:
        return cls(f"{family}:{index}" if index else family, index)

    @classmethod
    def count(cls) -> int:
        return len(_devices(libraries()))

    def _unsupported(self, span: gg.Span) -> str | None:
        try:
            op = self._asked("refused_op", translated(span).steps)
        except (Refusal, gg.BackendError) as error:
            return str(error)
        return op and f"ggml's {self.device} does not support this {op}"

    def allocate(self, nbytes: int) -> gg.Buffer:
        return gg.Buffer(self._ggml.create("allocate", nbytes), 0, nbytes)

    def _place(self, buffer: gg.Buffer) -> tuple[int, int]:
        return self._ggml.number(buffer.memory), buffer.offset

    def write(self, buffer: gg.Buffer, values: np.ndarray) -> None:
        self._ggml("write", *self._place(buffer), values.tobytes())

    def read(self, buffer: gg.Buffer) -> np.ndarray:
        return np.frombuffer(self._ggml("read", *self._place(buffer), buffer.nbytes), np.uint8)

    def record(
        self, tasks: Sequence[Task], buffers: Buffers, options: Options
    ) -> Callable[[], None]:
        threads = options.threads or os.cpu_count() or 1

        def recorded(task: Task) -> Callable[[], None]:
            if isinstance(task, gg.Copy):
                return lambda: self.write(task.destination, self.read(task.source))
            placed = [buffers(tensor) for tensor in task.launch.placed]
            graph = self._ggml.create("record", task.launch.steps, [*map(self._place, placed)])

            def run(kept: object = placed) -> None:  # the graph points into these buffers
                self._ggml("run", self._ggml.number(graph), threads)

            return run

        calls = [recorded(task) for task in tasks]

        def replay() -> None:
            for call in calls:
                call()

        return replay
