"""What the scheduler hands to the runtime: the spans in order, and where each value is stored."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ggpy.fusion.registry import Kernel
from ggpy.fusion.span import Options, Span
from ggpy.graph.graph import Graph
from ggpy.graph.op import Kind, structural
from ggpy.graph.tensor import Tensor
from ggpy.runtime.backend import Backend

TRANSFER = structural("CPY", Kind.OTHER)
"""A copy of a value from another backend."""
STORE = structural("CPY", Kind.OTHER)
"""A copy of a state's new value into the state, at the end of a call."""


class Refusal(NamedTuple):
    """A match that does not run fused."""

    pattern: str
    ops: tuple[str, ...]
    reason: str


@dataclass(eq=False)
class ScheduledSpan:
    """One span, usually one kernel. A copy between buffers has the op CPY and no kernel."""

    backend: str
    pattern: str | None
    span: Span = field(repr=False)
    kernel: Kernel | None = field(repr=False)
    seconds: float = 0.0  # estimated
    unfused_seconds: float = 0.0
    note: str | None = None  # why it runs here, or runs at all
    detour: str | None = None  # the part of that which says why it left its backend
    refusals: list[Refusal] = field(default_factory=list, repr=False)
    form: str | None = None  # of the recurrence whose output it computes

    @property
    def ops(self) -> list[str]:
        return self.span.ops


@dataclass
class Memory:
    """A computed value lies in a state, or at an offset in the arena of its backend."""

    homes: dict[Tensor, Tensor] = field(default_factory=dict)  # whose memory a value takes over
    offsets: dict[Tensor, int] = field(default_factory=dict)
    arena_sizes: dict[Backend, int] = field(default_factory=dict)
    unchecked_steps: int = 0  # how many run before the guards are checked, and write to no state

    def home(self, tensor: Tensor) -> Tensor:
        return self.homes.get(tensor, tensor)


class Schedule(NamedTuple):
    """The result of the passes. `places` has the backend of each computed node and each state."""

    graph: Graph
    steps: list[ScheduledSpan]
    places: dict[Tensor, Backend]
    memory: Memory
    options: Options
