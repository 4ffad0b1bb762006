"""What the reference backend declares."""

from collections.abc import Callable, Sequence

import numpy as np

import ggpy as gg
from ggpy.fusion.span import Options
from ggpy.graph.dims import Sizes
from ggpy.graph.op import OPS
from ggpy.graph.ops import attention
from ggpy.runtime.backend import Buffers, Recording, Task
from ggpy_numpy.interpreter import interpret, interpreted
from ggpy_patterns import NAMED, lerp

registry = gg.Registry()
interpreter = gg.Kernel(interpret, general=True, dims=True, ragged=True)

registry.runs(*OPS.values(), attention.EXTENDED, kernel=interpreter)


def in_f32(span: gg.Span) -> str | None:
    narrow = [x.dtype for x in span.arguments if x.dtype != "f32"]
    return f"an operand is {narrow[0]}" if narrow else None


def fused_lerp(span: gg.Span) -> Callable[..., np.ndarray]:
    """A kernel of its own takes the pattern's operands. The general one serves where it cannot."""
    return lambda cur, prev, weight: cur + (prev - cur) * weight


registry.fuses(lerp, kernel=gg.Kernel(fused_lerp, dims=True), when=in_f32)
registry.fuses(*NAMED, kernel=interpreter)


class NumpyBackend(gg.HostBackend):
    registry = registry
    description = f"NumPy {np.__version__}: the reference, in float64 within each span"

    def record_dims(self, tasks: Sequence[Task], buffers: Buffers, options: Options) -> Recording:
        """The interpreter reads its sizes from the span, so each size gets fixed spans."""

        def at(sizes: Sizes) -> Callable[[], None]:
            fixed: list[Task] = []
            places: dict[gg.Tensor, gg.Buffer] = {}
            for task in tasks:
                if isinstance(task, gg.Copy):
                    fixed.append(task.at(sizes))
                    continue
                span = task.span.at(sizes)
                if any(x.size for x in span.outputs):
                    interprets = getattr(task.launch, "func", None) is interpreted
                    fixed.append(gg.Run(span, interpret(span) if interprets else task.launch))
                ends = zip(span.inputs + span.outputs, task.span.inputs + task.span.outputs)
                places |= {x: buffers(own).part(0, x.nbytes) for x, own in ends}
            return self.record(fixed, places.__getitem__, options)

        return at
