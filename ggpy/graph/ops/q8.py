"""Q8_0's rounding in plain ops, for caches that a graph writes."""

import functools
import math

from ggpy.errors import ShapeError
from ggpy.graph import checks
from ggpy.graph.ops import elementwise
from ggpy.graph.ops.elementwise import equal, floor, less, maximum, where
from ggpy.graph.ops.integers import halves
from ggpy.graph.ops.movement import as_floats, cast
from ggpy.graph.ops.positional import places
from ggpy.graph.ops.rows import max_rows
from ggpy.graph.tensor import Operand, Tensor

BLOCKS = (32, 16, 8, 4)
_BEYOND_F16 = 65520.0
_TINY = 1e-37  # a scale whose reciprocal f32 still holds; in f16 it is 0


def quantize_q8(x: Operand, block: int = 32) -> tuple[Tensor, Tensor]:
    """`quants` and `scales`, rounded as in Q8_0, with a scale for each `block` values of a row.

    `quants` is i32 `[..., size // 4]`, with four signed bytes in a word, the lowest first. `scales`
    is f16 `[..., size // block]`. It is NaN where a value is not finite, or f16 cannot hold it.
    """
    x = as_floats(checks.ranked("quantize_q8", "the input", x))
    *outer, size = x.shape
    if not checks.is_integer(block) or block not in BLOCKS or size % block:
        raise ShapeError(
            f"quantize_q8: block must be 32, 16, 8 or 4, and divide the rows of {x.shape}; "
            f"got {block!r}"
        )
    # With an operand for each byte of a word, every op has rows of one width, and all of them fuse.
    words = x.reshape(*outer, size // block, block // 4, 4)
    columns = [words[..., byte] for byte in range(4)]
    sizes = (where(equal(x, x), elementwise.abs(x), math.inf) for x in columns)
    scales = max_rows(functools.reduce(maximum, sizes)) / 127.0
    inverse = where(less(scales, _TINY), 0.0, 1.0 / scales)
    *lower, quants = (cast(elementwise.round(x * inverse), "i32") for x in columns)
    for byte in reversed(lower):
        quants = quants * 256 + where(less(byte, 0), byte + 256, byte)
    scales = cast(where(less(scales, _BEYOND_F16), scales, math.nan), "f16")
    return quants.reshape(*outer, size // 4), scales.reshape(*outer, size // block)


def dequantize_q8(quants: Operand, scales: Operand) -> Tensor:
    """The f32 values that the results of `quantize_q8` stand for."""
    who = "dequantize_q8"
    quants, scales = checks.ranked(who, "quants", quants), checks.ranked(who, "scales", scales)
    block = block_of(who, ("quants", "scales"), quants, scales)
    high, low = halves(quants.reshape(*scales.shape, block // 4, 1, 1))
    pair = where(places(2)[:, None], high, low)
    upper = floor(pair * (1 / 256))
    byte = where(places(2), upper, pair - upper * 256.0)
    values = where(less(byte, 128.0), byte, byte - 256.0) * scales[..., None, None, None]
    return values.reshape(*quants.shape[:-1], 4 * quants.shape[-1])


def block_of(who: str, names: tuple[str, str], quants: Tensor, scales: Tensor) -> int:
    """The values that share a scale. It checks that the two belong together."""
    if (quants.dtype, scales.dtype) != ("i32", "f16"):
        raise ShapeError(
            f"{who}: {names[0]} must be i32 and {names[1]} f16, as quantize_q8 gives them; "
            f"they are {quants.dtype} and {scales.dtype}"
        )
    for block in BLOCKS:
        if quants.shape == (*scales.shape[:-1], scales.shape[-1] * block // 4):
            return block
    raise ShapeError(
        f"{who}: {names[1]} {scales.shape} must have one scale for each 8, 4, 2 or 1 words "
        f"of {names[0]} {quants.shape}"
    )
