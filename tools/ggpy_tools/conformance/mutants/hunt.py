"""Running an op's cases against its mutants, until each is caught or the cases run out."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

import ggpy as gg
from ggpy.graph.op import OPS, AnyOp
from ggpy.graph.walk import topological
from ggpy_tools.conformance.case import Case
from ggpy_tools.conformance.catalogue import cases_of
from ggpy_tools.conformance.mutants.backend import MutantBackend
from ggpy_tools.conformance.mutants.derive import mutants_of
from ggpy_tools.conformance.mutants.mutant import Launch, Mutant
from ggpy_tools.conformance.processes import mapped
from ggpy_tools.conformance.sizes.dims import DimsCase
from ggpy_tools.conformance.tester import Tester


class Verdict(NamedTuple):
    """What became of a mutant. `reason` is the case that caught it, or why none did."""

    op: str
    kind: str
    fault: str
    witness: str  # a valid call on which it is wrong
    caught: bool
    reason: str


def verdicts(
    names: Sequence[str], faults: re.Pattern[str], seed: int, jobs: int
) -> Iterator[list[Verdict]]:
    """Those of each op, in the order of the ops. `faults` selects among the mutants."""
    return mapped(partial(_of_one_op, faults=faults, seed=seed), names, jobs)


def _of_one_op(name: str, faults: re.Pattern[str], seed: int) -> list[Verdict]:
    op = OPS[name]
    witnesses = mutants_of(op, faults)
    found = hunted(op, list(witnesses), cases_of(op), seed) if witnesses else {}
    return [Verdict(name, x.kind, x.fault, witnesses[x], *found[x]) for x in witnesses]


def hunted(
    op: AnyOp, mutants: Sequence[Mutant], cases: Sequence[Case], seed: int = 0
) -> dict[Mutant, tuple[bool, str]]:
    """Whether each mutant is caught, and the reason.

    A case first runs on the right kernel. Only a mutant that is wrong on those very launches is
    then put to the tester, so most pairs of a case and a mutant cost no run.
    """
    backend = MutantBackend(op)
    tester, alive = Tester(backend, seed), list(mutants)
    found = dict.fromkeys(mutants, (False, "no case has the shapes, types and parameters for it"))
    for case, nodes in _cheapest_first(op, cases):
        if not (triggered := [x for x in alive if any(map(x.applies, nodes))]):
            continue
        backend.mutant, backend.launches = None, []
        if (result := tester.test(case)).failed:
            raise gg.Error(f"the reference fails {result.name}: {result.message}")
        for mutant in triggered:
            if not any(_is_wrong(mutant, launch) for launch in backend.launches):
                if found[mutant][1].startswith("no case"):
                    found[mutant] = False, "no case that reaches it has values that it gets wrong"
                continue
            backend.mutant = mutant
            result = tester.test(case)
            if backend.error:
                raise backend.error
            if result.failed:
                found[mutant] = True, case.name
                alive.remove(mutant)
            else:
                found[mutant] = False, f"its error is within the limit, as in {case.name}"
    return found


def _cheapest_first(op: AnyOp, cases: Sequence[Case]) -> list[tuple[Case, list[gg.Tensor]]]:
    """Each case, with the nodes of the op in its graph. A mutant runs on fixed shapes only."""
    priced = []
    for case in (x for x in cases if not isinstance(x, DimsCase)):
        nodes = [x for x in topological(case.build().results) if x.op.name == op.name and x.size]
        sizes = (x.size for node in nodes for x in (node, *node.inputs))
        flops = (op.flops(node) / 16 for node in nodes if callable(op.flops))
        priced.append((sum(sizes) + sum(flops), case, nodes))
    return [(case, nodes) for _, case, nodes in sorted(priced, key=lambda item: item[0])]


@np.errstate(all="ignore")
def _is_wrong(mutant: Mutant, launch: Launch) -> bool:
    if not mutant.applies(launch.node):
        return False
    pairs = zip(launch.stored(mutant.run(launch)), launch.stored(launch.right()))
    return bool(mutant.stray) or any(a.tobytes() != b.tobytes() for a, b in pairs)
