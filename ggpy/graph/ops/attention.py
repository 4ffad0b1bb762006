"""`flash_attn_ext`, and its decomposition into two matmuls and a softmax."""

import math
from collections.abc import Iterator

from ggpy.errors import ShapeError
from ggpy.graph import checks
from ggpy.graph.op import Kind, Limit, Op, op
from ggpy.graph.ops.elementwise import equal, exp, less, maximum, tanh, where
from ggpy.graph.ops.masks import additive, with_alibi
from ggpy.graph.ops.matmul import mul_mat
from ggpy.graph.ops.movement import broadcast, cast, cont, dense, get_rows, zeros
from ggpy.graph.ops.positional import places
from ggpy.graph.ops.rows import max_rows, sum_rows
from ggpy.graph.ops.windows import LOWEST
from ggpy.graph.tensor import Operand, Tensor

_WHO = "flash_attn_ext"


def _limits(node: Tensor) -> Iterator[Limit]:
    slots, _, keys, _ = node.operands["k"].shape
    for name, stop in (("slots", slots), ("lengths", keys + 1), ("positions", keys)):
        if name in node.operands:
            yield Limit(f"{_WHO}: {name}", node.operands[name], stop)


def _flops(node: Tensor) -> float:
    q, k, v = node.inputs[:3]
    return 2 * q.size // q.shape[-1] * k.shape[2] * (k.shape[-1] + v.shape[-1])


@op(Kind.OTHER, flops=_flops, limits=_limits)
def flash_attn_ext(
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand | None = None,
    scale: float | None = None,
    max_bias: float = 0.0,
    logit_softcap: float = 0.0,
    sinks: Operand | None = None,
    *,
    slots: Tensor | None = None,
    lengths: Tensor | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    """`soft_max(q @ k.T * scale + mask) @ v`, as `[sequences, tokens, heads, size]`.

    `q` is `[sequences, heads, tokens, size]`; `k` and `v` are `[sequences, kv_heads, keys, size]`,
    or pools in which each sequence has one of the `slots`. Head `h` reads key head
    `h // (heads / kv_heads)`. A sequence sees its first `lengths[s]` keys, and a token the keys up
    to `positions[s, t]`; a mask of -inf hides a key too. A key or value that a token does not see
    may hold anything, and a token that sees no key gives zeros.
    `scale` is `1 / sqrt(size)` by default. `max_bias` and `sinks` are as in `soft_max`; a
    `logit_softcap` of `c` turns each scaled score into `c * tanh(score / c)` before the mask.
    """
    q = checks.laid_out(_WHO, "q", q, "sequences, heads, tokens, size")
    k = checks.laid_out(_WHO, "k", k, "sequences, kv_heads, keys, size")
    v = checks.laid_out(_WHO, "v", v, "sequences, kv_heads, keys, size")
    sequences, heads, tokens, size = q.shape
    pool, kv_heads, keys, _ = k.shape
    checks.shaped(_WHO, "k", k, (sequences if slots is None else pool, kv_heads, keys, size))
    checks.shaped(_WHO, "v", v, (pool, kv_heads, keys, v.shape[3]))
    if not size or not kv_heads or heads % kv_heads:
        raise ShapeError(f"{_WHO}: the heads of k {k.shape} must divide those of q {q.shape}")
    operands = {"q": along_rows(q), "k": along_rows(k), "v": along_rows(v)}
    max_bias = checks.number(_WHO, "max_bias", max_bias, least=0)
    if mask is not None:
        scores = (sequences, heads, tokens, keys)
        mask = additive(_WHO, mask, scores)
        mask = with_alibi(mask, heads, max_bias) if max_bias else mask
        operands["mask"] = broadcast(_floating(mask), scores)
    operands |= checks.per_sequence(_WHO, sequences, slots=slots, lengths=lengths)
    if positions is not None:
        operands["positions"] = checks.indices(_WHO, "positions", positions, (sequences, tokens))
    scale = size**-0.5 if scale is None else checks.number(_WHO, "scale", scale)
    softcap = checks.number(_WHO, "logit_softcap", logit_softcap)
    if sinks is not None:
        operands["sinks"] = checks.shaped(_WHO, "sinks", sinks, (heads,))
    shape = (sequences, tokens, heads, v.shape[3])
    if not keys or not pool:
        return zeros(shape)
    inputs, roles = operands.values(), tuple(operands)
    if softcap or sinks is not None:
        return Tensor(EXTENDED, shape, "f32", *inputs, scale=scale, softcap=softcap, roles=roles)
    return Tensor(flash_attn_ext, shape, "f32", *inputs, scale=scale, roles=roles)


EXTENDED = Op(flash_attn_ext.build, Kind.OTHER, flops=_flops, limits=_limits)
"""Attention with a soft cap or sinks. It is a separate op, so that kernels may lack both."""


@flash_attn_ext.decomposition
@EXTENDED.decomposition
def _two_matmuls(node: Tensor) -> Tensor:
    operands = node.operands
    q, k, v = node.inputs[:3]
    if "slots" in operands:
        k, v = (_in_slots(x, operands["slots"]) for x in (k, v))
    scores = mul_mat(k, q) * node.params["scale"]
    if softcap := node.params.get("softcap"):
        scores = tanh(scores / softcap) * softcap
    if operands.keys() & {"mask", "lengths", "positions"}:
        scores, v = _with_nan_in_scores(scores, v)
    keys = places(k.shape[2])
    if "mask" in operands:
        scores = where(equal(operands["mask"], -math.inf), -math.inf, scores + operands["mask"])
    if "lengths" in operands:
        scores = where(less(keys, operands["lengths"][:, None, None, None]), scores, -math.inf)
    if "positions" in operands:
        scores = where(less(operands["positions"][:, None, :, None], keys), -math.inf, scores)
    sinks = operands["sinks"][:, None, None] if "sinks" in operands else None
    top = maximum(max_rows(scores), LOWEST if sinks is None else maximum(sinks, LOWEST))
    weights = exp(scores - top)
    total = sum_rows(weights) if sinks is None else sum_rows(weights) + exp(sinks - top)
    out = mul_mat(v.mT, weights) / where(total, total, 1.0)
    return dense(out.transpose(0, 2, 1, 3))


def _with_nan_in_scores(scores: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """A weight of 0 would not hide a value that is not finite. So such a value becomes 0, and
    its key's scores NaN, which can be masked."""
    sequences, kv_heads, keys, _ = v.shape
    marked = scores.reshape(sequences, kv_heads, -1, keys) + sum_rows(v - v).mT
    return marked.reshape(scores.shape), where(equal(v - v, 0.0), v, 0.0)


def _in_slots(pool: Tensor, slots: Tensor) -> Tensor:
    # As a batch of tables, a pool of any strides is read without a copy.
    return get_rows(pool.transpose(1, 2, 0, 3), slots).transpose(2, 0, 1, 3)


def _floating(x: Tensor) -> Tensor:
    return x if x.dtype in ("f32", "f16", "bf16") else cast(x, "f32")


def along_rows(x: Tensor) -> Tensor:
    """Floats whose rows are contiguous, as every kernel reads them."""
    x = _floating(x)
    return x if x.layout.strides[-1] == 1 or x.shape[-1] == 1 else cont(x)
