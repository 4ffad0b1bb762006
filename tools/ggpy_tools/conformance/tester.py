"""Running a case on a backend, and judging what it did."""

import contextlib
import logging.handlers
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

import ggpy as gg
from ggpy.errors import DeviceLimitError
from ggpy.fusion.pattern import Pattern
from ggpy.runtime import discovery
from ggpy_numpy import evaluate
from ggpy_tools.conformance import timing
from ggpy_tools.conformance.allowances import allowances_for, allowed
from ggpy_tools.conformance.case import Case, Graph
from ggpy_tools.conformance.compare import Difference, difference, limit_for, measures
from ggpy_tools.conformance.guards import Guarded
from ggpy_tools.conformance.result import Result, Speed
from ggpy_tools.conformance.sizes.dims import DimsCase
from ggpy_tools.conformance.support import FIXED_SHAPES, Claims, compiled, fired

CALLS = 2
"""Each plan is called again on new inputs, to find what a recording or a state keeps stale."""


class Tester:
    """Tests one backend in this process. `patterns` are offered to it as `compile` offers them."""

    __test__ = False  # pytest would collect it by its name

    def __init__(
        self,
        backend: str | gg.Backend,
        seed: int = 0,
        *,
        patterns: Collection[Pattern] = (),
        fuse: bool = True,
        threads: int | None = None,
    ) -> None:
        self.backend = discovery.backend(backend)
        self.claims = Claims(self.backend.name, self.backend, patterns)
        self._seed = seed
        self._fuse = fuse
        self._threads = threads

    def test(self, case: Case) -> Result:
        """Compare the backend with the reference."""

        def within(least_limit: float) -> Result:
            return self._if_supported(case, partial(self._compared, least_limit=least_limit))

        result = within(0.0)
        if result.failed and self.backend.registry.allowances:
            try:
                allowances = allowances_for(
                    _fixed(case), self.backend, self._seed, self._fuse, CALLS
                )
            except Exception as error:  # a condition is the backend's code too
                return _failed(result, f"{result.message}; and its allowances raise {error!r}")
            return allowed(result, allowances, within)
        return result

    def perf(self, case: Case) -> Result:
        """Time the case's spans on the device; a `Speed` comes back if it ran."""
        return self._if_supported(case, self._timed)

    def _if_supported(self, case: Case, run: Callable[[Case, Result], Result]) -> Result:
        result = Result(self.backend.name, case.subject.name, case.params)
        try:
            claim = self.claims(case)
            if claim.supported:
                with _logged_errors() as errors:
                    result = run(case, replace(result, message=claim.reason))
                return _failed(result, errors[0].getMessage()) if errors else result
            if case.pattern and not case.near_miss and self.claims.never_fires(case.pattern):
                return _failed(result, f"it is declared, but never fires: {claim.reason}")
            return replace(result, supported=False, message=claim.reason)
        except DeviceLimitError as error:
            return replace(result, supported=False, message=str(error))
        except Exception as error:  # a backend under test may raise anything
            place = traceback.extract_tb(error.__traceback__)[-1]
            message = f"{type(error).__name__}: {error} ({place.filename}:{place.lineno})"
            return replace(_failed(result, message), crashed=not self._still_answers())

    def _still_answers(self) -> bool:
        """Some errors stick to a device for as long as the process lives."""
        try:
            self.backend.read(self.backend.allocate(4))
        except Exception:
            return False
        return True

    def _compared(self, case: Case, result: Result, least_limit: float) -> Result:
        rng, guarded = case.generator(self._seed), Guarded(self.backend)
        leaves = case.leaves(rng)
        graph = case.over(leaves)
        plan = compiled(case, graph, guarded, self._fuse, threads=case.threads or self._threads)
        calls: list[tuple[Mapping[str, int], Case, Graph]] = [({}, case, graph)] * CALLS
        if isinstance(case, DimsCase):
            if plan.has_fixed_shapes:
                return replace(result, supported=False, message=FIXED_SHAPES)
            kept = {name: x for name, x in leaves.items() if case.operands[name].role != "input"}
            calls = [(sizes, x, x.over(x.leaves(None) | kept)) for sizes, x in case.calls]
        elif case.pattern and fired(plan, case.pattern) == case.near_miss:
            fault = "it fired on a near miss" if case.near_miss else "it did not match"
            return _failed(result, fault)
        largest = 0.0
        for number, (sizes, own, graph) in enumerate(calls, 1):
            limit = max(own.tolerance or limit_for(graph.results, own.fast), least_limit)
            markers = {f"dim {name}": np.zeros(size) for name, size in sizes.items()}
            call = f"{number}" + "".join(f", {name} = {size}" for name, size in sizes.items())
            differences = _called(own, graph, plan, rng, limit, markers)
            what, found = max(differences.items(), key=lambda item: item[1].excess(limit))
            largest = max(largest, *(x.nmse for x in differences.values()))
            result = replace(result, nmse=largest, limit=limit)
            if guarded.faults:
                return _failed(result, guarded.faults[0])
            if found.excess(limit) > 1:
                return _failed(result, f"{found.fault(limit)}; call {call}: {what}{found.worst}")
        return replace(result, passed=True)

    @cached_property
    def _limits(self) -> timing.Limits:
        return timing.limits(self.backend, self._threads)

    def _timed(self, case: Case, result: Result) -> Result:
        fused = timing.measure(case, self.backend, self._fuse, self._threads)
        apart = timing.measure(case, self.backend, False, self._threads) if fused.fused else None
        return Speed(
            **vars(replace(result, passed=True)),
            seconds=fused.seconds,
            unfused_seconds=apart.seconds if apart else None,
            nbytes=fused.nbytes,
            flops=fused.flops,
            share=self._limits.share(fused),
            runs=fused.runs,
        )


@contextlib.contextmanager
def _logged_errors() -> Iterator[list[logging.LogRecord]]:
    """What a backend reports without raising, as Vulkan's validation layers do."""
    handler = logging.handlers.BufferingHandler(capacity=2**30)
    handler.setLevel(logging.ERROR)
    logging.getLogger("ggpy").addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.getLogger("ggpy").removeHandler(handler)


def _fixed(case: Case) -> Case:
    return case.calls[0][1] if isinstance(case, DimsCase) else case


def _failed(result: Result, message: str) -> Result:
    return replace(result, passed=False, message=message)


def _called(
    case: Case,
    graph: Graph,
    plan: gg.Plan,
    rng: np.random.Generator,
    limit: float,
    markers: Mapping[str, np.ndarray],
) -> dict[str, Difference]:
    """Call the plan once, and compare each output and each new state."""
    inputs = case.inputs(plan, rng)
    with np.errstate(all="ignore"):
        expected = evaluate(graph.results, inputs)
    outputs = plan.run({**inputs, **markers})[: len(graph.outputs)]
    names = [f"output {at} " if len(outputs) > 1 else "output " for at in range(len(outputs))]
    actual = dict(zip(names, outputs))
    actual |= {f"state {state.name!r} ": state.read() for state in graph.updates}
    for thorough in (False, True):
        compared = zip(actual.items(), expected, measures(case, graph, thorough), strict=True)
        found = {what: difference(x, wanted, **how) for (what, x), wanted, how in compared}
        if all(x.excess(limit) <= 1 for x in found.values()):
            break
    return found
