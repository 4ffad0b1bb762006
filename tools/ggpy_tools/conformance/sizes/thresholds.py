"""The cases on both sides of the thresholds that a backend's kernels declare."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import ggpy as gg
from ggpy.fusion.pattern import Pattern
from ggpy.graph.op import AnyOp
from ggpy_tools.conformance.sizes.family import Family, SizedCase

Subject = AnyOp | Pattern
Families = Callable[[Subject], Sequence[Family]]

MEETINGS = 5
"""How many of a kernel's families cross each of its thresholds, if it has so many."""


def across_thresholds(
    subject: Subject, registry: gg.Registry, families: Families
) -> Iterator[SizedCase]:
    """A kernel that serves many ops or types has one code for all, so they take turns."""
    table: dict[Subject, list[gg.Kernel]] = {**registry.ops, **registry.patterns}  # type: ignore[dict-item]
    wanted: dict[Family, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for kernel in table.get(subject, ()):
        served = [x for each, kernels in table.items() if kernel in kernels for x in families(each)]
        for name, thresholds in kernel.thresholds.items():
            having = [x for x in served if name in x.axes and x.axes[name].every]
            if not having:
                known = ", ".join(dict.fromkeys(axis for x in served for axis in x.axes))
                raise gg.Error(
                    f"a kernel of {subject.name} has a threshold on {name!r}; its axes are {known}"
                )
            period = max(len(having) // MEETINGS, 1) | 1  # odd, as variants come in pairs
            for turn, each in enumerate(having):
                if each.subject is subject:
                    own = [x for at, x in enumerate(thresholds) if (turn + at) % period == 0]
                    wanted[each][name].update(each.axes[name].around(own))
    for each, axes in wanted.items():
        yield from each.crossing(
            {name: sizes - {*each.axes[name].sizes(each.turn)} for name, sizes in axes.items()}
        )
