"""What a plan runs, and why."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ggpy.fusion.registry import Kernel
from ggpy.fusion.span import Span


class Refusal(NamedTuple):
    """A match that does not run fused."""

    pattern: str
    ops: tuple[str, ...]
    reason: str


@dataclass(eq=False)
class Step:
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
