"""Ops over the last axis. All but the two reductions are written in simpler ops."""

from ggpy.errors import ShapeError
from ggpy.graph import checks
from ggpy.graph.layout import broadcast_shape
from ggpy.graph.leaves import as_tensor
from ggpy.graph.op import AnyOp, Kind, op
from ggpy.graph.ops.elementwise import TRANSCENDENTAL, exp, maximum, sqr, sqrt
from ggpy.graph.ops.movement import zeros
from ggpy.graph.tensor import Operand, Tensor


@op(Kind.ROW)
def sum_rows(x: Operand) -> Tensor:
    """The sum over the last axis, which stays, with size 1."""
    x = checks.ranked("sum_rows", "the input", x)
    shape = (*x.shape[:-1], 1)
    return Tensor(sum_rows, shape, "f32", x) if x.shape[-1] else zeros(shape)


@op(Kind.ROW)
def max_rows(x: Operand) -> Tensor:
    """The largest value that is not NaN in each row, or -inf."""
    x = checks.ranked("max_rows", "the input", x)
    if not x.shape[-1]:
        raise ShapeError(f"max_rows: the rows of {x.shape} are empty")
    return Tensor(max_rows, (*x.shape[:-1], 1), "f32", x)


def _mean(x: Tensor) -> Tensor:
    return sum_rows(x) / x.shape[-1]


def _normalisation(declared: AnyOp, x: Operand, eps: float) -> Tensor:
    who = declared.name.lower()
    x = checks.ranked(who, "the input", x)
    return Tensor(declared, x.shape, "f32", x, eps=checks.number(who, "eps", eps, least=0))


@op(Kind.ROW, flops=5)
def norm(x: Operand, eps: float) -> Tensor:
    """Each row less its mean, over `sqrt(variance + eps)`."""
    return _normalisation(norm, x, eps)


@norm.decomposition
def _centred_rms_norm(node: Tensor) -> Tensor:
    (x,) = node.inputs
    return rms_norm(x - _mean(x), node.params["eps"])


@op(Kind.ROW, flops=3)
def rms_norm(x: Operand, eps: float) -> Tensor:
    """Each row over `sqrt(mean(x * x) + eps)`."""
    return _normalisation(rms_norm, x, eps)


@rms_norm.decomposition
def _scaled_by_mean_square(node: Tensor) -> Tensor:
    (x,) = node.inputs
    return x * (1.0 / sqrt(_mean(sqr(x)) + node.params["eps"]))


@op(Kind.ROW, flops=3)
def l2_norm(x: Operand, eps: float) -> Tensor:
    """Each row over `max(its length, eps)`."""
    return _normalisation(l2_norm, x, eps)


@l2_norm.decomposition
def _scaled_by_length(node: Tensor) -> Tensor:
    (x,) = node.inputs
    return x * (1.0 / maximum(sqrt(sum_rows(sqr(x))), node.params["eps"]))


@op(Kind.ROW, flops=TRANSCENDENTAL + 4)
def soft_max(x: Operand, mask: Operand | None = None, scale: float = 1.0) -> Tensor:
    """The softmax of each row of `x * scale + mask`."""
    x = checks.ranked("soft_max", "the input", x)
    masks = [] if mask is None else [as_tensor("soft_max", mask)]
    if masks and broadcast_shape("soft_max", x.shape, masks[0].shape) != x.shape:
        raise ShapeError(f"soft_max: the mask {masks[0].shape} is larger than the input {x.shape}")
    scale = checks.number("soft_max", "scale", scale)
    return Tensor(soft_max, x.shape, "f32", x, *masks, scale=scale)


@soft_max.decomposition
def _shifted_exponentials(node: Tensor) -> Tensor:
    x, *masks = node.inputs
    scores = x * node.params["scale"]
    if masks:
        scores = scores + masks[0]
    weights = exp(scores - max_rows(scores))
    return weights * (1.0 / sum_rows(weights))
