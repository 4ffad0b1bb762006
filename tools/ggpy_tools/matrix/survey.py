"""The columns of the backends that are here: what they claim, or what they pass."""

import contextlib
import functools
import gc
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import ggpy as gg
from ggpy.graph import dtypes
from ggpy.runtime import discovery
from ggpy_tools.conformance import imports, selection
from ggpy_tools.conformance.case import Case
from ggpy_tools.conformance.catalogue import Subject, base_cases_of, subjects
from ggpy_tools.conformance.processes import mapped
from ggpy_tools.conformance.result import Result
from ggpy_tools.conformance.support import Claims, claimant
from ggpy_tools.conformance.workers import Settings
from ggpy_tools.console.progress import Progress
from ggpy_tools.matrix import llama_cpp
from ggpy_tools.matrix.table import TYPE, Column, column_of, with_llama_cpp

MOST_PROCESSES = 8
CASES_PER_PROCESS = 750
"""Starting a process costs about as much as asking so many."""


def chosen(
    names: Sequence[str], only: str | None, verify: bool, fuse: bool
) -> tuple[list[Case], set[str] | None]:
    """The cases for the rows that `--ops` asks for, and those rows; None for all."""

    def cases(ops: str | None) -> list[Case]:
        return selection.chosen_cases(names, "test" if verify else "base", ops, None, fuse)

    if only is None:
        return cases(None), None
    others = {name: name for name in (*llama_cpp.absent_ops(), *llama_cpp.ALIASES)}
    others |= {name: TYPE + name for name in llama_cpp.TYPES | dtypes.BLOCKS.keys()}
    rows, found = set(), []
    for item in selection.split(only) or [only]:
        wanted = selection.regex("--ops", re.escape(item) if "=" in item else item, re.IGNORECASE)
        matched = {row for name, row in others.items() if wanted.fullmatch(name)}
        with contextlib.suppress(gg.Error) if matched else contextlib.nullcontext():
            found += cases(item)
        rows |= matched
    aliased = [name for alias, name in llama_cpp.ALIASES.items() if alias in rows]
    needed = [case for name in aliased for case in cases(name)]
    if typed := [name for name in dtypes.BLOCKS if TYPE + name in rows]:
        needed += [x for x in cases(None) if any(f"={name}" in x.params for name in typed)]
    return list(dict.fromkeys(found + needed)), rows | {case.subject.name for case in found}


def claimed(names: Sequence[str], cases: Sequence[Case], modules: tuple[str, ...]) -> list[Column]:
    """Base cases go to all the backends in turn, which then share a graph and its lowering."""
    wanted: dict[str, list[str]] = defaultdict(list)
    for case in cases:
        wanted[case.subject.name] += [] if case.near_miss else [case.params]
    jobs = min(os.cpu_count() or 1, MOST_PROCESSES, 1 + len(cases) // CASES_PER_PROCESS)
    ask = functools.partial(_claims_of_one_subject, tuple(names), modules)
    with Progress() as progress, progress.doing("asking the backends"):
        # The patterns come last and take longest, so they start first.
        answers = list(mapped(ask, list(wanted.items())[::-1], jobs))[::-1]
    return [
        with_llama_cpp(column_of(name, [x for each in answers for x in each[at]], types=True))
        for at, name in enumerate(names)
    ]


@functools.lru_cache(1)
def _asked(
    names: tuple[str, ...], modules: tuple[str, ...]
) -> tuple[list[Claims], dict[str, Subject]]:
    imports.load(modules)
    backends = [claimant(name) for name in names]
    return list(map(Claims, names, backends)), {x.name: x for x in subjects(*backends)}


def _claims_of_one_subject(
    names: tuple[str, ...], modules: tuple[str, ...], wanted: tuple[str, list[str]]
) -> list[tuple[Result, ...]]:
    """Each backend's. Cases hold functions, so each process finds its own by their names."""
    asked, named = _asked(names, modules)
    cases = {case.params: case for case in base_cases_of(named[wanted[0]])}
    with _without_collection():
        rows = [[claims.result(cases[params]) for claims in asked] for params in wanted[1]]
    return list(zip(*rows)) or [() for _ in names]


def verified(
    names: Sequence[str], cases: Sequence[Case], fuse: bool, jobs: int, modules: tuple[str, ...]
) -> tuple[list[Column], bool]:
    """The columns, and whether any case failed."""
    for name in names:
        discovery.backend(name)  # a missing device is an error before anything has run
    columns, failed = [], False
    with Progress() as progress:
        for name in names:
            settings = selection.shared_among(Settings(name, fuse=fuse, imports=modules), jobs)
            with progress.doing(f"testing {name}"):
                results = list(selection.results(cases, settings, jobs))
            columns.append(with_llama_cpp(column_of(name, results, types=True)))
            failed |= any(result.failed for result in results)
    return columns, failed


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The collector would walk the growing caches again and again, and find next to nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
