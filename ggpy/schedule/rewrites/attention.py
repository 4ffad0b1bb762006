"""Recognises `soft_max(q @ k.T * scale + mask) @ v`, so that its scores never reach memory."""

import math
from collections.abc import Collection
from typing import NamedTuple

from ggpy.graph.const import Const
from ggpy.graph.dims import is_fixed, upper
from ggpy.graph.layout import Shape
from ggpy.graph.ops.attention import flash_attn_ext
from ggpy.graph.ops.elementwise import abs, add, equal, less, maximum, where
from ggpy.graph.ops.matmul import mul_mat
from ggpy.graph.ops.movement import broadcast
from ggpy.graph.ops.rows import max_rows, soft_max
from ggpy.graph.ops.windows import LOWEST
from ggpy.graph.tensor import Tensor
from ggpy.schedule.rewrites.readers import Readers
from ggpy.schedule.rewrites.terms import FLOATS, number, pairs, uncopied, unscaled

LARGEST_HEAD = 256
FEW_QUERIES = 32
"""For more, two matmuls beat a kernel that reads the keys again for each query."""
MMA_K = 16
"""Tensor cores take heads that are a multiple of this."""
MOST_STEPS = 6
"""Between the product and the softmax."""
HIDES, ABSORBS = -1e9, -1e30
"""A score that is replaced by the first has no weight. Added to the second, it changes nothing."""


class _Mask(NamedTuple):
    """It adds `values`; or with `kept`, it puts that number in place of the other scores."""

    shape: Shape  # of the scores that it is applied to
    values: Tensor | float
    kept: Tensor | None = None


class _Scores(NamedTuple):
    product: Tensor
    scale: float
    masks: list[_Mask]  # in the order in which they apply


def as_attention(node: Tensor, readers: Readers, types: Collection[str]) -> Tensor | None:
    """`types` are the backend's `attention_types` that the precision allows."""
    v, written = node.inputs
    if written.ndim < 2 or not written.whole or not readers.is_private(written.base):
        return None
    weights = _without_guard(written.base)
    if weights.op is not soft_max or len(readers.of(weights)) > 2:
        return None
    if weights.params["max_bias"] or "sinks" in weights.operands:
        return None
    if weights.shape[-2:] != written.shape[-2:] or not 0 < weights.params["scale"] < math.inf:
        return None
    scores = _scores(weights.inputs[0], weights.params["scale"], readers, MOST_STEPS)
    if scores is None:
        return None
    masks = scores.masks
    if "mask" in weights.operands:
        masks.append(_Mask(weights.shape, weights.operands["mask"]))
    shape = masks[0].shape if masks else scores.product.shape
    is_shallow = any(x.kept is not None and x.values > ABSORBS for x in masks)
    if any(x.shape != shape for x in masks) or (is_shallow and len(masks) > 1):
        return None

    (k, k_scale), (q, q_scale) = map(_operand, scores.product.inputs)
    operands = [(q, scores.product), (k, scores.product), (uncopied(v).mT, node)]
    found = [x for pair in operands if (x := _by_head(*pair, shape[:-2])) is not None]
    if len(found) < 3 or found[1].shape[1] != found[2].shape[1]:
        return None
    q, k, v = found
    if is_shallow and (kept := masks[0].kept) is not None:  # equal scores, where all are replaced
        q = where(max_rows(where(_four_axes(kept, shape), 1.0, 0.0)), q, 0.0)
    unit = None
    if upper(q.shape[2]) > FEW_QUERIES:
        if "f16" in types and k.shape[-1] % MMA_K == v.shape[-1] % MMA_K == 0:
            (k, k_unit), (v, unit) = _in_f16(k), _in_f16(v)
            if k_unit is not None:
                q = q * (k_unit if k.shape == q.shape else _for_each_head(k_unit, q))
        elif "f32" not in types:
            return None
    out = flash_attn_ext(q, k, v, scale=scores.scale * k_scale * q_scale)
    if masks:
        out = _masked(out, _four_axes(_total(masks), shape), weights is written.base)
    if unit is not None:
        out = out * _for_each_head(unit, q).transpose(0, 2, 1, 3)
    return out.transpose(0, 2, 1, 3).reshape(node.shape)


def _in_f16(x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Keys or values, and for each a unit in which its head's largest finite value fits f16.

    Heads are few and long, so each is cut into as many parts as it has channels. The conversion
    then joins the parts' maxima within its own rows.
    """
    if x.dtype == "f16":
        return x, None
    sequences, heads, keys, size = x.shape
    parts = x.reshape(sequences, heads, size, keys)
    maxima = max_rows(where(less(abs(parts), math.inf), abs(parts), 0.0))
    unit = maximum(max_rows(broadcast(maxima.mT, x.shape)) * 2.0**-14, 2.0**-120)
    return (x * (1.0 / unit)).astype("f16"), unit


def _for_each_head(unit: Tensor, q: Tensor) -> Tensor:
    (sequences, heads, *_), shared = q.shape, unit.shape[1]
    unit = unit[:, :, :1]
    spread = broadcast(unit, (sequences, shared, heads // shared, 1))
    return unit if shared in (1, heads) else spread.reshape(sequences, heads, 1, 1)


def _without_guard(x: Tensor) -> Tensor:
    """The `p` of `where(isnan(p), 0, p)`, by which exports give a fully masked row zeros."""
    if x.op is where and number(x.inputs[1]) == 0:
        is_nan, _, weights = x.inputs
        if is_nan.op is equal and number(is_nan.inputs[1]) == 0 and weights.shape == x.shape:
            same = is_nan.inputs[0]
            if same.op is equal and all(y is weights for y in same.inputs):
                return weights
    return x


def _scores(x: Tensor, scale: float, readers: Readers, steps: int) -> _Scores | None:
    """`x * scale`, as a scaled product under masks."""
    node = x.base
    if not steps or not x.whole or node.shape[-2:] != x.shape[-2:] or not readers.is_private(node):
        return None
    if node.op is mul_mat:
        return _Scores(node, scale, [])
    source, factor = unscaled(node)
    if source is not node:
        return _scores(source, scale * factor, readers, steps - 1)
    sides: list[tuple[Tensor, Tensor, bool | None]]  # the scores, the other, and when they stay
    sides = [(a, b, None) for a, b in pairs(node, add) if b.dtype in FLOATS]
    if node.op is where:
        condition, a, b = node.inputs
        fills = ((a, b, True), (b, a, False))
        sides = [side for side in fills if (number(side[1]) or 0) * scale <= HIDES]
    for source, other, keeps in sides:
        if source.shape == node.shape and (found := _scores(source, scale, readers, steps - 1)):
            if keeps is None:
                mask = _Mask(node.shape, other if scale == 1 else other * scale)
            else:
                kept = condition if keeps else equal(condition, 0)
                filler = (number(other) or 0) * scale
                mask = _Mask(node.shape, filler if filler >= LOWEST else -math.inf, kept)
            return found._replace(masks=[*found.masks, mask])
    return None


def _operand(x: Tensor) -> tuple[Tensor, float]:
    """Exports scale `q` and `k.T`, each by the root of the scale."""
    x = uncopied(x)
    if x.ndim > 1 and x.base is not x and x.mT is x.base:
        source, factor = unscaled(x.base)
        return source.mT, factor
    return unscaled(x)


def _by_head(x: Tensor, product: Tensor, batch: Shape) -> Tensor | None:
    """An operand of a matmul, as `[sequences, heads, rows, size]` for scores of this batch."""
    size, own = x.shape[-1], product.shape[:-2]
    is_weight = x.dtype not in FLOATS or isinstance(x.base, Const)
    if is_weight or not is_fixed(size) or size > LARGEST_HEAD:
        return None
    x = x[(None,) * (product.ndim - x.ndim)]
    shared = own[:-1] + x.shape[-3:-2] if own == batch else own
    if any(given not in (1, wanted) for given, wanted in zip(x.shape, shared)):
        return None
    heads = (shared if own == batch else batch)[-1:] or (1,)
    return broadcast(x, shared + x.shape[-2:]).reshape(math.prod(batch[:-1]), *heads, *x.shape[-2:])


def _total(masks: list[_Mask]) -> Tensor:
    total: Tensor | None = None
    for _, values, kept in masks:
        if kept is not None:
            total = where(kept, 0.0 if total is None else total, values)
        elif isinstance(values, Tensor):
            total = values if total is None else total + values
    assert total is not None
    return total if total.dtype in FLOATS else total.astype("f32")


def _four_axes(mask: Tensor, scores: Shape) -> Tensor:
    """It still broadcasts, where it can."""
    mask = mask[(None,) * (max(len(scores), 4) - mask.ndim)]
    if len(scores) > 4 and math.prod(mask.shape[:-3]) != 1:
        mask = broadcast(mask, scores[:-3] + mask.shape[-3:])
    return mask.reshape(math.prod(mask.shape[:-3]), *mask.shape[-3:])


def _masked(out: Tensor, mask: Tensor, keeps_nan: bool) -> Tensor:
    """The mask is added even if it holds ones and zeros, which `flash_attn_ext` would select by.

    The kernel gives zeros for a row that is all -inf, where a softmax gives NaN.
    """
    q, k, _ = out.inputs
    added = broadcast(mask, (*q.shape[:3], k.shape[2]))
    params = out.params | {"roles": (*out.params["roles"], "mask")}
    out = Tensor(out.op, out.shape, out.dtype, *out.inputs, added, **params)
    top = max_rows(mask)
    return out + (top - top).transpose(0, 2, 1, 3) if keeps_nan else out
