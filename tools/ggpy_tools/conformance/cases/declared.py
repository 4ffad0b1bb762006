"""The cases of an op that has none listed, from its signature and its shape rule."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product
from typing import Any

import ggpy as gg
from ggpy.graph.op import AnyOp
from ggpy_tools.conformance import values
from ggpy_tools.conformance.case import Case, call
from ggpy_tools.conformance.cases.elementwise import NUMBERS, is_number, is_operand
from ggpy_tools.conformance.operands import Data, views_of
from ggpy_tools.conformance.sizes.inferred import with_indices

SHAPES = [(3, 37), (37,), (5, 37), (3,), (37, 5), (37, 37), (2, 3, 37), (2, 3, 5, 37)]
MOST_TRIES = 5000
VALUES = [values.POSITIVE, values.TINY, values.TIES, values.LATE_OUTLIERS]


def cases_of(op: AnyOp) -> Iterator[Case]:
    """The first arguments that the op takes, and then each of them changed."""
    if (seed := next(filter(None, map(_if_taken, islice(_guesses(op), MOST_TRIES))), None)) is None:
        return
    yield seed
    changes: list[dict[str, Any]] = []
    for name, x in seed.operands.items():
        changes += [{name: replace(x, view=view)} for view in views_of(x.shape)]
        if x.dtype == "f32":
            changes += [{name: replace(x, values=drawn)} for drawn in VALUES]
            changes += [{name: replace(x, dtype=dtype)} for dtype in ("f16", "bf16")]
    for parameter in inspect.signature(op.build).parameters.values():
        changes += [{parameter.name: x} for x in _other_values(parameter)]
    yield from filter(None, (_if_taken(seed.changed(**change)) for change in changes))


def _other_values(parameter: inspect.Parameter) -> list[Any]:
    if is_number(parameter):
        return [numbers[0] for numbers in NUMBERS]
    if parameter.annotation in (bool, "bool") or type(parameter.default) is bool:
        return [False, True]
    is_integer = parameter.annotation in (int, "int") or type(parameter.default) is int
    return [2, 1, 3, 0, -1] if is_integer else []


def _guesses(op: AnyOp) -> Iterator[Case]:
    """Operands that are all alike come first, and then floats before integers."""
    parameters = inspect.signature(op.build).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    tensors = [p.name for p in required if is_operand(p)]
    others = {p.name: _other_values(p) for p in required if p.name not in tensors}
    if not tensors or not all(others.values()):
        return
    numbers = {name: choices[0] for name, choices in others.items()}
    floats = [Data(shape) for shape in SHAPES]
    either = floats + [Data(shape, "i32", values.below(3)) for shape in [(7,), *SHAPES]]
    for x in floats:
        yield call(op, **dict.fromkeys(tensors, x), **numbers)
    for operands in product(either, repeat=len(tensors)):
        yield call(op, **dict(zip(tensors, operands)), **numbers)


def _if_taken(case: Case) -> Case | None:
    with contextlib.suppress(gg.Error):
        case.build()
        return with_indices(case)
    return None
