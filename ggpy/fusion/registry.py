"""A backend's table of what it can do: the ops it runs, and the patterns it fuses."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from ggpy.errors import Error
from ggpy.fusion.pattern import Pattern
from ggpy.fusion.span import Span
from ggpy.graph.op import AnyOp

Condition = Callable[[Span], str | None]
"""Returns the reason why a kernel does not take a span, or None if it does."""

Thresholds = Mapping[str, Sequence[int]]

Build = TypeVar("Build", bound=Callable[[Span], Any])


@dataclass(frozen=True)
class Kernel:
    """`build` turns a span into a launch, for the backend's `record` to run.

    A `general` kernel works from the span's nodes, whatever they are. It can therefore serve any
    pattern, with views between the ops and several outputs. Any other kernel gets exactly its
    template, with the operands in `span.binding`. `cost` replaces the scheduler's estimate, in
    seconds; it may see spans that the conditions refuse.

    `form` names the kernel's way of running a recurrence, such as "chunked". The forms of an op
    compete with each other and with its alternative in plain ops, and `ggpy tune` measures them.
    The choice is made for the op alone, and a fused kernel then uses the same form.

    `thresholds` are the sizes at which it changes its path, by axis: `{"rows": [4], "k": [4096]}`.
    The conformance suite tests it at each, and on both sides.
    """

    build: Callable[[Span], Any]
    when: tuple[Condition, ...] = ()
    general: bool = False
    cost: Callable[[Span], float] | None = None
    form: str | None = None
    thresholds: Thresholds = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        def are_sizes(sizes: Any) -> bool:
            return isinstance(sizes, Sequence) and all(type(x) is int and x > 0 for x in sizes)

        given = self.thresholds
        if not isinstance(given, Mapping) or not all(map(are_sizes, given.values())):
            raise Error(f'thresholds must list sizes by axis, as in {{"rows": [4]}}; got {given!r}')

    def refusal(self, span: Span) -> str | None:
        return next(filter(None, (condition(span) for condition in self.when)), None)


class Registry:
    """Of several kernels that take a span the cheapest runs, and of equals the first declared."""

    def __init__(self) -> None:
        self.ops: dict[AnyOp, list[Kernel]] = {}
        self.patterns: dict[Pattern, list[Kernel]] = {}

    def runs(
        self,
        *ops: AnyOp,
        kernel: Kernel | Callable[[Span], Any] | None = None,
        when: Condition | Iterable[Condition] = (),
        cost: Callable[[Span], float] | None = None,
        thresholds: Thresholds | None = None,
    ) -> Callable[[Build], Build]:
        """Declare ops: with `kernel=`, or as the decorator of their kernel."""
        return _declare(self.ops, ops, kernel, when, cost, thresholds)

    def fuses(
        self,
        *patterns: Pattern,
        kernel: Kernel | Callable[[Span], Any] | None = None,
        when: Condition | Iterable[Condition] = (),
        cost: Callable[[Span], float] | None = None,
        thresholds: Thresholds | None = None,
    ) -> Callable[[Build], Build]:
        """Declare patterns: with `kernel=`, or as the decorator of their kernel."""
        return _declare(self.patterns, patterns, kernel, when, cost, thresholds)

    def forms(self) -> set[str]:
        return {kernel.form for kernels in self.ops.values() for kernel in kernels if kernel.form}

    def generators(self) -> list[Kernel]:
        """The kernels that can serve a pattern which was never declared here."""
        declared = (kernel for kernels in self.patterns.values() for kernel in kernels)
        return list(dict.fromkeys(kernel for kernel in declared if kernel.general))


def _declare(
    table: dict[Any, list[Kernel]],
    subjects: Iterable[Any],
    kernel: Kernel | Callable[[Span], Any] | None,
    when: Condition | Iterable[Condition],
    cost: Callable[[Span], float] | None,
    thresholds: Thresholds | None,
) -> Callable[[Any], Any]:
    conditions = (when,) if callable(when) else tuple(when)

    def enter(given: Any) -> Any:
        entry = given if isinstance(given, Kernel) else Kernel(given)
        entry = replace(entry, when=conditions + entry.when, cost=cost or entry.cost)
        entry = replace(entry, thresholds=thresholds or entry.thresholds)
        for subject in subjects:
            table.setdefault(subject, []).append(entry)
        return given

    if kernel is not None:
        enter(kernel)
    return enter
