"""Each op that is not elementwise, as plainly as NumPy can say it, in float64.

A reference takes the node, then its inputs' arrays and its parameters.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy import ndarray

import ggpy as gg
from ggpy import Tensor
from ggpy.graph.op import AnyOp
from ggpy.graph.ops.movement import largest

Function = TypeVar("Function", bound=Callable[..., Any])

REFERENCES: dict[AnyOp, Callable[..., Any]] = {}


def reference(op: AnyOp) -> Callable[[Function], Function]:
    return lambda function: REFERENCES.setdefault(op, function)  # type: ignore[return-value]


def wide(x: ndarray) -> ndarray:
    return x.astype(np.float64, copy=False)


@reference(gg.repeat)
def repeat(node: Tensor, x: ndarray) -> ndarray:
    shape = (1,) * (node.ndim - x.ndim) + x.shape
    return np.tile(x, [new // old for new, old in zip(node.shape, shape)])


@reference(gg.concat)
def concat(node: Tensor, a: ndarray, b: ndarray, axis: int) -> ndarray:
    return np.concatenate([wide(a), wide(b)], axis)


def _rows(table: ndarray, ids: ndarray) -> tuple[ndarray, ...]:
    batch = np.indices(ids.shape)[:-1] if table.ndim > 2 else ()
    return (*batch, ids.clip(0, table.shape[-2] - 1))


@reference(gg.get_rows)
def get_rows(node: Tensor, table: ndarray, ids: ndarray) -> ndarray:
    return table[_rows(table, ids)]


@reference(gg.set_rows)
def set_rows(node: Tensor, table: ndarray, rows: ndarray, ids: ndarray) -> ndarray:
    limit = largest(node.dtype) or np.inf
    result = table.astype(np.float64)
    result[_rows(table, ids)] = wide(rows).clip(-limit, limit)
    return result


@reference(gg.sum_rows)
def sum_rows(node: Tensor, x: ndarray) -> ndarray:
    return wide(x).sum(-1, keepdims=True)


@reference(gg.max_rows)
def max_rows(node: Tensor, x: ndarray) -> ndarray:
    return np.fmax.reduce(wide(x), -1, keepdims=True, initial=-np.inf)


@reference(gg.norm)
def norm(node: Tensor, x: ndarray, eps: float) -> ndarray:
    x = wide(x)
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


@reference(gg.rms_norm)
def rms_norm(node: Tensor, x: ndarray, eps: float) -> ndarray:
    return wide(x) / np.sqrt(np.square(wide(x)).mean(-1, keepdims=True) + eps)


@reference(gg.l2_norm)
def l2_norm(node: Tensor, x: ndarray, eps: float) -> ndarray:
    return wide(x) / np.maximum(np.linalg.norm(wide(x), axis=-1, keepdims=True), eps)


@reference(gg.soft_max)
def soft_max(node: Tensor, x: ndarray, *masks: ndarray, scale: float) -> ndarray:
    scores = wide(x) * scale + sum(map(wide, masks))
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@reference(gg.rope)
def rope(
    node: Tensor, x: ndarray, positions: ndarray, turns: ndarray, *factors: ndarray, mode: str
) -> ndarray:
    half = turns.shape[1]
    angles = positions[..., None, None] * wide(turns[1]) / (wide(factors[0]) if factors else 1)
    channels = np.arange(2 * half)
    first, second = channels.reshape(2, half) if mode == "neox" else channels.reshape(half, 2).T
    x = wide(x)
    turned = x.copy()
    turned[..., first] = x[..., first] * np.cos(angles) - x[..., second] * np.sin(angles)
    turned[..., second] = x[..., first] * np.sin(angles) + x[..., second] * np.cos(angles)
    return turned


@reference(gg.mul_mat)
def mul_mat(node: Tensor, w: ndarray, x: ndarray) -> ndarray:
    for axis in range(w.ndim - 2):
        w = w.repeat(x.shape[axis] // w.shape[axis], axis)
    return wide(x) @ wide(w).swapaxes(-1, -2)


@reference(gg.flash_attn_ext)
def flash_attn_ext(
    node: Tensor,
    q: ndarray,
    k: ndarray,
    v: ndarray,
    scale: float,
    mask: ndarray | None = None,
    slots: ndarray | None = None,
    lengths: ndarray | None = None,
    positions: ndarray | None = None,
) -> ndarray:
    out = np.zeros(node.shape)
    group = q.shape[1] // k.shape[1]
    for sequence, token in np.ndindex(node.shape[:2]):
        slot = sequence if slots is None else slots[sequence].clip(0, len(k) - 1)
        seen = np.arange(k.shape[2] if lengths is None else lengths[sequence].clip(0, k.shape[2]))
        if positions is not None:
            seen = seen[seen <= positions[sequence, token]]
        keys, values = (wide(x[slot][:, : len(seen)]).repeat(group, 0) for x in (k, v))
        scores = np.einsum("hkd,hd->hk", keys, wide(q[sequence, :, token])) * scale
        if mask is not None:
            scores += wide(mask[sequence, :, token, : len(seen)])
        top = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(top == -np.inf, 0, top))
        total = weights.sum(-1, keepdims=True)
        out[sequence, token] = np.einsum("hk,hkd->hd", weights / np.where(total, total, 1), values)
    return out


def _recur(
    step: Callable[..., tuple[ndarray, ndarray]],
    node: Tensor,
    vectors: list[ndarray],
    state: ndarray,
    slots: ndarray | None,
    lengths: ndarray | None,
) -> tuple[ndarray, ndarray]:
    """Apply `step(state, *vectors) -> (out, state)` to each token of each sequence."""
    sequences, tokens = node.shape[:2]
    out, state = np.zeros(node.shape), state.astype(np.float64)
    for sequence in range(sequences):
        slot = sequence if slots is None else slots[sequence].clip(0, len(state) - 1)
        for token in range(tokens if lengths is None else min(lengths[sequence], tokens)):
            now = [wide(x[sequence, token]) for x in vectors]
            out[sequence, token], state[slot] = step(state[slot], *now)
    return out, state


@reference(gg.rwkv_wkv7)
def rwkv_wkv7(
    node: Tensor,
    state: ndarray,
    slots: ndarray | None = None,
    lengths: ndarray | None = None,
    **vectors: ndarray,
) -> tuple[ndarray, ndarray]:
    def step(S: ndarray, *now: ndarray) -> tuple[ndarray, ndarray]:
        r, w, k, v, a, b = (x[:, None, :] for x in now)  # a row vector for each head
        S = S * w + S @ a.mT @ b + v.mT @ k
        return (S @ r.mT)[..., 0], S

    return _recur(step, node, list(vectors.values()), state, slots, lengths)
