"""A table of a recording's numbers, of which some depend on a call's sizes."""

from collections.abc import Sequence

import numpy as np

from ggpy.graph.dims import Size, Sizes


class Numbers:
    """Repeated layers have the same few sizes, so each is evaluated once and then spread."""

    def __init__(self, numbers: Sequence[int]) -> None:
        places = [at for at, x in enumerate(numbers) if type(x) is Size]
        distinct: dict[int, int] = {}
        which = [distinct.setdefault(numbers[at], len(distinct)) for at in places]
        self._places, self._which = np.array(places, np.intp), np.array(which, np.intp)
        self._sizes = list(distinct)
        self._fixed = np.array([0 if type(x) is Size else x for x in numbers], np.int64)
        self.is_fixed = not places

    def at(self, sizes: Sizes) -> np.ndarray:
        numbers = self._fixed.copy()
        numbers[self._places] = np.array([sizes(x) for x in self._sizes], np.int64)[self._which]
        return numbers
