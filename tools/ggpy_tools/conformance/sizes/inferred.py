"""Families that are inferred from one case: its sizes that are equal belong to one axis."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ggpy as gg
from ggpy.graph import dtypes
from ggpy.graph.layout import Shape
from ggpy.graph.walk import topological
from ggpy_tools.conformance import values
from ggpy_tools.conformance.case import Case
from ggpy_tools.conformance.operands import Data
from ggpy_tools.conformance.sizes.axis import HIDDEN, VOCABULARIES, Axis
from ggpy_tools.conformance.sizes.family import Family, Sizes

NAMES = ("width", "rows", "batch", "outer")
"""The axes of a case's largest operand, from the last."""
SPARSE = 16
"""An `every` that leaves one size of each class."""


def with_indices(case: Case) -> Case:
    """Let each i32 operand hold what its op allows."""
    whole = {name: x for name, x in case.operands.items() if x.dtype == "i32"}
    if not whole:
        return case
    for node in topological(case.build().results):
        for limit in node.op.limits(node):
            name = limit.values.base.name
            if limit.fault is None and name in whole:
                if limit.distinct and whole[name].shape[-1:] > (limit.stop,):
                    raise gg.Error(f"{limit.what}: there are too few to be distinct")
                allowed = (values.distinct if limit.distinct else values.below)(limit.stop)
                whole[name] = replace(whole[name], values=allowed)
    return case.changed(**whole)


def resizing(seed: Case, turn: int = 0, also: Sequence[Sizes] = (), /, **axes: Axis) -> Family:
    """Each axis is found in the seed's shapes by its usual size.

    An axis whose usual size is 1 is not there yet: it goes before the others in the operands of
    the highest rank, while it is longer than 1.
    """
    names = {axis.usual_in(0): name for name, axis in axes.items() if axis.usual != 1}
    added = [name for name, axis in reversed(axes.items()) if axis.usual == 1]
    rank = max((len(x.shape) for x in seed.operands.values()), default=0)

    def make(**sizes: int) -> Case:
        leading = [sizes[name] for name in added]
        while leading[:1] == [1]:
            del leading[0]
        # What lies between a long axis and the rows must not be merged away.
        leading[1:] = [max(size, 2) for size in leading[1:]]

        def resized(shape: Shape) -> Shape:
            return tuple(sizes[names[size]] if size in names else size for size in shape)

        def changed(x: Any) -> Any:
            if isinstance(x, Data):
                return replace(x, shape=(*leading * (len(x.shape) == rank), *resized(x.shape)))
            return resized(x) if _is_shape(x) else x

        return with_indices(seed.changed(**{k: changed(x) for k, x in seed.arguments.items()}))

    return Family(seed.subject, make, axes, turn, also)


def _is_shape(argument: Any) -> bool:
    return isinstance(argument, tuple) and all(type(size) is int for size in argument)


def inferred(seed: Case, every: int = 4, turn: int = 0, batches: bool = True) -> Family:
    """The family of any case. With `batches`, it gains leading axes, if its op takes them."""
    axes = dict(_axes(seed, every))
    plain = resizing(seed, turn, (), **axes)
    missing = {name: Axis(1, SPARSE) for name in NAMES[1:] if name not in axes}
    if not batches or not axes or not missing:
        return plain
    batched = resizing(seed, turn, (), **axes, **missing)
    with contextlib.suppress(gg.Error):
        batched.make(**{**usual_sizes(batched), **dict.fromkeys(missing, 2)}).build()
        return batched
    return plain


def usual_sizes(family: Family) -> dict[str, int]:
    return {name: axis.usual_in(0) for name, axis in family.axes.items()}


def _axes(seed: Case, every: int) -> Iterator[tuple[str, Axis]]:
    shapes: Mapping[str, Shape] = {name: x.shape for name, x in seed.operands.items()}
    shapes = shapes or {name: x for name, x in seed.arguments.items() if _is_shape(x)}
    blocks = [
        (x.shape[-1], dtypes.BLOCKS[x.dtype].values) for x in seed.operands.values() if x.shape
    ]
    seen = {0, 1}
    for at, (operand, shape) in enumerate(sorted(shapes.items(), key=lambda x: -len(x[1]))):
        for place, size in enumerate(reversed(shape)):
            if size in seen:
                continue
            seen.add(size)
            name = NAMES[place] if not at and place < len(NAMES) else f"{operand}_{place + 1}"
            step = max((block for width, block in blocks if width == size), default=1)
            models = HIDDEN + VOCABULARIES if name == "width" else ()
            yield name, Axis(size, every if name in NAMES[:2] else SPARSE, step, models=models)
