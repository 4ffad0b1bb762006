"""Shrinking a case that fails to the smallest shape that still does."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ggpy_tools.conformance.case import Case
from ggpy_tools.conformance.result import Result
from ggpy_tools.conformance.sizes.family import Family, SizedCase, Sizes
from ggpy_tools.conformance.sizes.inferred import inferred, usual_sizes

SECONDS = 60.0
"""After this long, the smallest failure so far will do."""


class Failure(NamedTuple):
    case: Case
    result: Result


def family_of(case: Case) -> tuple[Family, Sizes]:
    """A family that holds the case, and its sizes there."""
    if isinstance(case, SizedCase):
        return case.family, case.sizes
    family = inferred(case, batches=False)
    return family, usual_sizes(family)


def shrunk(failure: Failure, test: Callable[[Sizes], Result], seconds: float = SECONDS) -> Failure:
    """Each axis in turn is made as short as it can be, until none gets shorter.

    `test` runs the case at other sizes, perhaps in another process.
    """
    family, sizes = family_of(failure.case)
    deadline, tried = time.monotonic() + seconds, set[tuple[int, ...]]()

    def fails(name: str, size: int) -> bool:
        nonlocal failure, sizes
        wanted = {**sizes, name: size}
        if (key := tuple(wanted.values())) in tried or time.monotonic() > deadline:
            return False
        tried.add(key)
        if (case := family.at(wanted)) and (result := test(wanted)).failed:
            failure, sizes = Failure(case, result), wanted
        return sizes is wanted

    before = None
    while before != sizes:
        before = sizes
        for name in sorted(sizes, key=sizes.__getitem__):  # so that the long ones run cheaply
            step, passing = family.axes[name].step, 0
            for count in _rising(sizes[name] // step):
                if fails(name, count * step):
                    break
                passing = count
            while (middle := (passing + sizes[name] // step) // 2) > passing:
                if not fails(name, middle * step):
                    passing = middle
    return failure


def _rising(stop: int) -> Iterator[int]:
    """1 to 9, and then one past each power of two. From below, as a lost tail comes and goes with
    the size, and halving alone could settle on any odd one."""
    counts = (*range(1, 10), *(2**power + 1 for power in range(4, stop.bit_length())))
    return (count for count in counts if count < stop)
