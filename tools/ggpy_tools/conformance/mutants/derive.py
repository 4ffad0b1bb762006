"""All the mutants of an op."""

import re

import ggpy_tools.conformance.mutants.ops  # noqa: F401  (it lists specimens and faults)
from ggpy.graph.op import AnyOp
from ggpy_tools.conformance.mutants import listed, operands, sizes
from ggpy_tools.conformance.mutants.mutant import Mutant
from ggpy_tools.conformance.mutants.specimen import specimen_of
from ggpy_tools.conformance.mutants.witness import witness


def candidates(op: AnyOp) -> list[Mutant]:
    """Every fault that the op might have, even those that change none of its results."""
    if not (specimen := specimen_of(op)):
        return []
    derived = [*sizes.mutants(op, specimen), *operands.mutants(op, specimen)]
    return list({x.fault: x for x in derived + listed.LISTED[op.name]}.values())


def mutants_of(op: AnyOp, faults: re.Pattern[str] | None = None) -> dict[Mutant, str]:
    """The candidates that some valid call shows to be wrong, each with such a call."""
    wanted = (x for x in candidates(op) if not faults or faults.search(f"[{x.kind}] {x.fault}"))
    return {mutant: call for mutant in wanted if (call := witness(op, mutant))}
