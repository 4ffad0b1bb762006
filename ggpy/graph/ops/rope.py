"""Rotary position embedding."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ggpy.errors import ShapeError
from ggpy.graph import checks
from ggpy.graph.const import const
from ggpy.graph.layout import as_shape
from ggpy.graph.op import Kind, op
from ggpy.graph.ops.elementwise import TRANSCENDENTAL, cos, equal, sin, where
from ggpy.graph.ops.movement import concat
from ggpy.graph.tensor import Operand, Tensor

_NUMBERS = {0: "normal", 2: "neox", 8: "mrope", 24: "vision", 40: "imrope"}
_MODES = {key: mode for number, mode in _NUMBERS.items() for key in (mode, number)}
STREAMS = 4
"""How many positions a token has in the multi-section modes."""


class _Yarn(NamedTuple):
    """Pairs below `low` keep their frequency, and those above `high` are scaled in full."""

    strength: float = 0.0
    low: float = 0.0
    high: float = 0.0


@op(Kind.ROW, flops=2 * TRANSCENDENTAL + 4)
def rope(
    x: Operand,
    positions: Operand,
    n_dims: int | None = None,
    mode: str | int = "normal",
    *,
    factors: Operand | None = None,
    freq_base: float = 10000.0,
    freq_scale: float = 1.0,
    sections: Sequence[int] | None = None,
    n_ctx_orig: int = 0,
    ext_factor: float = 0.0,
    attn_factor: float = 1.0,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
) -> Tensor:
    """Rotate pairs of channels of `x[..., tokens, heads, size]` by angles that grow with position.

    Pair `i` of the first `n_dims` channels rotates by
    `position * freq_scale * freq_base ** (-2 * i / n_dims) / factors[i]`. The pairs are neighbours
    in mode "normal" (ggml's 0), and otherwise one from each half: "neox" (2), "mrope" (8),
    "vision" (24) or "imrope" (40). `positions` is `[tokens]` or `[..., tokens]`. In the last three
    modes it has a first axis of 4 streams, and `sections` says how many pairs follow each.
    An `ext_factor` other than 0 turns YaRN on; `attn_factor` scales the rotated channels.
    """
    x = checks.ranked("rope", "x [..., tokens, heads, size]", x, 3)
    mode = checks.choice("rope", "mode", mode, _MODES)
    n_dims, pairs = _rotated_channels(n_dims, x.shape[-1], mode)
    counts = _sections(sections, mode)
    positions = checks.indices("rope", "positions", positions)
    streams = (STREAMS,) if counts else ()
    axes = max(positions.ndim - len(streams), 1)
    checks.shaped("rope", "positions", positions, streams + x.shape[:-2][-axes:])

    base = checks.number("rope", "freq_base", freq_base, least=1e-30)
    scale = checks.number("rope", "freq_scale", freq_scale)
    gain, yarn = checks.number("rope", "attn_factor", attn_factor), _Yarn()
    written = {"n_dims": n_dims, "mode": mode, "freq_base": base, "freq_scale": scale}
    written |= {"sections": counts or None, "n_ctx_orig": n_ctx_orig, "ext_factor": ext_factor}
    written |= {"attn_factor": gain, "beta_fast": beta_fast, "beta_slow": beta_slow}
    if checks.number("rope", "ext_factor", ext_factor):
        if scale <= 0 or base <= 1:
            raise ShapeError(
                f"rope: YaRN needs freq_scale > 0 and freq_base > 1; got {scale} and {base}"
            )
        yarn = _Yarn(float(ext_factor), *_ramp(n_dims, base, n_ctx_orig, beta_fast, beta_slow))
        gain *= 1 - 0.1 * math.log(scale)
    restarts = counts if mode == "vision" else ()
    operands = {"x": x, "positions": positions}
    operands["turns"] = _turns(pairs, n_dims, base, scale, yarn, restarts)
    if factors is not None:
        operands["factors"] = checks.shaped("rope", "factors", factors, (pairs,))
    if counts:
        operands["streams"] = _streams(pairs, counts, interleaved=mode == "imrope")
    inputs = operands.values()
    return Tensor(rope, x.shape, "f32", *inputs, **written, gain=gain, roles=tuple(operands))


def _rotated_channels(n_dims: int | None, size: int, mode: str) -> tuple[int, int]:
    """`n_dims`, and the number of pairs. In "vision" all channels rotate, and it counts half."""
    if mode == "vision":
        if not size or size % 2 or n_dims not in (None, size // 2):
            raise ShapeError(f"rope: in vision mode n_dims is half the size {size}; got {n_dims!r}")
        return size // 2, size // 2
    n_dims = size if n_dims is None else n_dims
    if n_dims not in range(2, size + 1, 2):
        raise ShapeError(f"rope: n_dims must be even and within {size}; got {n_dims!r}")
    return int(n_dims), int(n_dims) // 2


def _sections(sections: Sequence[int] | None, mode: str) -> tuple[int, ...]:
    if mode in ("normal", "neox"):
        if sections is not None:
            raise ShapeError(f"rope: sections are for mrope, imrope and vision; the mode is {mode}")
        return ()
    counts = () if sections is None else as_shape("rope: sections", sections)
    if len(counts) > STREAMS or not sum(counts):
        raise ShapeError(f"rope: {mode} needs up to 4 sections, not all 0; got {sections!r}")
    return counts + (0,) * (STREAMS - len(counts))


def _ramp(n_dims: int, base: float, context: int, fast: float, slow: float) -> tuple[float, float]:
    context = checks.integer("rope", "n_ctx_orig (with YaRN)", context, least=1)

    def pair_that_rotates(name: str, times: float) -> float:
        times = checks.number("rope", name, times, least=1e-30)
        return n_dims * np.log(context / (2 * math.pi) / times) / (2 * math.log(base))

    low, high = pair_that_rotates("beta_fast", fast), pair_that_rotates("beta_slow", slow)
    return max(np.floor(low), 0), min(np.ceil(high), n_dims - 1)


@functools.lru_cache(64)
def _turns(
    pairs: int, n_dims: int, base: float, scale: float, yarn: _Yarn, restarts: tuple[int, ...]
) -> Tensor:
    """The angle per position of each pair's two channels. The sign folds into the sine."""
    places = powers = np.arange(pairs)
    if restarts:
        powers = np.resize(np.concatenate([np.arange(count) for count in restarts]), pairs)
    ramp = np.clip((places - yarn.low) / max(yarn.high - yarn.low, 0.001), 0, 1)
    kept = yarn.strength * (1 - ramp)
    frequencies = (scale * (1 - kept) + kept) * base ** (-2 * powers / n_dims)
    return const(np.stack([-frequencies, frequencies]))


@functools.lru_cache(64)
def _streams(pairs: int, counts: tuple[int, ...], interleaved: bool) -> Tensor:
    """Which of a token's positions each pair follows."""
    if not interleaved:
        return const(np.resize(np.repeat(np.arange(STREAMS), counts), pairs))
    sectors = np.arange(pairs) % sum(counts)
    return const(np.where(sectors < 3 * np.take(counts, sectors % 3), sectors % 3, 3))


@rope.decomposition
def _rotated_pairs(node: Tensor) -> Tensor:
    operands = node.operands
    x, positions, turns = node.inputs[:3]
    half = turns.shape[1]
    if "factors" in operands:
        turns = turns / operands["factors"]
    rotated = x[..., : 2 * half]
    if node.params["mode"] == "normal":
        pairs, turns = rotated.reshape(*x.shape[:-1], half, 2), turns.T
        partners = pairs[..., ::-1]
    else:
        pairs = rotated.reshape(*x.shape[:-1], 2, half)
        partners = pairs[..., ::-1, :]
    positions = positions[..., None, None, None]
    if "streams" in operands:
        *choices, positions = positions
        for stream, choice in enumerate(choices):
            positions = where(equal(operands["streams"], stream), choice, positions)
    angles = positions * turns
    rotated = (pairs * cos(angles) + partners * sin(angles)).reshape(rotated.shape)
    if node.params["gain"] != 1:
        rotated = rotated * node.params["gain"]
    return rotated if rotated.shape == x.shape else concat(rotated, x[..., 2 * half :])
