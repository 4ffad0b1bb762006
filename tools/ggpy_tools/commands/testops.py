"""`ggpy test-ops`: test, time or list each backend's cases, as test-backend-ops does."""

import enum
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import ggpy as gg
from ggpy.runtime import discovery
from ggpy_tools.commands import options

if TYPE_CHECKING:
    from ggpy_tools.conformance.case import Case
    from ggpy_tools.conformance.result import Result
    from ggpy_tools.conformance.workers import Settings


class Mode(enum.StrEnum):
    TEST = "test"
    PERF = "perf"
    SUPPORT = "support"


class Output(enum.StrEnum):
    CONSOLE = "console"
    CSV = "csv"
    SQL = "sql"


JobsOption = Annotated[int, Option("-j", "--jobs", min=1, max=256, help="Processes that test.")]


def test_ops(
    command: typer.Context,
    mode: Annotated[Mode, Argument(help="Compare with the reference, time, or only ask.")] = (
        Mode.TEST
    ),
    backend: Annotated[
        str | None, Option("-b", "--backend", help="By default, all here but the reference.")
    ] = None,
    ops: Annotated[
        str | None, Option("-o", "--ops", help="Ops, patterns, regexes or whole cases, by commas.")
    ] = None,
    params: Annotated[
        str | None, Option("-p", "--params", help="A regex that a case's parameters must hold.")
    ] = None,
    graphs: Annotated[
        int, Option(min=0, max=10**5, help="Run so many random graphs, in place of the cases.")
    ] = 0,
    output: Annotated[Output, Option(help="The format of the results.")] = Output.CONSOLE,
    seed: Annotated[int, Option(min=0, help="The seed of every case's values.")] = 0,
    jobs: JobsOption = 1,
    threads: options.ThreadsOption = None,
    no_fuse: Annotated[bool, Option("--no-fuse", help="Leave the patterns out.")] = False,
    timeout: Annotated[int, Option(min=1, max=10**6, help="Seconds that a case may take.")] = 300,
    list_ops: Annotated[bool, Option("--list-ops", help="Count each op's cases.")] = False,
) -> None:
    """Check backends against the float64 reference, op by op and pattern by pattern."""
    from ggpy_tools.conformance import reports
    from ggpy_tools.conformance.workers import Settings

    running = ("seed", "jobs", "threads", "timeout")
    if list_ops:
        options.refuse_flags(command, "--list-ops", "output", *running)
    elif mode is not Mode.TEST:
        options.refuse_flags(command, mode.value, *(running if mode is Mode.SUPPORT else ["jobs"]))
    names = [backend] if backend else [x for x in gg.backends() if x != "numpy"] or ["numpy"]
    if drawn := _random_cases(graphs, ops, params):
        chosen = dict.fromkeys(names, drawn)
    else:
        chosen = {name: chosen_cases([name], mode, ops, params, not no_fuse) for name in names}
    if list_ops:
        return _count(list({x.name: x for cases in chosen.values() for x in cases}.values()))
    described = {name: _description(name, mode) for name in names}
    formats = {Output.CONSOLE: reports.Console, Output.CSV: reports.Csv, Output.SQL: reports.Sql}
    report, failed = formats[output](), False
    for name, cases in chosen.items():
        settings = Settings(name, mode.value, seed, not no_fuse, threads, timeout)
        settings = shared_among(settings, jobs)
        report.start(settings, described[name])
        for result in results(cases, settings, jobs):
            report.add(result)
            failed |= result.failed
        report.finish()
    if failed:
        raise typer.Exit(1)


def shared_among(settings: "Settings", jobs: int) -> "Settings":
    """Give each process its share of the cores; at least two, so that work is still split."""
    if jobs == 1 or settings.threads or settings.mode != Mode.TEST:
        return settings
    return settings._replace(threads=max((os.cpu_count() or 1) // jobs, 2))


def results(cases: Sequence["Case"], settings: "Settings", jobs: int = 1) -> Iterator["Result"]:
    from ggpy_tools.conformance.result import Result
    from ggpy_tools.conformance.support import Claims
    from ggpy_tools.conformance.workers import Workers

    name = settings.backend
    if settings.mode == Mode.SUPPORT:
        claims = Claims(name, class_of(name))
        for case in cases:
            supported, reason = claims(case)
            yield Result(name, case.subject.name, case.params, supported, message=reason)
    else:
        with Workers(settings, jobs) as workers:
            yield from workers.run(cases)


def class_of(name: str) -> type[gg.Backend]:
    return discovery.backend_class(name.partition(":")[0])


def _description(name: str, mode: Mode) -> str:
    """Opening the device here makes a missing one an error, and not thousands of failures."""
    return "" if mode is Mode.SUPPORT else discovery.backend(name).description


def chosen_cases(
    backends: Iterable[str], mode: Mode, ops: str | None, params: str | None, fuse: bool
) -> list["Case"]:
    from ggpy_tools.conformance.catalogue import cases_of, speed_cases_of, subjects

    listed = speed_cases_of if mode is Mode.PERF else cases_of
    cases = [case for subject in subjects(*map(class_of, backends)) for case in listed(subject)]
    if ops is not None:
        picked = {case for item in _split(ops) for case in _named(item, cases)}
        cases = [case for case in cases if case in picked]
    if params is not None:
        wanted = _regex("--params", params)
        cases = [case for case in cases if wanted.search(case.params)]
    cases = [case for case in cases if fuse or not case.pattern]
    if not cases:
        raise gg.Error("the options leave no case; `ggpy test-ops support` lists all")
    return cases


def _random_cases(count: int, ops: str | None, params: str | None) -> list["Case"]:
    """The first so many, or the one that `ops` names, as a failure's command does."""
    from ggpy_tools.conformance.random_graphs import random_case

    if count and (ops or params):
        raise gg.Error("--graphs takes neither --ops nor --params")
    named = re.fullmatch(r"RANDOM\(number=([0-9]{1,9})\)", ops or "")
    if named and params:
        raise gg.Error("a random graph takes no --params")
    return [random_case(number) for number in ([int(named[1])] if named else range(count))]


def _split(items: str) -> list[str]:
    """At the commas that no parentheses hold."""
    return [item.strip() for item in re.split(r",(?![^()]*\))", items) if item.strip()]


def _named(item: str, cases: list["Case"]) -> list["Case"]:
    found = [case for case in cases if item == case.name]
    if not found and "=" not in item:
        wanted = _regex("--ops", item, re.IGNORECASE)
        found = [case for case in cases if wanted.fullmatch(case.subject.name)]
    if not found:
        raise gg.Error(f"{item!r} is no op, pattern or case; see `ggpy test-ops --list-ops`")
    return found


def _regex(flag: str, text: str, flags: int = 0) -> re.Pattern[str]:
    try:
        return re.compile(text, flags)
    except re.error as error:
        raise gg.Error(f"{flag} {text!r} is not a regex: {error}") from None


def _count(cases: list["Case"]) -> None:
    names = [case.subject.name for case in cases]
    for name in dict.fromkeys(names):
        print(f"{name:24}{names.count(name):6}")
    print(f"{'all':24}{len(cases):6}")
