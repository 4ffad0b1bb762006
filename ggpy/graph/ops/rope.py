"""Rotary position embedding."""

import functools

import numpy as np

from ggpy.errors import ShapeError
from ggpy.graph import checks
from ggpy.graph.leaves import const
from ggpy.graph.op import Kind, op
from ggpy.graph.ops.elementwise import TRANSCENDENTAL, cos, sin
from ggpy.graph.ops.movement import concat
from ggpy.graph.tensor import Operand, Tensor

_MODES: dict[str | int, str] = {"normal": "normal", 0: "normal", "neox": "neox", 2: "neox"}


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
) -> Tensor:
    """Turn pairs of channels of `x[..., tokens, heads, size]` by angles that grow with position.

    Pair `i` of the first `n_dims` channels turns by
    `position * freq_scale * freq_base ** (-2 * i / n_dims) / factors[i]`. The pairs are neighbours
    in mode "normal" (ggml's 0), and one from each half in "neox" (2). `positions` is `[tokens]`
    or `[..., tokens]`.
    """
    x = checks.ranked("rope", "x [..., tokens, heads, size]", x, 3)
    positions = checks.indices("rope", "positions", positions)
    checks.shaped("rope", "positions", positions, x.shape[:-2][-max(positions.ndim, 1) :])
    n_dims = x.shape[-1] if n_dims is None else n_dims
    if n_dims not in range(2, x.shape[-1] + 1, 2):
        raise ShapeError(f"rope: n_dims must be even and within {x.shape[-1]}; got {n_dims!r}")
    if not isinstance(mode, str | int) or mode not in _MODES:
        raise ShapeError(f"rope: mode must be 'normal' or 'neox'; got {mode!r}")
    base = checks.number("rope", "freq_base", freq_base, least=1e-30)
    turns = _turns(int(n_dims), base, checks.number("rope", "freq_scale", freq_scale))
    inputs = [x, positions, turns]
    if factors is not None:
        inputs.append(checks.shaped("rope", "factors", factors, (n_dims // 2,)))
    return Tensor(rope, x.shape, "f32", *inputs, mode=_MODES[mode])


@functools.lru_cache(64)
def _turns(n_dims: int, base: float, scale: float) -> Tensor:
    """The angle per position of each pair's two channels. The sign folds into the sine."""
    frequencies = scale * base ** (-np.arange(0, n_dims, 2) / n_dims)
    return const(np.stack([-frequencies, frequencies]))


@rope.decomposition
def _turned_pairs(node: Tensor) -> Tensor:
    x, positions, turns, *factors = node.inputs
    half = turns.shape[1]
    if factors:
        turns = turns / factors[0]
    turned = x[..., : 2 * half]
    if node.params["mode"] == "neox":
        pairs = turned.reshape(*x.shape[:-1], 2, half)
        partners = pairs[..., ::-1, :]
    else:
        pairs, turns = turned.reshape(*x.shape[:-1], half, 2), turns.T
        partners = pairs[..., ::-1]
    angles = positions[..., None, None, None] * turns
    turned = (pairs * cos(angles) + partners * sin(angles)).reshape(turned.shape)
    return turned if turned.shape == x.shape else concat(turned, x[..., 2 * half :])
