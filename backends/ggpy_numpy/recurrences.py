"""The ops that carry a state, a token at a time, in float64."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

import ggpy as gg
from ggpy import Tensor
from ggpy.graph.ops.windows import ssm_conv_state
from ggpy_numpy.ops import reference, wide

Results = tuple[ndarray, ndarray]


def _recur(
    advance: Callable[..., Results], node: Tensor, names: Iterable[str], **operands: ndarray
) -> Results:
    """Apply `advance(state, *vectors) -> (out, state)` to each token, for all sequences at once.

    It gets each of the named vectors as `[sequences, heads, 1, size]`, a row for each head.
    """
    batch, tokens, *each = node.shape
    vectors = [operands[name] for name in names]
    slots, lengths = operands.get("slots"), operands.get("lengths")
    out, state = np.zeros(node.shape), operands["state"].astype(np.float64)
    if "offsets" in operands:
        firsts, ends = _extents(operands["offsets"], tokens)
        lines = np.zeros_like(firsts)
    else:
        lines, firsts = np.arange(batch), np.zeros(batch, int)
        ends = np.full(batch, tokens) if lengths is None else lengths.clip(0, tokens)
    rows = np.arange(len(ends)) if slots is None else slots.clip(0, len(state) - 1)
    start = 0
    for end in np.unique(ends):
        going = np.flatnonzero(ends >= end)
        line, at = lines[going], firsts[going] + np.arange(start, end)[:, None]
        own, given = state[rows[going]], [wide(x[line, at][:, :, :, None]) for x in vectors]
        for token in range(end - start):
            result, own = advance(own, *(x[token] for x in given))
            out[line, at[token]] = result.reshape(-1, *each)
        state[rows[going]], start = own, end
    return out, state


def _extents(offsets: ndarray, tokens: int) -> Results:
    """Each sequence's first token and its length, within the tokens whatever the offsets hold."""
    offsets = offsets.clip(0, tokens)
    return offsets[:-1], np.diff(offsets).clip(0)


@reference(gg.rwkv_wkv4)
def rwkv_wkv4(node: Tensor, tf: ndarray, td: ndarray, **operands: ndarray) -> Results:
    def advance(S: ndarray, k: ndarray, v: ndarray) -> Results:
        (total, weight, peak), k, v = S.swapaxes(0, 1), k[..., 0], v[..., 0]
        peak = np.where(weight == 0, -np.inf, peak)
        top = np.maximum(peak, tf + k)
        past, now = np.exp(peak - top), np.exp(tf + k - top)
        out = (past * total + now * v) / (past * weight + now)
        top = np.maximum(peak + td, k)
        past, now = np.exp(peak + td - top), np.exp(k - top)
        return out, np.stack([past * total + now * v, past * weight + now, top], 1)

    return _recur(advance, node, "kv", **operands)


@reference(gg.rwkv_wkv7)
def rwkv_wkv7(node: Tensor, **operands: ndarray) -> Results:
    def advance(S: ndarray, *now: ndarray) -> Results:
        r, w, k, v, a, b = now
        S = S * w + S @ a.mT @ b + v.mT @ k
        return S @ r.mT, S

    return _recur(advance, node, "rwkvab", **operands)


@reference(gg.rwkv_wkv6)
def rwkv_wkv6(node: Tensor, tf: ndarray, **operands: ndarray) -> Results:
    def advance(S: ndarray, k: ndarray, v: ndarray, r: ndarray, td: ndarray) -> Results:
        written = k.mT @ v
        return r @ (S + wide(tf)[..., None] * written), td.mT * S + written

    return _recur(advance, node, ("k", "v", "r", "td"), **operands)


@reference(gg.gated_linear_attn)
def gated_linear_attn(node: Tensor, scale: float, **operands: ndarray) -> Results:
    def advance(S: ndarray, k: ndarray, v: ndarray, q: ndarray, g: ndarray) -> Results:
        S = g.mT * S + k.mT @ v
        return scale * q @ S, S

    return _recur(advance, node, "kvqg", **operands)


@reference(gg.gated_delta_net)
def gated_delta_net(node: Tensor, grouped: bool, **operands: ndarray) -> Results:
    heads, size = node.shape[2:]
    key_heads = operands["k"].shape[2]
    shared = np.arange(heads) // (heads // key_heads) if grouped else np.arange(heads) % key_heads

    def advance(
        S: ndarray, q: ndarray, k: ndarray, v: ndarray, g: ndarray, beta: ndarray
    ) -> Results:
        q, k, S = q[:, shared], k[:, shared], S * np.exp(g)
        S = S + beta * (v.mT - S @ k.mT) @ k
        return S @ q.mT / np.sqrt(size), S

    return _recur(advance, node, (*"qkvg", "beta"), **operands)


@reference(gg.ssm_scan)
def ssm_scan(node: Tensor, A: ndarray, dt: ndarray, **operands: ndarray) -> Results:
    heads = node.shape[2]
    group = np.arange(heads) // (heads // operands["B"].shape[2])

    def advance(S: ndarray, dt: ndarray, x: ndarray, B: ndarray, C: ndarray) -> Results:
        duration = np.logaddexp(0, dt)
        S = S * np.exp(duration * A[:, None]) + duration * x.mT @ B[:, group]
        return S @ C[:, group].mT, S

    return _recur(advance, node, ("dt", *"xBC"), dt=dt[..., None], **operands)


def _with_earlier(
    sx: ndarray, state: ndarray | None = None, slots: ndarray | None = None
) -> ndarray:
    if state is None:
        return wide(sx)
    earlier = state if slots is None else state[slots.clip(0, len(state) - 1)]
    return np.concatenate([wide(earlier), wide(sx)], -1)


def _each_sequence(
    sx: ndarray, state: ndarray, offsets: ndarray, slots: ndarray | None = None
) -> Iterator[tuple[slice, ndarray]]:
    """The tokens of each sequence of a ragged batch, and its inputs with the earlier ones."""
    earlier = state if slots is None else state[slots.clip(0, len(state) - 1)]
    for kept, first, length in zip(earlier, *_extents(offsets, sx.shape[-1])):
        own = slice(first, first + length)
        yield own, np.concatenate([wide(kept), wide(sx[0, :, own])], -1)


@reference(gg.ssm_conv)
def ssm_conv(
    node: Tensor, c: ndarray, tokens: int, lengths: ndarray | None = None, **operands: ndarray
) -> ndarray:
    if "offsets" in operands:
        out = np.zeros(node.shape)
        for own, inputs in _each_sequence(**operands):
            if own.stop > own.start:
                windows = sliding_window_view(inputs, c.shape[1], -1)
                out[0, own] = np.einsum("itj,ij->ti", windows, wide(c))
        return out
    windows = sliding_window_view(_with_earlier(**operands), c.shape[1], -1)
    out = np.einsum("sitj,ij->sti", windows, wide(c))
    if lengths is not None:
        out[np.arange(tokens) >= lengths[:, None]] = 0
    return out


@reference(ssm_conv_state)
def last_inputs(
    node: Tensor, tokens: int, lengths: ndarray | None = None, **operands: ndarray
) -> ndarray:
    if "offsets" in operands:
        return np.stack([x[:, -node.shape[-1] :] for _, x in _each_sequence(**operands)])
    inputs = _with_earlier(**operands)
    starts = np.full(len(inputs), tokens) if lengths is None else lengths.clip(0, tokens)
    return np.take_along_axis(inputs, starts[:, None, None] + np.arange(node.shape[-1]), -1)
