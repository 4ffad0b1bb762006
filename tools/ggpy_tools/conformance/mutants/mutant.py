"""A mutant, which is a reference kernel with one fault, and the launch that it is given."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

import ggpy as gg
from ggpy.graph import dtypes
from ggpy.graph.ops.recurrence import new_state
from ggpy.graph.tensor import INPUT
from ggpy.schedule.place import unit_of
from ggpy_numpy.interpreter import Evaluation

Outputs = list[np.ndarray]

_NAMES = {
    "ARANGE": ("start", "step"),
    "FILL": ("value", "x"),
    "IM2COL": ("x", "kernel"),
}
"""The ops whose nodes do not hold their operands in the order of their arguments."""


def operands_of(node: gg.Tensor) -> dict[str, gg.Tensor]:
    """A node's inputs, by the names of the op's arguments."""
    names = node.params.get("roles") or _NAMES.get(node.op.name)
    return dict(zip(names or inspect.signature(node.op.build).parameters, node.inputs))


@dataclass(eq=False)
class Launch:
    """One run of a kernel: its node, and the whole array under each of the node's inputs."""

    node: gg.Tensor
    bases: Sequence[np.ndarray]
    exact: bool = True
    previous: "Launch | None" = None  # in the plan's call before this one

    @cached_property
    def operands(self) -> dict[str, np.ndarray]:
        named = operands_of(self.node).items()
        return {name: x.layout.of(base) for (name, x), base in zip(named, self.bases)}

    @property
    def first(self) -> np.ndarray:
        """The first operand, in float64."""
        return next(iter(self.operands.values())).astype(np.float64)

    @property
    def params(self) -> Mapping[str, Any]:
        return self.node.params

    @cached_property
    def _right(self) -> Outputs:
        return self.reference()

    def share(self, earlier: Iterable["Launch"]) -> None:
        """Take the right outputs from an equal launch, if there was one."""
        for other in earlier:
            if other._signature == self._signature and all(
                a.tobytes() == b.tobytes() for a, b in zip(self.bases, other.bases)
            ):
                self._right = other._right

    @property
    def _signature(self) -> Hashable:
        return gg.Span((self.node,), ()).signature

    def right(self) -> Outputs:
        """A copy of the right outputs, to spoil."""
        return [np.array(x) for x in self._right]

    def reference(self, shape: tuple[int, ...] | None = None, **changes: Any) -> Outputs:
        """The outputs with some operands or parameters changed. An operand of None is left out."""
        operands = {name: changes.pop(name, x) for name, x in self.operands.items()}
        operands = {name: x for name, x in operands.items() if x is not None}
        params = {**self.params, **changes}
        if "roles" in params:
            params["roles"] = tuple(operands)
        values = {gg.Tensor(INPUT, x.shape, "f32"): x for x in operands.values()}
        node = gg.Tensor(self.node.op, shape or self.node.shape, self.node.dtype, *values, **params)
        nodes = [node, new_state(node)] if len(unit_of(self.node)) > 1 else [node]
        evaluation = Evaluation(values)
        for each in nodes:
            evaluation.compute(each)
        return [evaluation[each] for each in nodes]

    def stored(self, outputs: Outputs | np.ndarray) -> Outputs:
        """Outputs as their buffers would hold them."""
        listed = outputs if isinstance(outputs, list) else [outputs]
        return [
            np.broadcast_to(values, node.shape).astype(dtypes.numpy_type(node.dtype))
            for values, node in zip(listed, unit_of(self.node), strict=True)
        ]


@dataclass(frozen=True)
class Hint:
    """What a specimen needs for a fault to show: sizes by their names, and operands by theirs."""

    sizes: Mapping[str, int] = field(default_factory=dict)
    types: Mapping[str, str] = field(default_factory=dict)
    views: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Mutant:
    """`run` gives the wrong outputs, for the nodes that `applies` takes."""

    kind: str
    fault: str
    run: Callable[[Launch], Outputs | np.ndarray]
    applies: Callable[[gg.Tensor], Any] = lambda node: True
    hint: Hint = field(default_factory=Hint)
    stray: str | None = None  # it also writes "after" its output, or into its "input"


def along(axis: int, part: slice | int) -> tuple[Any, ...]:
    """The index of a part of an axis, which is counted from the end."""
    return (..., part, *[slice(None)] * (-1 - axis))


def extent(x: gg.Tensor | None, axis: int) -> int:
    """The size of an axis, or 0 where the operand or the axis is absent."""
    return x.shape[axis] if x is not None and x.ndim >= -axis else 0


def through(dtype: str, x: np.ndarray) -> np.ndarray:
    """Values that have been held in a narrower type."""
    return x.astype(dtypes.numpy_type(dtype)).astype(np.float64)
