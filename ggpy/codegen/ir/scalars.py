"""Tracing an elementwise op's formula into a program's values."""

from functools import partialmethod
from typing import Any

import numpy as np

from ggpy.codegen.ir.program import REDUCTIONS, Value
from ggpy.graph.ops.formulas import Functions

MAX_VALUES = 768


class Unsupported(Exception):
    """The span cannot be written as a program; the message says why."""


class Values:
    """A list of values without duplicates, which eliminates common subexpressions."""

    def __init__(self, most: float = MAX_VALUES) -> None:
        self._most = most
        self.list: list[Value] = []
        self._places: dict[str, int] = {}

    def add(
        self, op: str, type: str, *args: "Scalar", data: Any = None, wide: bool = False
    ) -> "Scalar":
        wide = op not in REDUCTIONS and (wide or any(arg.value.wide for arg in args))
        value = Value(op, type, tuple(arg.at for arg in args), data, wide)
        at = self._places.setdefault(repr(value), len(self.list))  # repr tells -0.0 from 0.0
        if at == len(self.list):
            if at == self._most:
                raise Unsupported(f"its program is longer than {MAX_VALUES} values")
            self.list.append(value)
        return Scalar(self, at)

    def const(self, number: float, type: str = "f32") -> "Scalar":
        with np.errstate(over="ignore"):
            data = float(np.float32(number)) if type == "f32" else int(number)
        return self.add("const", type, data=data)


class Scalar:
    """A value under construction. Its operators add more."""

    __slots__ = ("at", "value", "values")

    def __init__(self, values: Values, at: int) -> None:
        self.values = values
        self.at = at
        self.value = values.list[at]

    def like(self, other: "Scalar | float") -> "Scalar":
        return other if isinstance(other, Scalar) else self.values.const(other, self.value.type)

    def apply(self, op: str, *others: "Scalar | float", type: str | None = None) -> "Scalar":
        return self.values.add(op, type or self.value.type, self, *map(self.like, others))

    def to(self, type: str) -> "Scalar":
        return self if self.value.type == type else self.apply(f"to_{type}", type=type)

    __add__ = __radd__ = partialmethod(apply, "add")
    __sub__ = partialmethod(apply, "sub")
    __mul__ = __rmul__ = partialmethod(apply, "mul")
    __truediv__ = partialmethod(apply, "div")
    __neg__ = partialmethod(apply, "neg")
    __lt__ = partialmethod(apply, "less", type="bool")

    def __rsub__(self, other: float) -> "Scalar":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Scalar":
        return self.like(other) / self

    def __gt__(self, other: "Scalar | float") -> "Scalar":
        return self.like(other) < self


def _unary(op: str) -> "staticmethod[[Scalar], Scalar]":
    return staticmethod(lambda x: x.apply(op))


class Math(Functions):
    """The NumPy functions that a formula may use. Only these reach a renderer."""

    abs, floor, sqrt = _unary("abs"), _unary("floor"), _unary("sqrt")
    exp, log, tanh = _unary("exp"), _unary("log"), _unary("tanh")
    sin, cos = _unary("sin"), _unary("cos")

    @staticmethod
    def fmod(a: Scalar, b: Scalar) -> Scalar:
        return a.apply("fmod", b)

    @staticmethod
    def less(a: Scalar | float, b: Scalar | float) -> Scalar:
        return a < b  # type: ignore[return-value]

    @staticmethod
    def equal(a: Scalar, b: Scalar | float) -> Scalar:
        return a.apply("equal", b, type="bool")

    @staticmethod
    def where(condition: Scalar, a: Scalar | float, b: Scalar | float) -> Scalar:
        values = condition.values
        typed = next((x for x in (a, b) if isinstance(x, Scalar)), None) or values.const(a)  # type: ignore[arg-type]
        return values.add("where", typed.value.type, condition, typed.like(a), typed.like(b))
