"""Which way an op runs: the cheapest of its backend's kernels and its own alternative."""

from collections.abc import Hashable
from typing import NamedTuple

from ggpy.fusion.registry import Kernel
from ggpy.fusion.span import Span
from ggpy.graph.op import Kind
from ggpy.runtime import cost, tuning
from ggpy.runtime.backend import Backend, Rates

DECOMPOSED = "decomposed"
"""The form of an op's alternative: the same result in plain ops."""
FORMS = ("recurrent", "chunked", DECOMPOSED)
"""A backend may name others."""

MARGIN = 1.03
"""How much quicker a later form must be, so that noise in the measurements chooses nothing."""


class Way(NamedTuple):
    form: str | None
    kernel: Kernel | None  # None for the alternative
    seconds: float
    measured: bool = False


class Choice(NamedTuple):
    way: Way
    reason: str | None = None  # given where forms were in question


class Forms:
    """The choices of one compile. Repeated layers are priced once."""

    def __init__(self) -> None:
        self._tunings: dict[Backend, tuning.Tuning] = {}
        self._choices: dict[Hashable, list[Choice] | str] = {}

    def rates(self, backend: Backend) -> Rates:
        return self._tuning(backend).rates

    def _tuning(self, backend: Backend) -> tuning.Tuning:
        if backend not in self._tunings:
            self._tunings[backend] = tuning.load(backend)
        return self._tunings[backend]

    def choices(self, span: Span, backend: Backend) -> list[Choice] | str:
        """The ways to run an unfused span, best first, or the reason why there is none."""
        key = (backend, span.signature)
        if (choices := self._choices.get(key)) is None:
            choices = self._choices[key] = self._ranked(span, backend)
        return choices

    def _ranked(self, span: Span, backend: Backend) -> list[Choice] | str:
        ways, refusals = estimates(span, backend, self.rates(backend))
        if not ways:
            return [*refusals.values()][-1] if refusals else f"no kernel for {span.node.op.name}"
        if len(ways) == 1 and ways[0].form is None:
            return [Choice(ways[0])]
        ways = [self._measured(way, span, backend) for way in ways]
        forced = span.options.form
        # A kernel takes in the row programs on both sides; beside plain ops they are steps apart.
        amid_others = any(x.kind is not Kind.LEAF for x in span.inputs)
        apart = 2 * self.rates(backend).launch * amid_others

        def rank(way: Way) -> tuple[bool, float]:
            passed_over = forced is not None and way.form != forced
            seconds = way.seconds + apart * (way.form == DECOMPOSED)
            return passed_over, seconds * (MARGIN if way.form and way is not ways[0] else 1)

        return [Choice(way, _reason(way, ways, refusals, forced)) for way in sorted(ways, key=rank)]

    def _measured(self, way: Way, span: Span, backend: Backend) -> Way:
        if way.form is None:
            return way
        known = self._tuning(backend)
        seconds = known.seconds(span.node, span.options.precision, way.form, way.seconds)
        return way if seconds is None else way._replace(seconds=seconds, measured=True)


def estimates(
    span: Span, backend: Backend, rates: Rates
) -> tuple[list[Way], dict[str | None, str]]:
    """The ways that can run an unfused span, and why the other forms cannot."""
    ways, refusals = [], {}
    for kernel in backend.registry.ops.get(span.node.op, ()):
        if (refusal := kernel.refusal(span)) is None:
            ways.append(Way(kernel.form, kernel, cost.seconds(span, kernel, rates)))
        else:
            refusals[kernel.form] = refusal
    # A kernel that names no form, such as the reference's, has not entered the contest.
    open_contest = all(way.form for way in ways) or span.options.form == DECOMPOSED
    if (alternative := span.node.op.alternative) and open_contest:
        ways.append(Way(DECOMPOSED, None, cost.of_work(alternative.work(span.node), rates)))
    return ways, refusals


def _reason(
    chosen: Way, ways: list[Way], refusals: dict[str | None, str], forced: str | None
) -> str | None:
    if chosen.form is None:
        return None
    times = [f"{way.form or 'its kernel'} {way.seconds * 1e6:.1f} us" for way in ways]
    source = "measured" if chosen.measured else "estimated"
    refused = [f"{form or 'its kernel'} refused: {why}" for form, why in refusals.items()]
    asked = ", as asked" if chosen.form == forced else ""
    return f"{chosen.form}{asked} ({'; '.join([f'{source}: ' + ', '.join(times), *refused])})"
