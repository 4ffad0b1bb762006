"""Launch records: the kernel calls of a span, each over work items that threads share."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ggpy import Span, Tensor
from ggpy_cpu.runtime.compiler import Native
from ggpy_cpu.target import Target


class Workspace(NamedTuple):
    """A place in the memory through which a launch's stages hand values on."""

    offset: int


Fields = Mapping[str, float | Tensor | Workspace]
"""A tensor stands for the address of its buffer, and a float for its 64 bits."""


class Call(NamedTuple):
    """No item reads what another writes, and none depends on which thread it falls to."""

    kernel: Native
    fields: Fields
    items: int
    work: int  # roughly, in operations on single values


class Launch(NamedTuple):
    """The calls of one stage are independent of each other."""

    stages: Sequence[Sequence[Call]]
    workspace_bytes: int = 0


Launcher = Callable[[Span, Target], Launch]
