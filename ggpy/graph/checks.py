"""The checks that ops make on their arguments, with their messages."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ggpy.errors import ShapeError
from ggpy.graph.layout import Shape
from ggpy.graph.leaves import as_tensor, const
from ggpy.graph.tensor import Operand, Tensor


def number(who: str, name: str, value: Any, least: float = -math.inf) -> float:
    if not isinstance(value, int | float | np.integer | np.floating) or not value >= least:
        wanted = "a number" if least == -math.inf else f"a number of at least {least:g}"
        raise ShapeError(f"{who}: {name} must be {wanted}; got {value!r}")
    return float(value)


def integer(who: str, name: str, value: Any, least: int, most: float = math.inf) -> int:
    if not isinstance(value, int | np.integer) or not least <= value <= most:
        wanted = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ShapeError(f"{who}: {name} must be an integer {wanted}; got {value!r}")
    return int(value)


def choice(who: str, name: str, value: Any, choices: Mapping[Any, str]) -> str:
    if not isinstance(value, str | int | np.integer) or value not in choices:
        names = ", ".join(map(repr, dict.fromkeys(choices.values())))
        raise ShapeError(f"{who}: {name} must be one of {names}; got {value!r}")
    return choices[value]


def numbered(names: Sequence[str]) -> dict[Any, str]:
    """Choices that go by their names, or by their numbers in one of ggml's enums."""
    return {key: name for at, name in enumerate(names) for key in (name, at)}


def ranked(who: str, name: str, value: Operand, least: int = 1) -> Tensor:
    tensor = as_tensor(who, value)
    if tensor.ndim < least:
        axes = "an axis" if least == 1 else f"{least} axes"
        raise ShapeError(f"{who}: {name} needs at least {axes}; its shape is {tensor.shape}")
    return tensor


def laid_out(who: str, name: str, value: Operand, axes: str) -> Tensor:
    """A tensor with exactly the axes that `axes` lists."""
    tensor = as_tensor(who, value)
    if tensor.ndim != len(axes.split(",")):
        raise ShapeError(f"{who}: {name} must be [{axes}]; its shape is {tensor.shape}")
    return tensor


def shaped(who: str, name: str, value: Operand, shape: Shape) -> Tensor:
    tensor = as_tensor(who, value)
    if tensor.shape != shape:
        raise ShapeError(f"{who}: {name} must have the shape {shape}; it has {tensor.shape}")
    return tensor


def indices(who: str, name: str, value: Operand, shape: Shape | None = None) -> Tensor:
    tensor = const(value) if isinstance(value, list | tuple | int) else as_tensor(who, value)
    if tensor.dtype != "i32":
        raise ShapeError(f"{who}: {name} must be i32; it is {tensor.dtype}")
    return tensor if shape is None else shaped(who, name, tensor, shape)


def pool(who: str, state: Operand, shape: Shape, slots: Tensor | None) -> Tensor:
    """A state with a row for each sequence, or with at least as many if there are slots."""
    tensor = ranked(who, "state", state)
    rows = shape[0] if slots is None else max(tensor.shape[0], shape[0])
    return shaped(who, "state", tensor, (rows, *shape[1:]))


def per_sequence(who: str, sequences: int, **given: Tensor | None) -> dict[str, Tensor]:
    """Those of `slots=` and `lengths=` that were given, checked."""
    return {
        name: indices(who, name, value, (sequences,))
        for name, value in given.items()
        if value is not None
    }
