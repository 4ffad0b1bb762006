"""Declares the matrix products: `mul_mat`, `mul_mat_id`, `out_prod` and the `@` operator."""

import functools
import operator

from ggpy.errors import ShapeError
from ggpy.graph import checks
from ggpy.graph.dims import is_fixed, upper
from ggpy.graph.layout import broadcast_shape
from ggpy.graph.op import AnyOp, Kind, op
from ggpy.graph.ops.movement import (
    broadcast,
    cast,
    cont,
    dense,
    get_rows,
    read_slots,
    repeat,
    zeros,
)
from ggpy.graph.ops.positional import padded
from ggpy.graph.ops.rows import sum_rows
from ggpy.graph.tensor import OPERATORS, Operand, Tensor
from ggpy.rounding import ceil_div, power_above

MAX_K = 2**16
"""The largest K that a kernel gets. A longer running sum in f32 would drift."""
SPLIT_K = 2**12
"""A larger K uses split-K with parts of this length, which a row program then sums."""
BLOCK, LARGEST_BLOCK = 64, 512
"""Kernels fix a matrix's shape, so a matrix whose axis is a dim becomes a batch of such blocks."""
FEW_PARTS = 8


def _flops(node: Tensor) -> float:
    return 2 * node.size * node.inputs[0].shape[-1]


def _check_k(who: str, w: Tensor, x: Tensor) -> None:
    if w.shape[-1] != x.shape[-1]:
        raise ShapeError(
            f"{who}: the weight's rows have {w.shape[-1]} values, "
            f"the input's have {x.shape[-1]} (weight {w.shape}, input {x.shape})"
        )


def _batched(who: str, w: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Gives both the same rank and broadcasts `x` to the result's batch, unless `w` is 2-D."""
    if w.ndim == 2:
        return w, x
    shapes = f"(weight {w.shape}, input {x.shape})"
    rank = max(w.ndim, x.ndim)
    w, x = (tensor[(None,) * (rank - tensor.ndim)] for tensor in (w, x))
    batch = [own if size == 1 else size for own, size in zip(w.shape[:-2], x.shape)]
    if any(size % own if own else size for own, size in zip(w.shape, batch)):
        raise ShapeError(f"{who}: the weight's batch axes must divide the input's {shapes}")
    return w, broadcast(x, (*batch, *x.shape[-2:]))


def _product(declared: AnyOp, w: Tensor, x: Tensor, *ids: Tensor) -> Tensor:
    """Every matmul's node starts with a weight and an input, whose last axis is K."""
    shape = (*x.shape[:-1], w.shape[-2])
    if not w.shape[-1]:
        return zeros(shape)
    if w.dtype == "i32":
        w = cast(w, "f32")
    elif w.layout.strides[-1] != 1 and w.shape[-1] != 1:
        w = cont(w)  # kernels read a weight along its rows
    node = Tensor(declared, shape, "f32", w, x, *ids)
    if not is_fixed(w.shape[-1]) or w.shape[-1] <= MAX_K or not node.size:
        return node
    return _without_ids(node) if ids else _split_k(w, x).reshape(shape)


def _split_k(w: Tensor, x: Tensor) -> Tensor:
    x = x.reshape(-1, x.shape[-1]) if w.ndim == 2 else x
    whole = w.shape[-1] // SPLIT_K * SPLIT_K

    def in_parts(rows: Tensor) -> Tensor:
        parts = rows[..., :whole].reshape(*rows.shape[:-1], -1, SPLIT_K)
        return parts.transpose(*range(rows.ndim - 2), -2, -3, -1)

    products = mul_mat(in_parts(w), in_parts(x))
    total = sum_rows(products.transpose(*range(x.ndim - 2), -2, -1, -3))[..., 0]
    return total + mul_mat(w[..., whole:], x[..., whole:])


@op(Kind.MATMUL, flops=_flops)
def mul_mat(w: Operand, x: Operand) -> Tensor:
    """`x @ w.T`. A batch axis of `w` may divide that of `x`: neighbours then share a matrix."""
    w = checks.ranked("mul_mat", "the weight", w, 2)
    x = checks.ranked("mul_mat", "the input", x, 1 if w.ndim == 2 else 2)
    _check_k("mul_mat", w, x)
    return _product(mul_mat, *_batched("mul_mat", w, x))


@mul_mat.decomposition
def _over_plain_weights(node: Tensor) -> Tensor | None:
    w, x = node.inputs
    if not is_fixed(*w.shape[-2:]):
        rows = x.reshape(-1, x.shape[-1]) if w.ndim == 2 else x
        in_blocks = _in_blocks_of_k if is_fixed(w.shape[-2]) else _in_blocks_of_outputs
        return dense(in_blocks(w, rows)).reshape(node.shape)
    if not is_fixed(w.layout.strides[-2]):
        return mul_mat(cont(w), x)
    return None if w.base is w and w.dtype == "f32" else mul_mat(cast(w, "f32"), x)


def _in_blocks_of_outputs(w: Tensor, x: Tensor) -> Tensor:
    *batch, outputs, k = w.shape
    blocks = padded(w, ((0, -outputs % BLOCK), (0, 0))).reshape(*batch, -1, BLOCK, k)
    products = mul_mat(blocks, x[..., None, :, :]).transpose(*range(len(batch)), -2, -3, -1)
    return products.reshape(*x.shape[:-1], -1)[..., :outputs]


def _in_blocks_of_k(w: Tensor, x: Tensor) -> Tensor:
    k, batch = w.shape[-1], range(w.ndim - 2)
    block = min(max(power_above(ceil_div(upper(k), FEW_PARTS)), BLOCK), LARGEST_BLOCK)

    def in_parts(rows: Tensor) -> Tensor:
        parts = padded(rows, ((0, -k % block),)).reshape(*rows.shape[:-1], -1, block)
        return parts.transpose(*batch, -2, -3, -1)

    products = mul_mat(dense(in_parts(w)), in_parts(x))
    count = products.shape[-3]
    if upper(count) > FEW_PARTS:
        return sum_rows(products.transpose(*batch, -2, -1, -3))[..., 0]
    parts = padded(products, ((0, upper(count) - count), (0, 0), (0, 0)))
    return functools.reduce(operator.add, (parts[..., at, :, :] for at in range(upper(count))))


@op(Kind.MATMUL, flops=_flops)
def out_prod(a: Operand, b: Operand) -> Tensor:
    """The sum of `outer(b[k], a[k])` over their rows: `b.T @ a`. Batches are as in `mul_mat`."""
    a, b = checks.ranked("out_prod", "a", a, 2), checks.ranked("out_prod", "b", b, 2)
    if a.shape[-2] != b.shape[-2]:
        raise ShapeError(f"out_prod: a {a.shape} and b {b.shape} must have as many rows")
    a, b = _batched("out_prod", a, b)
    return _product(out_prod, a.mT, b.mT)


out_prod.decomposition(lambda node: mul_mat(*node.inputs))


@op(Kind.MATMUL, flops=_flops, limits=checks.ids_limit(table=0, axis=0))
def mul_mat_id(experts: Operand, x: Operand, ids: Operand) -> Tensor:
    """`out[..., j, :] = experts[ids[..., j]] @ x[..., j, :]`. Only the chosen experts are read.

    `ids` is `[..., chosen]`. `x` has a row for each choice, or one that all share, or any number
    that tiles them.
    """
    who = "mul_mat_id"
    experts = checks.laid_out(who, "the weight", experts, "experts, outputs, inputs")
    x = checks.ranked(who, "x [..., chosen or 1, inputs]", x, 2)
    ids = checks.ranked(who, "ids", checks.indices(who, "ids", ids))
    _check_k(who, experts, x)
    chosen, rows = ids.shape[-1], x.shape[-2]
    if ids.shape[:-1] != x.shape[:-2] or (chosen % rows if rows else chosen):
        raise ShapeError(f"{who}: ids of {ids.shape} do not fit the rows of the input {x.shape}")
    if ids.size and not experts.shape[0]:
        raise ShapeError(f"{who}: the weight {experts.shape} has no experts")
    shape = (*ids.shape, x.shape[-1])
    x = broadcast(x, shape) if rows in (1, chosen) else repeat(x, shape)
    return _product(mul_mat_id, experts, x, ids)


@mul_mat_id.decomposition
def _without_ids(node: Tensor) -> Tensor:
    experts, x, ids = node.inputs
    count, outputs, inputs = experts.shape
    if upper(ids.size) <= count:
        chosen = read_slots(experts, ids)
        return mul_mat(chosen, x[..., None, :]).reshape(node.shape)
    # A copy of an expert for each of many rows would not fit in memory.
    every = mul_mat(experts.reshape(-1, inputs), x).reshape(*ids.shape, count, outputs)
    return get_rows(every, ids[..., None]).reshape(node.shape)


def matmul(a: Operand, b: Operand) -> Tensor:
    """`a @ b`, by NumPy's rules."""
    a, b = checks.ranked("@", "the left operand", a), checks.ranked("@", "the right operand", b)
    if a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ShapeError(f"@: the inner sizes of {a.shape} and {b.shape} differ")
    if b.ndim == 1:
        return mul_mat(a, b) if a.ndim == 2 else mul_mat(b[None], a)[..., 0]
    broadcast_shape("@", a.shape[:-2], b.shape[:-2])
    w = b.mT
    return mul_mat(w, a[None])[..., 0, :] if a.ndim == 1 and b.ndim > 2 else mul_mat(w, a)


OPERATORS["@"] = matmul
