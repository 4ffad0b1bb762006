"""Every case, by its subject. Elementwise ops and templates get theirs without being listed."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import ggpy as gg
from ggpy.fusion.pattern import Pattern
from ggpy.fusion.template import Template
from ggpy.graph.op import OPS, AnyOp, Kind
from ggpy.runtime import discovery
from ggpy_tools.conformance.case import Case
from ggpy_tools.conformance.cases import (
    attention,
    elementwise,
    matmul,
    movement,
    ordered,
    positional,
    programs,
    recurrence,
    rows,
    speed,
    templates,
)

Subject = AnyOp | Pattern


def subjects(*backends: gg.Backend | type[gg.Backend]) -> list[Subject]:
    """Every op, and then the patterns that these backends declare, or any installed one does."""
    declaring = [*backends, *discovery.backend_classes().values()]
    patterns = {x.name: x for backend in reversed(declaring) for x in backend.registry.patterns}
    named = sorted(patterns.values(), key=lambda pattern: (pattern.open_ended, pattern.name))
    return [*(OPS[name] for name in sorted(OPS)), *named]


def cases_of(subject: Subject) -> Sequence[Case]:
    """The cases that test an op or a pattern."""
    return base_cases_of(subject)


@functools.cache
def base_cases_of(subject: Subject) -> Sequence[Case]:
    """Its cases of types, views, values and parameters, which are small and quick to list."""
    return _unique([*_derived(subject), *_listed()[subject]])


@functools.cache
def speed_cases_of(subject: Subject) -> Sequence[Case]:
    """The cases that time it, at the sizes of real models; failing those, its largest."""
    listed = [case for case in speed.cases() if case.subject is subject]
    if listed or not base_cases_of(subject):
        return _unique(listed)
    if isinstance(subject, Template):
        return _unique(speed.enlarged(base_cases_of(subject)[0]))
    if derived := [case for case in _derived(subject) if not case.pattern and speed.is_flat(case)]:
        return _unique(speed.enlarged(derived[0]))
    return (max(base_cases_of(subject), key=speed.elements),)


def _derived(subject: Subject) -> Iterator[Case]:
    if isinstance(subject, Template):
        yield from templates.cases_of(subject)
    elif isinstance(subject, Pattern):
        if not _listed()[subject]:
            yield from programs.matched_by(subject)
    elif subject.kind is Kind.ELEMENTWISE:
        yield from elementwise.cases_of(subject)


@functools.cache
def _listed() -> dict[Subject, list[Case]]:
    listed = defaultdict(list)
    simple = (elementwise, movement, positional, rows, ordered)
    for family in (*simple, matmul, attention, recurrence, programs):
        for case in family.cases():
            listed[case.subject].append(case)
    return listed


def _unique(cases: Iterable[Case]) -> tuple[Case, ...]:
    return tuple({case.params: case for case in cases}.values())
