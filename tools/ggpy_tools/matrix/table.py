"""The matrix itself, summed from the results of cases."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from ggpy_tools.conformance.result import Result
from ggpy_tools.conformance.support import DECOMPOSED


class Cell(NamedTuple):
    """`good` counts the cases that are claimed, or in a verified column, those that passed."""

    cases: int
    good: int
    decomposed: int
    gaps: Sequence[str]

    @property
    def status(self) -> str:
        return "full" if self.good == self.cases else "partial" if self.good else "none"

    @property
    def label(self) -> str:
        return self.status + "*" * (self.decomposed > 0)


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
        """The ops, which are in capitals, and then the patterns."""
        names = {name for column in self.columns for name in column.cells}
        return sorted(names, key=lambda name: (not name.isupper(), name))


def column_of(name: str, results: Iterable[Result]) -> Column:
    by_subject = defaultdict(list)
    verified = False
    for result in results:
        verified |= result.passed is not None
        # A near miss that passes shows no support.
        if result.failed or not result.params.startswith("near_miss="):
            by_subject[result.subject].append(result)
    return Column(name, verified, {key: _cell(found) for key, found in by_subject.items()})


def _cell(results: list[Result]) -> Cell:
    failed = [x for x in results if x.failed]
    good = [x for x in results if x.supported and not x.failed]
    reasons = Counter(x.message for x in results if not x.supported and not x.failed)
    if failed:
        reasons[f"failed, as with {failed[0].params}: {failed[0].message}"] = len(failed)
    gaps = [
        reason if count == len(results) else f"{reason} ({count} of {len(results)} cases)"
        for reason, count in reasons.most_common()
    ]
    return Cell(len(results), len(good), sum(x.message == DECOMPOSED for x in good), gaps)
