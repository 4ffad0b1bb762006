"""`ggpy ops`: the support matrix, and what a model would fall back on."""

import enum
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import ggpy as gg
from ggpy.runtime import discovery
from ggpy_tools.commands import options
from ggpy_tools.console.progress import Progress

if TYPE_CHECKING:
    from ggpy_tools.conformance.case import Case
    from ggpy_tools.matrix.table import Column

MODEL_STEPS = (1, 64)
"""The tokens of the steps that `--model` plans: decode and prefill."""


class Output(enum.StrEnum):
    CONSOLE = "console"
    MD = "md"
    CSV = "csv"
    JSON = "json"
    HTML = "html"


def ops(
    command: typer.Context,
    files: Annotated[
        list[Path] | None, Argument(help="CSVs to merge, from ggpy or test-backend-ops.")
    ] = None,
    backend: Annotated[
        str | None, Option("-b", "--backend", help="Names, by commas. By default, all installed.")
    ] = None,
    output: Annotated[Output, Option("-o", "--output", help="The format.")] = Output.CONSOLE,
    verify: Annotated[bool, Option("--verify", help="Run the cases; mark what passed.")] = False,
    model: Annotated[
        str | None, Option("-m", "--model", help="List what this model would fall back on.")
    ] = None,
    only: Annotated[
        str | None, Option("--ops", help="Only these ops and patterns, by commas, or regexes.")
    ] = None,
    jobs: options.JobsOption = 1,
    no_fuse: Annotated[bool, Option("--no-fuse", help="Leave the patterns out.")] = False,
) -> None:
    """Show which ops and patterns each backend supports, and the reason for each gap."""
    from ggpy_tools.conformance import selection
    from ggpy_tools.matrix import formats, merging
    from ggpy_tools.matrix.table import Matrix

    installed = gg.backends() if verify else list(discovery.backend_classes())
    names = list(dict.fromkeys(map(str.strip, backend.split(",")))) if backend else installed
    classes = {name: selection.class_of(name) for name in names}
    if model is not None:
        if files or verify or only or output is not Output.CONSOLE:
            raise typer.BadParameter("--model takes no files, --verify, --ops or --output")
        options.refuse_flags(command, "--model", "jobs")
        return print("\n".join(_fallbacks(model, classes)))
    if not verify:
        options.refuse_flags(command, "a matrix without --verify", "jobs")
    foreign = [(merging.read_columns(path), path) for path in files or []]
    cases = selection.chosen_cases(names, "test" if verify else "base", only, None, not no_fuse)
    columns, failed = _columns(names, cases, verify, not no_fuse, jobs)
    if only:
        asked = {case.subject.name for case in cases}
        foreign = [([column.only(asked) for column in more], path) for more, path in foreign]
    for more, path in foreign:
        columns = merging.merged(columns, more, path)
    print(formats.WRITERS[output](Matrix(columns)), end="")
    if failed:
        raise typer.Exit(1)


def _columns(
    names: list[str], cases: list["Case"], verify: bool, fuse: bool, jobs: int
) -> tuple[list["Column"], bool]:
    """A column for each backend, and whether any case failed."""
    from ggpy_tools.conformance import selection
    from ggpy_tools.conformance.workers import Settings
    from ggpy_tools.matrix.table import column_of

    mode = "test" if verify else "support"
    for name in names if verify else ():
        discovery.backend(name)  # a missing device is an error before anything has run
    columns, failed = [], False
    with Progress() as progress:
        for name in names:
            settings = selection.shared_among(Settings(name, mode, fuse=fuse), jobs)
            with progress.doing(f"{'testing' if verify else 'asking'} {name}"):
                results = list(selection.results(cases, settings, jobs))
            columns.append(column_of(name, results))
            failed |= any(result.failed for result in results)
    return columns, failed


def _fallbacks(source: str, classes: dict[str, type[gg.Backend]]) -> Iterator[str]:
    from ggpy import llm
    from ggpy_tools.conformance.support import Claims

    for name, kind in classes.items():
        claims = Claims(name, kind)
        with Progress() as progress, progress.doing(f"planning {source} for {name}"):
            model = llm.load(source, claims.planners, fuse=False)  # type: ignore[arg-type]
            found: Counter[tuple[str, str]] = Counter()
            for tokens in MODEL_STEPS:
                found |= Counter(claims.fallbacks(model.plan(min(tokens, model.context or tokens))))
        yield f"{name}: {'these ops fall back to the CPU' if found else 'nothing falls back'}"
        for (op, reason), count in found.items():
            yield f"  {op}, {count} in a step: {reason}"
