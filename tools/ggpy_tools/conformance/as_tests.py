"""The cases as pytest tests."""

import random
import shlex
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import ggpy as gg
from ggpy.fusion.pattern import Pattern
from ggpy.runtime import discovery
from ggpy_tools.conformance.case import Case
from ggpy_tools.conformance.catalogue import Subject, cases_of, subjects
from ggpy_tools.conformance.result import Result
from ggpy_tools.conformance.tester import Tester
from ggpy_tools.conformance.workers import Settings, Workers

FAILURES_SHOWN = 10


def suite(
    backend: str | gg.Backend,
    *,
    patterns: Collection[Pattern] = (),
    seed: int = 0,
    sample: int | None = None,
) -> Callable[..., None]:
    """A test for each op and pattern: `test_conformance = suite("mine")`.

    With `patterns`, only those are tested, offered as `compile(patterns=...)` offers them.
    `sample` is the most cases that each test takes; the seed picks them.
    """
    import pytest

    run: Callable[[Sequence[Case]], Iterable[Result]]
    if isinstance(backend, str) and not patterns:
        run = Workers(Settings(backend, seed=seed)).run
        tested = subjects(discovery.backend_class(backend.partition(":")[0]))
    else:  # another process could not find these by name

        def run(cases: Sequence[Case]) -> Iterable[Result]:
            return map(Tester(backend, seed, patterns=patterns).test, cases)

        tested = list(patterns) or subjects(discovery.backend(backend))

    def title(subject: Subject) -> str:
        count = len(cases_of(subject))
        return subject.name + (f"-{sample}-of-{count}" if sample and sample < count else "")

    @pytest.mark.parametrize("subject", tested, ids=title)
    def test_agrees_with_the_reference(subject: Any) -> None:
        results = list(run(_sampled(cases_of(subject), sample, seed)))
        if failed := [result for result in results if result.failed]:
            lines = [f"{len(failed)} of {len(results)} cases failed"]
            for result in failed[:FAILURES_SHOWN]:
                lines.append(f"{result.name}: {result.message}")
                if isinstance(backend, str) and not patterns:
                    lines.append(f"  {repeating_command(result, Settings(backend, seed=seed))}")
            pytest.fail("\n".join(lines), pytrace=False)
        if not any(result.passed for result in results):
            pytest.skip(f"not supported: {results[0].message}")

    return test_agrees_with_the_reference


def _sampled(cases: Sequence[Case], count: int | None, seed: int) -> Sequence[Case]:
    if count is None or count >= len(cases):
        return cases
    return [cases[at] for at in sorted(random.Random(seed).sample(range(len(cases)), count))]


def repeating_command(result: Result, settings: Settings) -> str:
    words = ["ggpy", "test-ops", settings.mode, "-b", settings.backend, "-o", result.name]
    words += ["--seed", str(settings.seed)]
    words += ["-t", str(settings.threads)] if settings.threads else []
    return shlex.join(words if settings.fuse else [*words, "--no-fuse"])
