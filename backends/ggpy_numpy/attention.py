"""The float64 references of attention."""

from itertools import product
from typing import Any

import numpy as np
from numpy import ndarray

import ggpy as gg
from ggpy import Tensor
from ggpy.graph.ops.attention import EXTENDED
from ggpy_numpy.ops import reference, wide

SCORES = 1 << 20
"""About how many attention scores are held at once."""


@reference(EXTENDED)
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
    softcap: float = 0.0,
    sinks: ndarray | None = None,
    window: int = 0,
) -> ndarray:
    (sequences, heads, tokens, _), (_, kv_heads, keys, _) = q.shape, k.shape
    out, places = np.zeros((sequences, tokens, heads, v.shape[-1])), np.arange(keys)
    together = max(SCORES // (heads * keys), 1)  # tokens, and then sequences
    step = max(together // tokens, 1)
    for first, start in product(range(0, sequences, step), range(0, tokens, together)):
        own, now = slice(first, first + step), slice(start, start + together)
        slot = own if slots is None else slots[own].clip(0, len(k) - 1)
        queries, values = wide(q[own, :, now]), wide(v[slot])
        shape = (*queries.shape[:-1], keys)
        grouped = (len(queries), kv_heads, -1)  # the queries that share a key head
        scores = (queries.reshape(*grouped, q.shape[-1]) @ wide(k[slot]).mT).reshape(shape) * scale
        if softcap:
            scores = softcap * np.tanh(scores / softcap)
        seen = np.ones(shape, bool)
        if mask is not None:
            added = wide(mask[own, :, now])
            scores, seen = scores + added, added != -np.inf
        if lengths is not None:
            seen &= places < lengths[own, None, None, None]
        if positions is not None:
            behind = positions[own, None, now, None] - places
            seen &= (behind >= 0) & (behind < (window or keys))
        scores = np.where(seen, scores, -np.inf)
        sink = -np.inf if sinks is None else wide(sinks)[:, None, None]
        top = np.maximum(scores.max(-1, keepdims=True), sink)
        top = np.where(top == -np.inf, 0, top)
        weights = np.exp(scores - top)
        total = weights.sum(-1, keepdims=True) + np.exp(sink - top)
        weights = (weights / np.where(total, total, 1)).reshape(*grouped, keys)
        mixed = _mixed(weights, seen.reshape(weights.shape), values)
        out[own, now] = mixed.reshape(*shape[:-1], -1).swapaxes(1, 2)
    return out


def _mixed(weights: ndarray, seen: ndarray, values: ndarray) -> ndarray:
    """`weights @ values`, where a value that is not finite reaches only the queries that see it."""
    finite = np.isfinite(values)
    mixed = weights @ np.where(finite, values, 0)
    for key in np.flatnonzero(~finite.all((0, 1, 3))):
        wild = np.where(finite[:, :, key], 0, values[:, :, key])[:, :, None]
        mixed += np.where(seen[..., key, None], weights[..., key, None] * wild, 0)
    return mixed


@reference(gg.paged_attn)
def paged_attn(
    node: Tensor,
    q: ndarray,
    k: ndarray,
    v: ndarray,
    pages: ndarray,
    positions: ndarray,
    offsets: ndarray | None = None,
    k_scales: ndarray | None = None,
    v_scales: ndarray | None = None,
    **options: Any,
) -> ndarray:
    if offsets is None:
        offsets = np.arange(len(q) + 1) * q.shape[1]
    q, page_size = q.reshape(-1, *q.shape[2:]), k.shape[1]
    positions = positions.ravel().clip(0, pages.shape[1] * page_size - 1)
    out = np.zeros((len(q), *node.shape[2:]))
    for table, own in zip(pages.clip(0, len(k) - 1), map(slice, offsets, offsets[1:])):
        if positions[own].size:
            used = table[: positions[own].max() // page_size + 1]
            rows = q[own], _rows(k, k_scales, used), _rows(v, v_scales, used)
            queries, keys, values = (x.swapaxes(0, 1)[None] for x in rows)
            at = positions[None, own]
            out[own] = flash_attn_ext(node, queries, keys, values, positions=at, **options)[0]
    return out.reshape(node.shape)


def _rows(pool: ndarray, scales: ndarray | None, pages: ndarray) -> ndarray:
    """Those of some pages, as `[keys, kv_heads, size]`."""
    values = pool[pages]
    if scales is not None:
        blocks = np.ascontiguousarray(values, "<i4").view(np.int8).reshape(*scales[pages].shape, -1)
        values = blocks * wide(scales[pages])[..., None]
    return values.reshape(len(pages) * pool.shape[1], pool.shape[2], -1)
