"""What the launches of both GPU backends have in common."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ggpy.fusion.registry import Kernel
from ggpy.fusion.span import Span
from ggpy.rounding import ceil_div


def gpu_kernel(launches: Callable[[Span, Any], Any], when: Any = (), **traits: Any) -> Kernel:
    """The scheduler passes the span, and the backend's `record` passes the GPU later."""
    return Kernel(lambda span: functools.partial(launches, span), when, **traits)


class RowBody(NamedTuple):
    """The code of a row program, and the threads that it needs."""

    source: str
    row_threads: int
    block_threads: int

    def blocks(self, rows: int) -> int:
        return ceil_div(rows * self.row_threads, self.block_threads)
