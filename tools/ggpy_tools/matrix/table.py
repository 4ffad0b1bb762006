"""The matrix itself, summed from the results of cases."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from ggpy.graph import dtypes
from ggpy_tools.conformance.result import Result
from ggpy_tools.conformance.support import DECOMPOSED
from ggpy_tools.matrix import llama_cpp

TYPE = "type "
"""How the row of a type starts."""


class Cell(NamedTuple):
    """`good` counts the cases that are claimed, or in a verified column, those that passed.

    There are no cases for what is absent from ggpy.
    """

    cases: int
    good: int
    decomposed: int
    gaps: Sequence[str]

    @property
    def status(self) -> str:
        if not self.cases:
            return "absent"
        return "full" if self.good == self.cases else "partial" if self.good else "none"

    @property
    def label(self) -> str:
        return self.status + "*" * (self.decomposed > 0)


ABSENT = Cell(0, 0, 0, [])


class Column(NamedTuple):
    name: str
    verified: bool
    cells: dict[str, Cell]

    @property
    def basis(self) -> str:
        return "verified" if self.verified else "claimed"

    def only(self, subjects: Container[str]) -> "Column":
        return self._replace(cells={key: x for key, x in self.cells.items() if key in subjects})


class Matrix(NamedTuple):
    columns: Sequence[Column]

    @property
    def subjects(self) -> list[str]:
        """The ops, which are in capitals, then the patterns, and then the types."""
        names = {name for column in self.columns for name in column.cells}
        return sorted(names, key=lambda name: (name.startswith(TYPE), not name.isupper(), name))


def column_of(name: str, results: Iterable[Result], types: bool = False) -> Column:
    """With `types`, each type also gets a row, of the ops' cases that have it."""
    by_subject = defaultdict(list)
    verified = False
    for result in results:
        verified |= result.passed is not None
        # A near miss that passes shows no support.
        if result.failed or not result.params.startswith("near_miss="):
            by_subject[result.subject].append(result)
        for dtype in _types_in(result.params) if types and result.subject.isupper() else ():
            by_subject[TYPE + dtype].append(result)
    return Column(name, verified, {key: _cell(found) for key, found in by_subject.items()})


def _types_in(params: str) -> set[str]:
    """Ours are written as in `w=q4_k[8,256]`, and test-backend-ops' as in `type_a=q4_K`."""
    words = re.findall(r"=(\w+)", params.lower())
    return {word for word in words if word in llama_cpp.TYPES or word in dtypes.BLOCKS}


def with_llama_cpp(column: Column) -> Column:
    """With rows for the ops and types that only llama.cpp has."""
    cells = dict(column.cells)
    cells |= {alias: cells[name] for alias, name in llama_cpp.ALIASES.items() if name in cells}
    cells |= dict.fromkeys(llama_cpp.absent_ops(), ABSENT)
    cells |= {TYPE + name: ABSENT for name in sorted(llama_cpp.TYPES - dtypes.BLOCKS.keys())}
    return column._replace(cells=cells)


def _cell(results: list[Result]) -> Cell:
    failed = [x for x in results if x.failed]
    good = [x for x in results if x.supported and x.passed is not False]
    reasons = Counter(x.message for x in results if not x.supported and not x.failed)
    reasons.update(f"expected to fail: {x.expected_failure}" for x in results if x.expected_failure)
    if failed:
        reasons[f"failed, as with {failed[0].params}: {failed[0].message}"] = len(failed)
    gaps = [
        reason if count == len(results) else f"{reason} ({count} of {len(results)} cases)"
        for reason, count in reasons.most_common()
    ]
    return Cell(len(results), len(good), sum(x.message == DECOMPOSED for x in good), gaps)
