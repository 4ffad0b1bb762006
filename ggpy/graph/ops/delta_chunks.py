"""The gated delta rule in plain ops, a chunk of tokens at a time.

Token `t` adds `outer(u[t], k[t])` to the state. Within a chunk that starts from the state `S`,

    u[t] = beta[t] * (v[t] - S @ (k[t] * D(0, t)) - sum(u[s] * (k[s] * D(s, t) @ k[t]), s < t))

where `D(s, t)` is the decay of the tokens after `s`, up to and with `t`. That is a triangular
system, which is solved for all chunks at once. Only four matmuls a chunk wait for the state.

Each decay is taken over its own range of tokens. The quotient of two running products would be
0 / 0 after a strong decay, and the difference of two running sums loses the weak ones that follow.
"""

import math
from typing import NamedTuple

from ggpy.graph.op import Work
from ggpy.graph.ops.elementwise import equal, exp, less, where
from ggpy.graph.ops.matmul import mul_mat
from ggpy.graph.ops.movement import broadcast, dense, joined, read_slots, write_slots
from ggpy.graph.ops.positional import diag, padded, places, tri
from ggpy.graph.ops.ragged import sequences_of
from ggpy.graph.ops.rows import sum_rows
from ggpy.graph.ops.scans import cumsum, solve_tri
from ggpy.graph.tensor import Tensor
from ggpy.rounding import power_above

CHUNK = 64
CHUNK_PER_CHANNEL = 32
"""Shorter, since a gate for each channel takes a matmul for each halving of the chunk."""


class _Decays(NamedTuple):
    """The decays that a chunk's gates give. The matrices are `[t][s]`, and right where `s <= t`."""

    since_start: Tensor  # D(0, t)
    until_end: Tensor  # D(t, last)
    queries_by_keys: Tensor  # q[t] @ (k[s] * D(s, t))
    keys_by_keys: Tensor


def _chunk_length(node: Tensor) -> int:
    most = CHUNK if node.operands["g"].shape[-1] == 1 else CHUNK_PER_CHANNEL
    return min(most, power_above(node.shape[1]))


def in_chunks(node: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the new state of a `gated_delta_net`."""
    operands, (sequences, tokens, heads, size) = node.operands, node.shape
    pool, slots = operands["state"], operands.get("slots")
    q, k, v, g, beta = (_chunked(node, name) for name in ("q", "k", "v", "g", "beta"))
    q = q * size**-0.5
    # A causal weight of 0 would not hide a later token's NaN. So values that are not finite are
    # zeroed in the matmuls, and `reached` adds NaN back from their own token on.
    k_marks, v_marks, g_marks, beta_marks = (x - x for x in (k, v, exp(g), beta))
    reached = cumsum((v_marks + sum_rows(k_marks + g_marks) + beta_marks).mT)
    marked = zip((k, v, g, beta), (k_marks, v_marks, g_marks, beta_marks))
    k, v, g, beta = (where(equal(marks, 0.0), x, 0.0) for x, marks in marked)
    decays = _of_one_gate(q, k, g) if g.shape[-1] == 1 else _of_channel_gates(q, k, g)

    inverse = solve_tri(tri(decays.keys_by_keys * beta, "lower"), diag(beta.mT), uni=True)
    written = mul_mat(inverse, v.mT)  # u.T, if the state were empty
    recalls = inverse @ (k * decays.since_start)
    reads, mixes = q * decays.since_start, tri(decays.queries_by_keys, "lower_diag")
    keys, kept = dense((k * decays.until_end).mT), decays.since_start[..., -1:, :]

    state, outputs = read_slots(pool, slots).reshape(*v.shape[1:4], size, size), []
    for at in range(v.shape[0]):
        u = written[at] - mul_mat(recalls[at], state)
        out = mul_mat(state, reads[at]) + mul_mat(u, mixes[at]) + reached[at].mT
        outputs.append(out.reshape(sequences, heads, -1, size).transpose(0, 2, 1, 3))
        state = state * kept[at] + mul_mat(keys[at], u) + reached[at][..., -1:]
    out = _without_padding(node, joined(outputs, 1)[:, :tokens])
    return dense(out), write_slots(pool, state.reshape(sequences, heads, size, size), slots)


def _without_padding(node: Tensor, x: Tensor) -> Tensor:
    """Zeros past each sequence's length. As operands they leave the state as it is."""
    if "lengths" not in node.operands:
        return x
    real = less(places(node.shape[1]), node.operands["lengths"][:, None])
    return where(real[..., None, None], x, 0.0)


def _chunked(node: Tensor, name: str) -> Tensor:
    """An operand as `[chunks, sequences, heads, heads, tokens, size]`.

    One axis of heads counts key heads, and the other the value heads that share each. A query or
    a key has size 1 along that one, and so broadcasts.
    """
    x, length = _without_padding(node, node.operands[name]), _chunk_length(node)
    x = padded(dense(x, "f32"), ((0, 0), (0, -x.shape[1] % length), (0, 0), (0, 0)))
    key_heads = node.operands["k"].shape[2]
    heads = (key_heads, -1) if node.params["grouped"] else (-1, key_heads)
    x = x.reshape(x.shape[0], x.shape[1] // length, length, *heads, x.shape[3])
    return dense(x.transpose(1, 0, 3, 4, 2, 5))


def _of_one_gate(q: Tensor, k: Tensor, g: Tensor) -> _Decays:
    length = g.shape[-2]
    after_each = tri(broadcast(g.mT, (*g.shape[:-2], length, length)), "upper")
    between = exp(cumsum(after_each)).mT
    since_start, until_end = exp(cumsum(g.mT)).mT, between[..., -1:, :].mT
    return _Decays(since_start, until_end, mul_mat(k, q) * between, mul_mat(k, k) * between)


def _of_channel_gates(q: Tensor, k: Tensor, g: Tensor) -> _Decays:
    """A pair of tokens lies in the two halves of just one aligned block, and its decay is that
    up to the block's middle times that from there on. Each size of block is one matmul."""
    *batch, length, size = g.shape
    since, until = exp(g), broadcast(exp(0.0), g.shape)  # within blocks of `half` tokens
    second = equal(places(2), 1)[:, None, None]
    products = [mul_mat(k, q), mul_mat(k, k)]
    for half in (2**power for power in range(length.bit_length() - 1)):
        block = broadcast(places(length // half)[:, None], (length // half, half)).reshape(-1)
        apart, keys = less(block, block[:, None]), k * until
        products = [where(apart, mul_mat(keys, x * since), old) for x, old in zip((q, k), products)]
        since, until = (x.reshape(*batch, -1, 2, half, size) for x in (since, until))
        totals = since[..., -1:, :]
        since = where(second, since * totals[..., :1, :, :], since).reshape(g.shape)
        until = where(second, until, until * totals[..., 1:, :, :]).reshape(g.shape)
    return _Decays(since, until, *products)


def work(node: Tensor) -> Work:
    """An estimate of the cost of `in_chunks` after fusion. A ragged batch is padded first."""
    sequences, (_, tokens, heads, size) = sequences_of(node), node.shape
    length = _chunk_length(node)
    chunks = math.ceil(tokens / length)
    levels = 1 if node.operands["g"].shape[-1] == 1 else length.bit_length()
    values, cells = sequences * heads * chunks * length * size, sequences * heads * size * size
    return Work(
        launches=16 + 4 * levels + 4 * chunks,
        nbytes=4 * ((38 + 10 * levels) * values + 5 * chunks * cells),
        flops=values * (20 * levels + length * length / size) + 2 * chunks * cells,
        matmul_flops=2 * values * (3 * size + (3 + 2 * levels) * length),
    )
