"""What the scheduler hands to the runtime: the spans in order, and where each value is stored."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ggpy.fusion.registry import Kernel
from ggpy.fusion.span import Options, Span
from ggpy.graph.dims import Sizes
from ggpy.graph.graph import Graph
from ggpy.graph.op import Kind, structural
from ggpy.graph.tensor import Tensor
from ggpy.runtime import cost
from ggpy.runtime.backend import Backend, Rates

TRANSFER = structural("CPY", Kind.OTHER)
"""A copy of a value from another backend."""
UPLOAD = structural("CPY", Kind.OTHER)
"""A copy of a weight that streams from its host. Spans on the copy's backend read it from there."""
STORE = structural("CPY", Kind.OTHER)
"""A copy of a state's new value into the state, at the end of a call."""


class Refusal(NamedTuple):
    """A match that does not run fused."""

    pattern: str
    ops: tuple[str, ...]
    reason: str
    is_loss: bool  # it would have saved time, and no other span has all of its nodes


@dataclass(eq=False)
class ScheduledSpan:
    """An entry of `plan.steps`: a span with its backend, its kernel and the reasons for both.

    A copy between buffers has the op CPY and no kernel.
    """

    backend: str
    pattern: str | None
    span: Span = field(repr=False)
    kernel: Kernel | None = field(repr=False)
    seconds: float = 0.0  # estimated
    unfused_seconds: float = 0.0
    note: str | None = None  # why it runs here, or runs at all
    detour: str | None = None  # why it fell back to another backend, if it did
    refusals: list[Refusal] = field(default_factory=list, repr=False)
    form: str | None = None  # of the recurrence whose output it computes
    unsized: Span | None = field(default=None, repr=False)  # if `span` is this at some sizes

    @property
    def ops(self) -> list[str]:
        return self.span.ops

    @property
    def wired(self) -> Span:
        """The span whose inputs are other spans' outputs. A span at some sizes has stand-ins."""
        return self.unsized or self.span

    def at(self, sizes: Sizes, rates: Rates) -> "ScheduledSpan":
        if not self.span.has_dims:
            return self
        span = self.span.at(sizes)
        share = cost.seconds(span, None, rates) / cost.seconds(self.span, None, rates)
        seconds, unfused = self.seconds * share, self.unfused_seconds * share
        return replace(self, span=span, seconds=seconds, unfused_seconds=unfused, unsized=self.span)


@dataclass
class Memory:
    """Each computed value is stored in a state, or at an offset in its backend's arena."""

    owners: dict[Tensor, Tensor] = field(default_factory=dict)  # for a value computed in place
    offsets: dict[Tensor, int] = field(default_factory=dict)
    uploads: dict[Tensor, Tensor] = field(default_factory=dict)  # for a weight that streams
    arena_sizes: dict[Backend, int] = field(default_factory=dict)
    unchecked_spans: int = 0  # how many run before `Graph.guards` are checked; none writes a state

    def owner(self, tensor: Tensor) -> Tensor:
        """The tensor whose buffer this one uses."""
        return self.owners.get(tensor, tensor)


class Schedule(NamedTuple):
    """The result of the passes. `places` has the backend of each computed node and each state, and
    the host of each weight that streams."""

    graph: Graph
    spans: list[ScheduledSpan]
    places: dict[Tensor, Backend]
    memory: Memory
    options: Options
    is_from_disk: bool = False  # then some process has compiled its kernels before

    def at(self, sizes: Sizes) -> list[ScheduledSpan]:
        """The spans with the shapes and the estimates of these sizes."""
        return [x.at(sizes, self.places[x.span.node].rates) for x in self.spans]
