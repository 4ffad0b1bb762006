"""The tolerances and expected failures that a backend declares, applied to a case that failed."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

import ggpy as gg
from ggpy.fusion.registry import Allowance
from ggpy.runtime.scheduled import ScheduledSpan
from ggpy_numpy import evaluate
from ggpy_tools.conformance.case import Case
from ggpy_tools.conformance.result import Result
from ggpy_tools.conformance.standins import Planner
from ggpy_tools.conformance.support import compiled


def allowances_for(
    case: Case, backend: gg.Backend, seed: int, fuse: bool, calls: int
) -> list[Allowance]:
    """Those that apply to a span of the case's plan, with the values of one of its calls."""
    rng = case.generator(seed)
    plan = compiled(case, case.build(rng), Planner(backend.name, backend), fuse)
    inputs = [case.inputs(plan, rng) for _ in range(calls)]

    @np.errstate(all="ignore")
    def applies(allowance: Allowance, step: ScheduledSpan) -> bool:
        if not {x.name for x in allowance.subjects} & {*step.ops, step.pattern}:
            return False
        span, when = step.span, allowance.when
        return not when or any(when(span, *evaluate(list(span.arguments), x)) for x in inputs)

    steps = [step for step in plan.steps if step.kernel]
    return [x for x in backend.registry.allowances if any(applies(x, step) for step in steps)]


def allowed(
    failed: Result, allowances: Sequence[Allowance], within: Callable[[float], Result]
) -> Result:
    """`within(limit)` runs the case again. A tolerance is tried first, as it still checks."""
    result, tolerances = failed, [x for x in allowances if x.nmse]
    if tolerances and not failed.crashed:
        widest = max(tolerances, key=lambda x: x.nmse or 0)
        result = within(widest.nmse or 0)
        if result.passed:
            return replace(result, tolerance=widest.reason)
    reasons = (x.reason for x in allowances if x.nmse is None)
    return replace(result, expected_failure=next(reasons, ""))
