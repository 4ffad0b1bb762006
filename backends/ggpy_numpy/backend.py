"""What the reference backend declares."""

from collections.abc import Callable

import numpy as np

import ggpy as gg
from ggpy.graph.op import OPS
from ggpy.graph.ops import attention
from ggpy_numpy.interpreter import interpret
from ggpy_patterns import NAMED, lerp

registry = gg.Registry()
interpreter = gg.Kernel(interpret, general=True, ragged=True)

registry.runs(*OPS.values(), attention.EXTENDED, kernel=interpreter)


def in_f32(span: gg.Span) -> str | None:
    narrow = [x.dtype for x in span.arguments if x.dtype != "f32"]
    return f"an operand is {narrow[0]}" if narrow else None


@registry.fuses(lerp, when=in_f32)
def fused_lerp(span: gg.Span) -> Callable[..., np.ndarray]:
    """A kernel of its own takes the pattern's operands. The general one serves where it cannot."""
    return lambda cur, prev, weight: cur + (prev - cur) * weight


registry.fuses(*NAMED, kernel=interpreter)


class NumpyBackend(gg.HostBackend):
    registry = registry
    description = f"NumPy {np.__version__}: the reference, in float64 within each span"
