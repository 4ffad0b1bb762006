"""Cases whose sizes are dims: one plan, called at several sizes."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import ggpy as gg
from ggpy.graph.dims import Sizes, is_fixed
from ggpy.graph.dtypes import QUANTISED
from ggpy_tools.conformance.case import Case, Graph
from ggpy_tools.conformance.operands import Data
from ggpy_tools.conformance.sizes.family import MOST_WORK, Family, work_of
from ggpy_tools.conformance.sizes.inferred import usual_sizes
from ggpy_tools.conformance.standins import matches

GROUPS = (
    ("tokens", "sequences", "keys", "pool", "rows", "batch"),
    ("width", "rows"),
    ("outputs", "k", "rows"),
)
"""The axes that are dims together. The first of a group that a family has is the long one."""
LONG = (33, 1, 130, 2, 64, 9, 33, 33)
"""A size that comes again may be replayed another way, as from a CUDA graph."""
SHORT = (2, 1, 3, 5, 1, 4, 2, 2)
AMPLE = {"keys": (70, 1, 300, 2, 64, 257, 70, 70), "pool": (6, 5, 9, 5, 5, 7, 6, 6)}
MOST_FAMILIES = 5
STRIDE = 2
"""Some families take another variant at every other size."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DimsCase(Case):
    """Its operands' shapes hold dims. Each of `calls` is the same case with fixed shapes."""

    dims: Mapping[str, int]
    calls: Sequence[tuple[Mapping[str, int], Case]]

    def over(self, leaves: Mapping[str, gg.Tensor]) -> Graph:
        """An input for each dim gives it even where no operand's shape does."""
        graph = super().over(leaves)
        markers = [gg.input(f"dim {name}", (dim,)) for name, dim in self.dims.items()]
        return graph._replace(outputs=[*graph.outputs, *markers])


def with_dims(families: Sequence[Family]) -> Iterator[DimsCase]:
    """A few of an op's families, from all over their list, with each group of their axes."""
    for family in families[:: -(-len(families) // MOST_FAMILIES) or 1]:
        for leading, *others in (list(group) for group in GROUPS):
            names = [x for x in (leading, *others) if x in family.axes]
            is_outer = leading == GROUPS[0][0]
            if not is_outer and names[:1] != [leading]:
                continue
            # An op may refuse a dim on some axes, as top_k does on rows shorter than k.
            found = (_case(family, names[:count]) for count in range(len(names), 0, -1))
            if case := next(filter(None, found), None):
                yield case


def _case(family: Family, names: Sequence[str]) -> DimsCase | None:
    counts = {x: AMPLE.get(x, SHORT if at else LONG) for at, x in enumerate(names)}
    calls = []
    for own in zip(*counts.values()):
        with contextlib.suppress(gg.Error):
            case = _made(family, dict(zip(names, own)))
            if work_of(case) < MOST_WORK / 10 and (not case.pattern or matches(case)):
                calls.append((dict(zip(names, own)), case))
    if not calls:
        return None
    (start, first), dims = calls[0], {x: gg.dim(x, max(counts[x])) for x in names}
    with contextlib.suppress(gg.Error):
        moved = {x: _made(family, start | {x: start[x] + STRIDE}).arguments for x in names}
        arguments = {
            key: _fitted(x, {dims[n] - start[n]: moved[n].get(key) for n in names})
            for key, x in first.arguments.items()
        }
        alike = [
            x for x in calls if (x[1].function, x[1].precision) == (first.function, first.precision)
        ]
        calls = [x for x in alike if _fits(arguments, Sizes(x[0]), x[1])]
        arguments = {key: _as_input(key, x, calls) for key, x in arguments.items()}
        roles = {key: x.role for key, x in arguments.items() if isinstance(x, Data)}
        calls = [(sizes, _with_roles(case, roles)) for sizes, case in calls]
        given = {x.name: getattr(first, x.name) for x in fields(Case) if x.name != "arguments"}
        case = DimsCase(**given, arguments=arguments, dims=dims, calls=calls)
        if len(calls) >= len(LONG) / 2 and not is_fixed(*_numbers(arguments)):
            case.build()
            return case
    return None


def _made(family: Family, counts: Mapping[str, int]) -> Case:
    grown = {name: count * family.axes[name].step for name, count in counts.items()}
    return family.make(**usual_sizes(family) | grown)


def _fitted(value: Any, moved: Mapping[int, Any]) -> Any:
    """An argument as a linear function of the dims, from what it becomes as each grows."""
    if isinstance(value, Data) and all(isinstance(x, Data) for x in moved.values()):
        return replace(value, shape=_fitted(value.shape, {k: x.shape for k, x in moved.items()}))
    if type(value) is slice and all(type(x) is slice for x in moved.values()):
        return slice(*_fitted(_ends(value), {k: _ends(x) for k, x in moved.items()}))
    if type(value) is int and all(type(x) is int for x in moved.values()):
        return value + sum(gap * ((x - value) // STRIDE) for gap, x in moved.items())
    if type(value) is tuple and all(
        type(x) is tuple and len(x) == len(value) for x in moved.values()
    ):
        return tuple(_fitted(y, {k: x[at] for k, x in moved.items()}) for at, y in enumerate(value))
    return value


def _ends(x: slice) -> tuple[Any, ...]:
    return x.start, x.stop, x.step


def _fits(arguments: Mapping[str, Any], sizes: Sizes, case: Case) -> bool:
    def traits(x: Any) -> Any:
        if type(x) in (tuple, slice):
            return tuple(map(traits, x if type(x) is tuple else _ends(x)))
        return (traits(x.shape), x.dtype, x.view) if isinstance(x, Data) else sizes(x)

    return {k: traits(x) for k, x in arguments.items()} == {
        k: traits(x) for k, x in case.arguments.items()
    }


def _as_input(key: str, x: Any, calls: Sequence[tuple[Any, Case]]) -> Any:
    """A const or a state cannot follow the sizes, in its shape or in its values."""
    if not isinstance(x, Data) or x.role == "input":
        return x
    if is_fixed(*x.shape) and len({case.operands[key].values.name for _, case in calls}) == 1:
        return x
    if x.dtype in QUANTISED:
        raise gg.ShapeError("an input cannot be quantised")
    return replace(x, role="input")


def _with_roles(case: Case, roles: Mapping[str, str]) -> Case:
    return case.changed(**{key: replace(x, role=roles[key]) for key, x in case.operands.items()})


def _numbers(arguments: Mapping[str, Any]) -> Iterator[Any]:
    for x in arguments.values():
        yield from x.shape if isinstance(x, Data) else x if type(x) is tuple else (x,)
