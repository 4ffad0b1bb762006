"""The masks of `soft_max` and attention. Kernels see only floats that are added to the scores."""

import math

import numpy as np

from ggpy.errors import ShapeError
from ggpy.graph.layout import Shape, broadcast_shape
from ggpy.graph.leaves import as_tensor
from ggpy.graph.ops.elementwise import exp, less, where
from ggpy.graph.ops.positional import arange
from ggpy.graph.tensor import Operand, Tensor
from ggpy.rounding import power_below


def additive(who: str, mask: Operand, scores: Shape) -> Tensor:
    """What to add to the scores. A boolean mask gives 0 where it is true, and -inf elsewhere."""
    if isinstance(mask, np.ndarray) and mask.dtype == bool:
        mask = np.where(mask, 0.0, -math.inf)
    tensor = as_tensor(who, mask)
    if broadcast_shape(who, tensor.shape, scores) != scores:
        raise ShapeError(f"{who}: the mask {tensor.shape} is larger than the scores {scores}")
    return tensor


def sloped(mask: Tensor, heads: int, max_bias: float) -> Tensor:
    """A mask `[..., tokens, keys]` times each head's ALiBi slope."""
    # The first power of two of the heads take a geometric series, and the rest fall between.
    series = power_below(heads)
    head = arange(heads)[:, None, None]
    steps = where(less(head, series), head + 1.0, head + (0.5 - series))
    return mask * exp(steps * (-math.log(2) * max_bias / series))
