"""Index arithmetic that simplifies as it is built, so that a view costs a kernel nothing."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ggpy.graph.dims import (
    common_factor,
    is_fixed,
    larger,
    lower,
    shared_factor,
    smaller,
    surely_below,
    upper,
    whole_part,
)
from ggpy.graph.layout import Layout, Shape


class Atom(NamedTuple):
    """An integer from 0 to `high`: "row", "col", "div", "mod", "clamp" or "lookup"."""

    kind: str
    high: int
    wide: bool  # whether it varies along the row
    argument: Any = None
    divisor: int = 0


class Index:
    """`constant + sum(atom * factor)`."""

    __slots__ = ("_key", "constant", "terms")

    def __init__(self, constant: int = 0, terms: dict[Atom, int] | None = None) -> None:
        self.constant = constant
        self.terms = {
            atom: factor for atom, factor in (terms or {}).items() if factor and atom.high
        }
        self._key = (constant, frozenset(self.terms.items()))

    @staticmethod
    def of(atom: Atom) -> "Index":
        return Index(0, {atom: 1})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def wide(self) -> bool:
        return any(atom.wide for atom in self.terms)

    @property
    def low(self) -> int:
        return self.constant + sum(smaller(atom.high * f, 0) for atom, f in self.terms.items())

    @property
    def high(self) -> int:
        return self.constant + sum(larger(atom.high * f, 0) for atom, f in self.terms.items())

    def multiple_of(self, most: int) -> int:
        """The largest divisor of `most` that always divides this index."""
        return math.gcd(most, *map(common_factor, (self.constant, *self.terms.values())))

    def split(self) -> tuple["Index", "Index"]:
        """The part that is the same along a row, and the part that varies."""
        uniform = {atom: factor for atom, factor in self.terms.items() if not atom.wide}
        wide = {atom: factor for atom, factor in self.terms.items() if atom.wide}
        return Index(self.constant, uniform), Index(0, wide)

    def __add__(self, other: "Index | int") -> "Index":
        if not isinstance(other, Index):
            return Index(self.constant + other, self.terms)
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor
        return _rejoined(self.constant + other.constant, terms)

    def __mul__(self, factor: int) -> "Index":
        return Index(self.constant * factor, {atom: f * factor for atom, f in self.terms.items()})

    def __floordiv__(self, divisor: int) -> "Index":
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> "Index":
        return divmod(self, divisor)[1]

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        """The index must not be negative, though its terms may be."""
        quotient, rest = self._multiples(divisor)
        if lower(rest.low) < 0:
            quotient, rest = Index(), self
        elif rest.is_below(divisor):
            return quotient, rest
        units = dict.fromkeys(shared_factor(divisor, f) for f in rest.terms.values())
        for unit in sorted(units, key=upper, reverse=True):
            coarse, fine = rest._multiples(unit)
            if unit not in (1, divisor) and fine.is_below(unit):
                more, remainder = divmod(coarse, divisor // unit)
                return quotient + more, remainder * unit + fine
        more = Index.of(Atom("div", rest.high // divisor, rest.wide, rest, divisor))
        return quotient + more, Index.of(Atom("mod", divisor - 1, rest.wide, rest, divisor))

    def _multiples(self, unit: int) -> tuple["Index", "Index"]:
        """(a, b) such that this is `a * unit + b`."""
        whole = {atom: f // unit for atom, f in self.terms.items() if f % unit == 0}
        rest = {atom: f for atom, f in self.terms.items() if f % unit}
        times = self.constant // unit
        if not is_fixed(self.constant, unit) and self.constant % unit:
            times = whole_part(self.constant, unit)
        return Index(times, whole), Index(self.constant - times * unit, rest)

    def is_below(self, stop: int) -> bool:
        """Whether it is always from 0 to below `stop`."""
        return lower(self.low) >= 0 and surely_below(self.high, stop)

    def clamped(self, high: int) -> "Index":
        if self.is_below(high + 1):
            return self
        return Index.of(Atom("clamp", larger(high, 0), self.wide, self))


def _rejoined(constant: int, terms: dict[Atom, int]) -> Index:
    """The sum, with `x // n * n + x % n` put back together as `x`."""
    for atom, factor in terms.items():
        if atom.kind == "mod":
            whole, divisor = atom.argument, atom.divisor
            partner = atom._replace(kind="div", high=whole.high // divisor)
            if factor and terms.get(partner) == factor * divisor:
                return Index(constant, terms | {atom: 0, partner: 0}) + whole * factor
    return Index(constant, terms)


def coordinates(flat: Index, shape: Shape) -> list[Index]:
    found = []
    for size in reversed(shape[1:]):
        flat, coordinate = divmod(flat, size)
        found.append(coordinate)
    return [flat, *reversed(found)] if shape else []


def weighted(indices: Sequence[Index], strides: Sequence[int], offset: int = 0) -> Index:
    total = Index(offset)
    for index, stride in zip(indices, strides):
        total += index * stride
    return total


def through(layout: Layout, flat: Index) -> Index:
    """Where a view's element `flat` lies in its base."""
    runs = layout.runs
    places = coordinates(flat, tuple(size for size, _ in runs))
    return weighted(places, [stride for _, stride in runs], layout.offset)
