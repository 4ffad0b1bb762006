"""Seeded samples of the cases, which never leave out the large ones altogether."""

import math
import random
from collections.abc import Sequence
from itertools import groupby, islice

from ggpy_tools.conformance.case import Case
from ggpy_tools.conformance.catalogue import base_cases_of
from ggpy_tools.conformance.sizes.family import work_of

LARGE = 2**16
"""A case is large if it has an axis longer than this."""
CANDIDATES = 2
"""Of so many large cases, a sample is sure to take the quickest."""


def sampled(
    cases: Sequence[Case], seed: int, most: int | None = None, sized: float = 1.0
) -> list[Case]:
    """Of each op's cases: that share of those across sizes, and then `most` of all."""
    if most is None and sized == 1:
        return list(cases)
    kept: list[Case] = []
    for subject, group in groupby(cases, lambda case: case.subject):
        own, base = list(group), set(base_cases_of(subject))
        order = random.Random(f"{seed} {subject.name}").sample(own, len(own))
        large = min(islice(filter(is_large, order), CANDIDATES), key=work_of, default=None)
        order.sort(key=lambda case: case is not large)
        others = [case for case in order if case not in base]
        dropped = set(others[math.ceil(len(others) * sized) :])
        chosen = set([case for case in order if case not in dropped][:most])
        kept += (case for case in own if case in chosen)
    return kept


def is_large(case: Case) -> bool:
    shapes = [x.shape for x in case.operands.values()] or [case.build().results[0].shape]
    return any(size > LARGE for shape in shapes for size in shape)
