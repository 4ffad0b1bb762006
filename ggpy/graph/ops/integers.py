"""Exact forms of the ops on i32 that kernels would compute in f32.

Every backend runs these in place of the op, so a kernel needs no integer arithmetic beyond that of
`add`, `sub`, `mul`, `neg`, `less`, `equal` and `where`. Large values are taken apart into their
high and low 16 bits, which f32 holds.
"""

import math
from collections.abc import Callable

from ggpy.graph.dims import upper
from ggpy.graph.dtypes import I32, WHOLE_UP_TO
from ggpy.graph.op import AnyOp
from ggpy.graph.ops import elementwise
from ggpy.graph.ops.elementwise import equal, floor, less, where
from ggpy.graph.ops.movement import cast, dense, get_rows
from ggpy.graph.ops.positional import padded
from ggpy.graph.ops.rows import argmax, max_rows, sum as sum_all, sum_rows
from ggpy.graph.ops.scans import by_doubling, cumsum
from ggpy.graph.ops.sorting import argsort, top_k
from ggpy.graph.ranges import is_within
from ggpy.graph.tensor import Tensor

_HALF = 2**16
_EXACT = WHOLE_UP_TO["f32"]
_TERMS = _EXACT // _HALF  # how many halves f32 can add up


def exact_form(node: Tensor) -> Tensor | None:
    """What must run in place of this node, if it reads integers that its kernel could round."""
    if node.op not in _FORMS or all(x.dtype != "i32" for x in node.inputs):
        return None
    if node.dtype != "i32" and node.op not in (less, equal):
        return None
    result = _FORMS[node.op](node, *node.inputs)
    return None if result is None else dense(result, node.dtype)


def _is_small(x: Tensor, terms: int = 1) -> bool:
    """Whether f32 holds the sum of so many of its values, and tells it from any larger number."""
    most = (_EXACT - 1) // upper(terms)
    return is_within(x, -most, most)


def halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """`high` and `low` as f32, where `x = high * 65536 + low` and `0 <= low < 65536`."""
    high = cast(floor(x * (1 / _HALF)), "i32")  # one too many where f32 has rounded `x` up
    low = x - high * _HALF
    borrow = less(low, 0)
    return cast(high - borrow, "f32"), cast(low + borrow * _HALF, "f32")


def _joined(high: Tensor, low: Tensor) -> Tensor:
    return cast(high, "i32") * _HALF + cast(low, "i32")


def _at_the_top(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest high half; and the low halves that go with it, with -1 elsewhere."""
    high, low = halves(x)
    top = max_rows(high)
    return top, where(equal(high, top), low, -1.0)


def _max_rows(node: Tensor, x: Tensor) -> Tensor:
    if _is_small(x):
        return max_rows(cast(x, "f32"))
    top, low = _at_the_top(x)
    return _joined(top, max_rows(low))


def _sum_rows(node: Tensor, x: Tensor) -> Tensor:
    if _is_small(x, x.shape[-1]):
        return sum_rows(cast(x, "f32"))
    while x.shape[-1] != 1:
        terms = min(upper(x.shape[-1]), _TERMS)
        groups = padded(x, ((0, -x.shape[-1] % terms),)).reshape(-1, terms)
        x = _joined(*map(sum_rows, halves(groups))).reshape(*x.shape[:-1], -1)
    return x


def _cumsum(node: Tensor, x: Tensor) -> Tensor:
    return cumsum(cast(x, "f32")) if _is_small(x, x.shape[-1]) else by_doubling(x)


def _order(x: Tensor, descending: bool) -> Tensor:
    """Sorts are stable, so one by the low halves and then one by the high halves orders both."""

    def picked(values: Tensor, places: Tensor) -> Tensor:
        return get_rows(values[..., None], places)[..., 0]

    order = "desc" if descending else "asc"
    high, low = halves(x.reshape(-1, x.shape[-1]))
    first = argsort(low, order)
    return picked(first, argsort(picked(high, first), order)).reshape(x.shape)


def _argsort(node: Tensor, x: Tensor) -> Tensor:
    descending = node.params["descending"]
    if _is_small(x):
        return argsort(cast(x, "f32"), "desc" if descending else "asc")
    return _order(x, descending)


def _top_k(node: Tensor, x: Tensor) -> Tensor:
    count = node.shape[-1]
    return top_k(cast(x, "f32"), count) if _is_small(x) else _order(x, True)[..., :count]


def _compared(node: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """An integer and a float. Rounding keeps their order, so only a tie needs a second look."""
    whole, real = (a, b) if a.dtype == "i32" else (b, a)
    number = real.literal
    is_plain = number is not None and not _EXACT <= abs(number) < math.inf
    if real.dtype == "i32" or is_plain or _is_small(whole) or _is_small(real):
        return None
    rounded, truncated = cast(whole, "f32"), cast(real, "i32")
    beyond = equal(real, float(I32.stop))  # the largest integers round to this, but are less
    if node.op is equal:
        return equal(rounded, real) * equal(whole, truncated) * (1.0 - beyond)
    tied = where(beyond, 1, less(whole, truncated)) if whole is a else less(truncated, whole)
    return where(equal(rounded, real), tied, less(cast(a, "f32"), cast(b, "f32")))


def _clamp(node: Tensor, x: Tensor) -> Tensor:
    low, high = (int(min(max(node.params[end], I32[0]), I32[-1])) for end in ("low", "high"))
    return where(less(x, low), low, where(less(high, x), high, x))


_FORMS: dict[AnyOp, Callable[..., Tensor | None]] = {
    elementwise.abs: lambda node, x: where(less(x, 0), -x, x),
    elementwise.clamp: _clamp,
    elementwise.maximum: lambda node, a, b: where(less(a, b), b, a),
    elementwise.relu: lambda node, x: where(less(x, 0), 0, x),
    elementwise.scale: lambda node, x: x * int(node.params["s"]) + int(node.params["b"]),
    elementwise.sgn: lambda node, x: less(0, x) - less(x, 0),
    elementwise.step: lambda node, x: less(0, x),
    less: _compared,
    equal: _compared,
    max_rows: _max_rows,
    sum_rows: _sum_rows,
    sum_all: lambda node, x: sum_rows(x.reshape(-1)).reshape(()),
    cumsum: _cumsum,
    argmax: lambda node, x: None if _is_small(x) else argmax(_at_the_top(x)[1]),
    argsort: _argsort,
    top_k: _top_k,
}
