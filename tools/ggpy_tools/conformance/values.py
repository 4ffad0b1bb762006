"""The values that cases draw for their operands."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ggpy.graph import dtypes
from ggpy.graph.layout import Shape
from ggpy.quant.conversion import dequantise

Draw = Callable[[np.random.Generator, Shape], np.ndarray]


class Values(NamedTuple):
    """A distribution. `uneven` ones span so many magnitudes that each result is judged alone."""

    name: str
    draw: Draw
    uneven: bool = False


def normal(scale: float = 1.0, mean: float = 0.0) -> Values:
    name = f"normal*{scale:g}" + (f"{mean:+g}" if mean else "")
    return Values(name, lambda rng, shape: rng.standard_normal(shape) * scale + mean)


def uniform(low: float, high: float) -> Values:
    return Values(f"{low:g}..{high:g}", lambda rng, shape: rng.uniform(low, high, shape))


def one_of(name: str, *choices: float, uneven: bool = False) -> Values:
    return Values(name, lambda rng, shape: rng.choice(choices, shape), uneven)


def below(stop: int) -> Values:
    return Values(f"below{stop}", lambda rng, shape: rng.integers(0, stop, shape))


def distinct(stop: int) -> Values:
    """Integers below `stop`, none twice along the last axis."""

    def draw(rng: np.random.Generator, shape: Shape) -> np.ndarray:
        return rng.random((*shape[:-1], stop)).argsort(-1)[..., : shape[-1]]

    return Values(f"distinct{stop}", draw)


def consecutive(stop: int) -> Values:
    """Positions below `stop`, counting up along the last axis from a random start."""

    def draw(rng: np.random.Generator, shape: Shape) -> np.ndarray:
        return rng.integers(0, stop - shape[-1] + 1, (*shape[:-1], 1)) + np.arange(shape[-1])

    return Values(f"consecutive{stop}", draw)


def _signed(*sizes: float) -> tuple[float, ...]:
    return (*sizes, *(-size for size in sizes))


def _unit_rows(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    rows = rng.standard_normal(shape)
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def _mask(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    mask = np.where(rng.random(shape) < 0.4, -np.inf, rng.standard_normal(shape))
    mask[..., -1:] = 0  # every row sees something, though perhaps only late
    return mask


def _causal(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    tokens, keys = shape[-2:]
    seen = np.tri(tokens, keys, max(keys - tokens, 0), bool)
    return np.broadcast_to(np.where(seen, 0, -np.inf), shape)


def _wild_where_masked(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    wild = rng.choice([np.nan, np.inf], shape)
    return np.where(_causal(rng, shape) == 0, rng.standard_normal(shape), wild)


def _rows_apart(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.standard_normal(shape) * 10.0 ** rng.integers(-6, 7, (*shape[:-1], 1))


NORMAL = normal()
POSITIVE = uniform(0.1, 2)
TINY = normal(1e-3)
LARGE = normal(30)
ZEROS = one_of("zeros", 0.0)
TIES = one_of("ties", *_signed(0, 0.5, 1, 1.5, 2, 2.5, 3))
INTEGERS = Values("integers", lambda rng, shape: rng.integers(-1000, 1000, shape))
UNIT_ROWS = Values("unit_rows", _unit_rows)
ROWS_APART = Values("rows_apart", _rows_apart)
MASK = Values("mask", _mask)
CAUSAL = Values("causal", _causal)
WILD_WHERE_MASKED = Values("wild_where_masked", _wild_where_masked)  # by CAUSAL
# Where exponentials overflow, where f16 does, and where f32 stops holding fractions.
EXTREME = one_of(
    "extreme", *_signed(1e-30, 1e-7, 0.5, 9, 17, 45, 87, 89, 104, 7e4, 2**23 + 1, 1e12), uneven=True
)
SPECIAL = one_of("special", math.nan, *_signed(0.0, 1, math.inf), uneven=True)


def random_blocks(rng: np.random.Generator, dtype: str, shape: Shape) -> np.ndarray:
    """Bytes of a quantised type, in which every bit varies, for values of this shape."""
    count = math.prod(shape) // dtypes.BLOCKS[dtype].values
    blocks = rng.choice(_sound_blocks(dtype), count)
    return blocks.reshape(*shape[:-1], dtypes.nbytes(shape[-1:], dtype))


@functools.cache
def _sound_blocks(dtype: str) -> np.ndarray:
    """Random bytes, kept only where a block's values are finite and of a like size."""
    rng, block = np.random.default_rng(0), dtypes.BLOCKS[dtype]
    kept: list[np.ndarray] = []
    while sum(map(len, kept)) < 509:
        blocks = rng.integers(0, 256, (2048, block.nbytes), np.uint8)
        with np.errstate(all="ignore"):
            sizes = np.abs(dequantise(blocks, dtype, (2048, block.values))).max(1)
        kept.append(blocks[(sizes >= 1) & (sizes <= 3)])
    return np.concatenate(kept)
