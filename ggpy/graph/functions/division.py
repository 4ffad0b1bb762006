"""`//` and `%` by NumPy's rules, exactly. Kernels divide only floats."""

from ggpy.graph import checks
from ggpy.graph.const import as_tensor, as_typed
from ggpy.graph.dtypes import WHOLE_UP_TO
from ggpy.graph.layout import broadcast_shape
from ggpy.graph.ops.elementwise import clamp, equal, floor, less, where
from ggpy.graph.ops.fmod import fmod
from ggpy.graph.ops.movement import cast
from ggpy.graph.ranges import is_within
from ggpy.graph.tensor import Operand, Tensor, for_methods

_CLOSE = WHOLE_UP_TO["f32"] // 8
"""Below this, a quotient in f32 is less than a half from the true one."""


def _nearest(x: Tensor) -> Tensor:
    return floor(x + 0.5)


def _is_on_the_wrong_side(rest: Tensor, b: Tensor) -> Tensor:
    """A remainder must have its divisor's sign."""
    if b.literal is not None:
        return less(rest, 0) if b.literal > 0 else less(0, rest)
    return where(less(b, 0), less(0, rest), less(rest, 0))


def _of_integers(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """An estimate in f32, and another of what that leaves over. Dividing by 0 gives 0."""
    quotient = cast(_nearest(a / b), "i32")
    if not is_within(a, -_CLOSE, _CLOSE):
        quotient = quotient + cast(_nearest((a - quotient * b) / b), "i32")
    quotient = quotient - _is_on_the_wrong_side(a - quotient * b, b)
    rest = a - quotient * b
    if not b.literal:
        return where(b, quotient, 0), where(b, rest, 0)
    return quotient, clamp(rest, 0, b.literal - 1) if b.literal > 0 else rest  # a known range


def _of_floats(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The quotient comes from the remainder, so that the two agree where `a / b` is rounded."""
    ratio, rest = a / b, fmod(a, b)
    borrows = _is_on_the_wrong_side(rest, b)
    rough = (a - rest) / b - borrows
    quotient = floor(rough) + less(0.5, rough - floor(rough))
    quotient = where(equal(b, 0), ratio, where(quotient, quotient, ratio * 0.0))
    return quotient, where(borrows, rest + b, where(rest, rest, where(less(b, 0), -0.0, 0.0)))


def _divided(who: str, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    broadcast_shape(who, as_tensor(who, a).shape, as_tensor(who, b).shape)
    if all(checks.is_integer(x) or as_typed(who, x).dtype in ("i32", "bool") for x in (a, b)):
        return _of_integers(as_tensor(who, a, "i32"), as_tensor(who, b, "i32"))
    return _of_floats(as_tensor(who, a), as_tensor(who, b))


@for_methods
def quotient_and_remainder(a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    return _divided("divmod", a, b)


@for_methods
def floor_divide(a: Operand, b: Operand) -> Tensor:
    """`a // b`."""
    return _divided("//", a, b)[0]


@for_methods
def remainder(a: Operand, b: Operand) -> Tensor:
    """`a % b`, with the sign of `b`."""
    return _divided("%", a, b)[1]
