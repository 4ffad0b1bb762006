"""`fmod`, the exact remainder under `%` and `//` of floats."""

import math
from collections.abc import Iterator

from ggpy.graph import checks
from ggpy.graph.op import Limit
from ggpy.graph.ops.elementwise import TRANSCENDENTAL, abs, apply, elementwise, equal, less, where
from ggpy.graph.ops.movement import as_floats
from ggpy.graph.tensor import Operand, Tensor

_THIRD = 93
"""Of the bits of the largest quotient of two f32 values. A power of two of so many fits in f32."""


def _whole_operands(node: Tensor) -> Iterator[Limit]:
    """Rounding a large integer would change all of a remainder."""
    for x in node.inputs:
        yield from checks.preserved("fmod", x, node.dtype)


@elementwise(lambda m, a, b: m.fmod(a, b), TRANSCENDENTAL, limits=_whole_operands)
def fmod(a: Operand, b: Operand) -> Tensor:
    """C's remainder of floats, which is exact and has the sign of `a`."""
    return apply(fmod, a, b)


@fmod.decomposition
def _by_long_division(node: Tensor) -> Tensor:
    """Bit by bit. A multiple of the divisor that overflows is never taken off."""
    a, b = map(as_floats, node.inputs)
    rest, divisor = abs(a), abs(b)
    larger = divisor * 2.0**_THIRD
    for base in (larger * 2.0**_THIRD, larger, divisor):
        for bit in reversed(range(_THIRD)):
            multiple = base * 2.0**bit
            rest = where(less(rest, multiple), rest, rest - multiple)
    signed = where(equal(a, 0), a, where(less(a, 0), -rest, rest))
    return where(less(rest, divisor), signed, math.nan)
