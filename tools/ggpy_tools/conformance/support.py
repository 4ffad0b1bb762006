"""What a backend claims to do with a case. Its registry is asked, so no device is needed."""

from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import ggpy as gg
from ggpy.fusion.pattern import Pattern
from ggpy.graph.walk import topological
from ggpy_tools.conformance.case import Case, Graph
from ggpy_tools.conformance.catalogue import base_cases_of
from ggpy_tools.conformance.sizes.unrolling import too_long_to_unroll
from ggpy_tools.conformance.standins import Planner


class Claim(NamedTuple):
    supported: bool
    reason: str = ""  # why not; or, for a supported op, that it is decomposed


DECOMPOSED = "decomposed into simpler ops"
UNDECLARED = "it is not declared"
MOST_KNOWN = 256
"""Cases that differ only in their values are listed close together, and share one answer."""


def compiled(case: Case, graph: Graph, backend: Any, fuse: bool = True, **options: Any) -> gg.Plan:
    """A pattern's case may use that pattern alone; an op's may use all."""
    patterns = [case.pattern] if case.pattern else []
    return gg.compile(
        graph.outputs,
        backend,
        [x.name for x in patterns] if fuse and patterns else fuse,
        graph.updates,
        fallback=False,
        precision=case.precision,
        patterns=patterns,
        form=case.form,
        **options,
    )


def fired(plan: gg.Plan, pattern: Pattern) -> bool:
    return any(each.pattern == pattern.name for each in plan.steps)


class Claims:
    """A backend's claims. `offered` are patterns that its caller passes to `compile`."""

    def __init__(
        self, name: str, backend: gg.Backend | type[gg.Backend], offered: Collection[Pattern] = ()
    ) -> None:
        self.name = name
        self.planners = [Planner(name, backend), Planner.of_everything()]
        self._patterns = {*backend.registry.patterns, *offered}
        self._known: dict[Hashable, Claim] = {}

    def __call__(self, case: Case) -> Claim:
        structure = case.structure
        if structure not in self._known:
            self._known[structure] = self._asked(case)
            if len(self._known) > MOST_KNOWN:
                del self._known[next(iter(self._known))]
        return self._known[structure]

    def never_fires(self, pattern: Pattern) -> bool:
        """Whether the pattern is declared, and yet every one of its cases is refused."""
        wanted = (case for case in base_cases_of(pattern) if not case.near_miss)
        return pattern in self._patterns and not any(self(case).supported for case in wanted)

    def runs(self, case: Case) -> bool:
        """Whether it runs every op of the case's graph."""
        return not self.fallbacks(compiled(case, case.build(), self.planners, fuse=False))

    def fallbacks(self, plan: gg.Plan) -> list[tuple[str, str]]:
        """Each op that a plan over `planners` took away from the backend, with the reason."""
        prefix = f"{self.name}: "
        notes = [(each.ops[0], each.detour or "") for each in plan.steps]
        return [(op, note.removeprefix(prefix)) for op, note in notes if note.startswith(prefix)]

    def _asked(self, case: Case) -> Claim:
        if case.pattern and case.pattern not in self._patterns:
            return Claim(False, UNDECLARED)
        graph = case.build()
        if unrolled := too_long_to_unroll(case, graph, self.planners[0].registry):
            return Claim(False, unrolled)
        plan = compiled(case, graph, self.planners, fuse=case.pattern is not None)
        if fallbacks := self.fallbacks(plan):
            return Claim(False, fallbacks[0][1])
        if case.pattern is None:
            if not _computes(case, graph):
                return self._for_any_real_case(case)
            whole = any(case.subject.name in each.ops for each in plan.steps)
            return Claim(True, DECOMPOSED if not whole and not case.form else "")
        refusals = [x.reason for each in plan.steps for x in each.refusals]
        if refusals and not case.near_miss and not fired(plan, case.pattern):
            return Claim(False, "it costs more than its ops" if _priced(refusals) else refusals[0])
        return Claim(True)

    def _for_any_real_case(self, empty: Case) -> Claim:
        """A case with nothing to compute is no sign of support by itself."""
        refused = Claim(True)
        for case in base_cases_of(empty.subject):
            if _computes(case, case.build()) and (refused := self(case)).supported:
                return Claim(True)
        return refused


def _computes(case: Case, graph: Graph) -> bool:
    roots = [x for x in graph.results if x.size]
    return any(x.op.name == case.subject.name and x.size for x in topological(roots))


def _priced(refusals: list[str]) -> bool:
    """Such a reason quotes estimates, which would make every case a gap of its own."""
    return refusals[0].startswith("it would take")
