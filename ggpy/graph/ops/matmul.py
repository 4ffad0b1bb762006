"""Matrix products."""

from ggpy.errors import ShapeError
from ggpy.graph import checks
from ggpy.graph.layout import broadcast_shape
from ggpy.graph.op import Kind, op
from ggpy.graph.ops.movement import broadcast, cast, cont, zeros
from ggpy.graph.tensor import Operand, Tensor


@op(Kind.MATMUL, flops=lambda node: 2 * node.size * node.inputs[0].shape[-1])
def mul_mat(w: Operand, x: Operand) -> Tensor:
    """`x @ w.T`. A batch axis of `w` may divide that of `x`: neighbours then share a matrix."""
    w = checks.ranked("mul_mat", "the weight", w, 2)
    x = checks.ranked("mul_mat", "the input", x, 1 if w.ndim == 2 else 2)
    shapes = f"(weight {w.shape}, input {x.shape})"
    if w.shape[-1] != x.shape[-1]:
        raise ShapeError(
            f"mul_mat: the weight's rows have {w.shape[-1]} values, "
            f"the input's have {x.shape[-1]} {shapes}"
        )
    if w.ndim > 2:
        rank = max(w.ndim, x.ndim)
        w, x = (tensor[(None,) * (rank - tensor.ndim)] for tensor in (w, x))
        batch = [own if size == 1 else size for own, size in zip(w.shape[:-2], x.shape)]
        if any(size % own if own else size for own, size in zip(w.shape, batch)):
            raise ShapeError(f"mul_mat: the weight's batch axes must divide the input's {shapes}")
        x = broadcast(x, (*batch, *x.shape[-2:]))
    shape = (*x.shape[:-1], w.shape[-2])
    if not w.shape[-1]:
        return zeros(shape)
    if w.dtype == "i32":
        w = cast(w, "f32")
    elif w.layout.strides[-1] != 1 and w.shape[-1] > 1:
        w = cont(w)  # kernels read a weight along its rows
    return Tensor(mul_mat, shape, "f32", w, x)


@mul_mat.decomposition
def _over_plain_weights(node: Tensor) -> Tensor | None:
    w, x = node.inputs
    return None if w.base is w and w.dtype == "f32" else mul_mat(cast(w, "f32"), x)


def matmul(a: Operand, b: Operand) -> Tensor:
    """`a @ b`, by NumPy's rules."""
    a, b = checks.ranked("@", "the left operand", a), checks.ranked("@", "the right operand", b)
    if a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ShapeError(f"@: the inner sizes of {a.shape} and {b.shape} differ")
    if b.ndim == 1:
        return mul_mat(a, b) if a.ndim == 2 else mul_mat(b[None], a)[..., 0]
    broadcast_shape("@", a.shape[:-2], b.shape[:-2])
    w = b.transpose(*range(b.ndim - 2), -1, -2)
    return mul_mat(w, a[None])[..., 0, :] if a.ndim == 1 and b.ndim > 2 else mul_mat(w, a)
