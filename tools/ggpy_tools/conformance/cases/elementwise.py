"""The cases of any elementwise op, from its signature alone."""

import inspect
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import ggpy as gg
from ggpy.graph import dtypes
from ggpy.graph.layout import Shape
from ggpy.graph.op import AnyOp
from ggpy_tools.conformance import values
from ggpy_tools.conformance.case import Case, call
from ggpy_tools.conformance.operands import Data, views_of, weights

# Most share a width, as a kernel is compiled for each.
SHAPES: list[Shape] = [(37,), (3, 37), (2, 5, 37), (2, 3, 4, 37), (1, 256), (67, 256), (4099,), ()]
EMPTY: list[Shape] = [(0, 37), (3, 0)]
VALUES = [values.NORMAL, values.POSITIVE, values.TINY, values.LARGE, values.TIES]
VIEWED = (2, 3, 37)
BROADCASTS: list[tuple[Shape, Shape]] = [
    ((5, 37), (37,)),
    ((5, 37), (5, 1)),
    ((5, 37), ()),
    ((5, 1), (1, 37)),
    ((2, 3, 4, 37), (3, 1, 37)),
    ((0, 37), (37,)),
]
NUMBERS = [(0.25, 1.75, 3.0, 4.5), (-1.5, 0.5, 0.75, 2.0), (1.5, 2.5, 3.5, 4.0)]
"""For an op's parameters, in order. They rise, so that a minimum stays below its maximum."""


def cases_of(op: AnyOp) -> Iterator[Case]:
    parameters = inspect.signature(op.build).parameters.values()
    tensors = [p for p in parameters if _is_operand(p)]
    numbers = [p.name for p in parameters if _is_number(p)]
    unfilled = [p for p in parameters if p.default is p.empty and p not in tensors]
    if not tensors or any(p.name not in numbers for p in unfilled):
        return  # its cases have to be listed
    names = [p.name for p in tensors]
    choices = [dict(zip(numbers, choice)) for choice in NUMBERS]
    if not (taken := [choice for choice in choices if _takes(op, names, choice)]):
        return
    usual, other, *_ = taken * 2
    for operands in _operands(len(names)):
        yield call(op, **dict(zip(names, operands)), **usual)
    for shape, drawn in product(SHAPES[1:3], VALUES):
        yield call(op, **dict.fromkeys(names, Data(shape, values=drawn)), **other)
    if len(tensors) == 2 and tensors[1].default is None:  # both halves in one tensor
        for shape in [(74,), (3, 74), (2, 3, 74), (5, 512)]:
            yield call(op, **{names[0]: Data(shape)}, **usual)
        for flag in (p.name for p in parameters if p.default is False):
            yield call(op, **{names[0]: Data((3, 74)), flag: True}, **usual)


def _takes(op: AnyOp, names: list[str], numbers: dict[str, float]) -> bool:
    try:
        op(**{name: gg.input(name, (2,)) for name in names}, **numbers)
    except gg.Error:
        return False
    return True


def _is_number(parameter: inspect.Parameter) -> bool:
    return parameter.annotation in (float, "float") or type(parameter.default) is float


def _is_operand(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is parameter.empty:
        return parameter.default in (parameter.empty, None)
    return any(word in str(parameter.annotation) for word in ("Tensor", "Operand"))


def _operands(count: int) -> Iterator[Sequence[Any]]:
    for shape, drawn in product(SHAPES[:-1], VALUES):
        yield [Data(shape, values=drawn)] * count
    for shape in [SHAPES[-1], *EMPTY]:
        yield [Data(shape, values=values.POSITIVE)] * count
    for shape, drawn in product([(9, 37), (3, 256)], [values.EXTREME, values.SPECIAL]):
        yield [Data(shape, values=drawn)] * count
    for dtype, drawn in product(["f16", "bf16"], VALUES[:2]):
        yield [Data((3, 37), dtype, drawn)] * count
    for view in ["misaligned", "transposed", "permuted", "reversed"]:
        yield [Data(VIEWED, view=view)] * count
    if count > 1:
        rest = [Data(VIEWED)] * (count - 2)
        yield [Data(VIEWED, "f16", view="stepped"), Data(VIEWED, view="padded"), *rest]
        yield [Data(VIEWED), weights((37,), "f16"), *rest]
        for first, second in BROADCASTS:
            yield [Data(first), *[Data(second)] * (count - 1)]
        for first, second in BROADCASTS[:2]:
            yield [Data(second), *[Data(first)] * (count - 1)]


def cases() -> Iterator[Case]:
    """What a signature does not tell: types as arguments, integers, numbers and sheer size."""
    for source, target in product(dtypes.PLAIN, repeat=2):
        whole = source == "i32"
        for drawn in [values.INTEGERS] if whole else [*VALUES, values.EXTREME, values.SPECIAL]:
            yield call(gg.cast, x=Data((5, 37), source, drawn), dtype=target)
        drawn = values.INTEGERS if whole else values.LARGE
        yield call(gg.cast, x=Data(VIEWED, source, drawn, "transposed"), dtype=target)
    for source, count in product(dtypes.QUANTISED, [1, 5]):
        yield call(gg.cast, x=weights((count, 512), source), dtype="f32")
    for shape, dtype in product([VIEWED, (2, 33, 64)], ["f32", "f16", "i32"]):
        for view in views_of(shape):
            yield call(gg.cont, x=Data(shape, dtype, values.INTEGERS, view))
    for op in (gg.add, gg.sub, gg.mul, gg.div, gg.less, gg.equal):
        whole_numbers = Data((5, 37), "i32", values.INTEGERS)
        yield call(op, a=whole_numbers, b=whole_numbers)
        yield call(op, a=whole_numbers, b=7)
        yield call(op, a=whole_numbers, b=Data((5, 37)))
        yield call(op, a=Data((5, 37)), b=-2.5)
        yield call(op, a=0.75, b=Data((5, 37)))
    yield call(gg.add, a=Data((70_000, 37)), b=Data((37,)))
    yield call(gg.add, a=Data((1, 70_001)), b=Data((1, 70_001)))
