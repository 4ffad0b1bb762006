"""The reference backend, with one op's kernel open to a mutant."""

from collections.abc import Callable, Sequence

import numpy as np

import ggpy as gg
from ggpy.fusion.span import Options
from ggpy.graph.op import AnyOp
from ggpy.runtime.backend import Buffers, Run, Task
from ggpy.runtime.host import host_array, host_bytes
from ggpy_numpy import NumpyBackend
from ggpy_tools.conformance.mutants.mutant import Launch, Mutant


class MutantBackend(gg.HostBackend):
    """With a `mutant`, it runs that. Without, it is right, and keeps its `launches`."""

    registry = gg.Registry()
    registry.ops = NumpyBackend.registry.ops

    def __init__(self, op: AnyOp) -> None:
        super().__init__("mutant")
        self.op = op
        self.mutant: Mutant | None = None
        self.launches: list[Launch] = []
        self.error: Exception | None = None  # a mutant's own bug, which must not count as a catch

    def record(
        self, tasks: Sequence[Task], buffers: Buffers, options: Options
    ) -> Callable[[], None]:
        calls = [
            self._bound(task.span, buffers)
            if isinstance(task, Run) and task.span.node.op.name == self.op.name
            else gg.HostBackend.record(self, [task], buffers, options)
            for task in tasks
        ]

        @np.errstate(all="ignore")
        def replay() -> None:
            for call in calls:
                call()

        return replay

    def _bound(self, span: gg.Span, buffers: Buffers) -> Callable[[], None]:
        node, previous = span.node, None
        given = [(buffers(x.base), x.base) for x in node.inputs]

        def call() -> None:
            nonlocal previous
            bases = [np.array(host_array(*x)) for x in given]
            launch = previous = Launch(node, bases, span.options.precision == "exact", previous)
            mutant = self.mutant if self.mutant and self.mutant.applies(node) else None
            if self.mutant is None:
                self.launches.append(launch)
            else:
                launch.share(self.launches)
            try:
                outputs = launch.stored(mutant.run(launch) if mutant else launch.right())
            except Exception as error:
                self.error = error
                raise
            for tensor, values in zip(span.outputs, outputs):
                host_array(buffers(tensor), tensor)[...] = values
            if mutant and mutant.stray == "input":
                host_bytes(buffers(node.inputs[0].base))[:4] ^= 1
            elif mutant and mutant.stray == "after":
                memory, start, nbytes = buffers(node)
                memory[start + nbytes :][: -node.size % 4 * nbytes // node.size] = 0

        return call
