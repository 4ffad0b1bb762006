"""Attention."""

from collections.abc import Iterator

from ggpy.errors import ShapeError
from ggpy.graph import checks
from ggpy.graph.layout import broadcast_shape
from ggpy.graph.leaves import as_tensor
from ggpy.graph.op import Kind, Limit, op
from ggpy.graph.ops.movement import broadcast, cast, cont, zeros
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
    *,
    slots: Tensor | None = None,
    lengths: Tensor | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    """`soft_max(q @ k.T * scale + mask) @ v`, as `[sequences, tokens, heads, size]`.

    `q` is `[sequences, heads, tokens, size]`; `k` and `v` are `[sequences, kv_heads, keys, size]`,
    or pools in which each sequence has one of the `slots`. Head `h` reads key head
    `h // (heads / kv_heads)`. A sequence sees its first `lengths[s]` keys, and a token the keys up
    to `positions[s, t]`; the rest are never read. A token that sees no key gives zeros.
    `scale` is `1 / sqrt(size)` by default.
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
    operands = {"q": _along_rows(q), "k": _along_rows(k), "v": _along_rows(v)}
    if mask is not None:
        mask, scores = as_tensor(_WHO, mask), (sequences, heads, tokens, keys)
        if broadcast_shape(_WHO, mask.shape, scores) != scores:
            raise ShapeError(f"{_WHO}: the mask {mask.shape} is larger than the scores {scores}")
        operands["mask"] = broadcast(_floating(mask), scores)
    operands |= checks.per_sequence(_WHO, sequences, slots=slots, lengths=lengths)
    if positions is not None:
        operands["positions"] = checks.indices(_WHO, "positions", positions, (sequences, tokens))
    scale = size**-0.5 if scale is None else checks.number(_WHO, "scale", scale)
    shape = (sequences, tokens, heads, v.shape[3])
    if not keys or not pool:
        return zeros(shape)
    inputs = operands.values()
    return Tensor(flash_attn_ext, shape, "f32", *inputs, scale=scale, roles=tuple(operands))


def _floating(x: Tensor) -> Tensor:
    return x if x.dtype in ("f32", "f16", "bf16") else cast(x, "f32")


def _along_rows(x: Tensor) -> Tensor:
    """Floats whose rows are contiguous, as every kernel reads them."""
    x = _floating(x)
    return x if x.layout.strides[-1] == 1 or x.shape[-1] == 1 else cont(x)
