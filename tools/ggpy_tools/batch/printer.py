"""Results on stdout, in the input's order, with none lost however the job ends."""

from collections import OrderedDict
from contextlib import AbstractContextManager
from typing import Any, TextIO

from ggpy_tools.batch.job import Result
from ggpy_tools.batch.journal import Journal
from ggpy_tools.batch.output import as_json


class Printer(AbstractContextManager["Printer"]):
    """A row is printed as soon as all before it are. On leaving, so is every other finished one."""

    def __init__(self, journal: Journal, stdout: TextIO) -> None:
        self._journal, self._stdout = journal, stdout
        self._kept: OrderedDict[int, dict[str, Any]] = OrderedDict()  # of the rows under way
        self._printed = 0  # the last line
        self._streams = not stdout.isatty()  # a terminal is showing the spinner

    def __exit__(self, *exception: object) -> None:
        self._print(before=None)

    def expect(self, line: int, kept: dict[str, Any]) -> None:
        self._kept[line] = kept

    def add(self, line: int, result: Result) -> None:
        self._journal.add(line, self._kept.pop(line) | result)
        if self._streams:
            self._print(before=next(iter(self._kept), None))

    def _print(self, before: int | None) -> None:
        for line, result in self._journal.between(self._printed, before):
            text = as_json({"line": line} | result) + "\n"
            self._printed = line  # first, so that an interrupt cannot repeat a row
            self._stdout.write(text)
        self._stdout.flush()
