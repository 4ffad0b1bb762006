"""The faults that are written for particular ops, in `ops/`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import ggpy as gg
from ggpy.graph.op import AnyOp
from ggpy_tools.conformance.mutants.mutant import Hint, Launch, Mutant

Run = Callable[[Launch], Any]

LISTED: dict[str, list[Mutant]] = defaultdict(list)
"""By the op's name."""


def fault(
    ops: AnyOp | tuple[AnyOp, ...],
    words: str,
    when: Callable[[gg.Tensor], Any] = lambda node: True,
    kind: str = "near miss",
    types: dict[str, str] | None = None,
    **sizes: int,
) -> Callable[[Run], Run]:
    """List a mutant. `types` and `sizes` are what the op's specimen needs for it to show."""

    def enter(run: Run) -> Run:
        for op in ops if isinstance(ops, tuple) else [ops]:
            LISTED[op.name].append(Mutant(kind, words, run, when, Hint(sizes, types or {})))
        return run

    return enter


def has(*names: str) -> Callable[[gg.Tensor], bool]:
    """A condition: that the node has these optional operands."""
    return lambda node: set(names) <= node.operands.keys()
