"""What a command is waiting for, on stderr: a spinner on a terminal, plain lines elsewhere."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ggpy_tools.console.quoting import for_terminal
from ggpy_tools.console.terminal import say

if TYPE_CHECKING:
    from rich.status import Status


class Progress(logging.Handler):
    """While entered, also shows what ggpy logs: downloads, notices and kernel compiles."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._activity = ""
        self._kernels = self._percent = 0
        self._has_named_compiling = False
        self._spinner: Status | None = None

    def __enter__(self) -> "Progress":
        logger = logging.getLogger("ggpy")
        self._old_level = logger.level
        logger.setLevel(logging.INFO)
        logger.addHandler(self)
        return self

    def __exit__(self, *exception: object) -> None:
        logger = logging.getLogger("ggpy")
        logger.removeHandler(self)
        logger.setLevel(self._old_level)

    @contextlib.contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        self._activity, self._kernels, self._percent = for_terminal(activity), 0, 0
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.text import Text

            self._spinner = Console(stderr=True).status(Text(self._activity))
            self._spinner.start()
        try:
            yield
        finally:
            self._stop_spinner()

    def advance(self, done: int, total: int) -> None:
        """Show how far the activity has come: each percent on a terminal, else each tenth."""
        interval = 10 if self._spinner is None else 1
        percent = 100 * done // total // interval * interval
        if percent == self._percent:
            return
        self._percent = percent
        if self._spinner is None:
            say(f"{self._activity}: {percent}%")
        else:
            from rich.text import Text

            self._spinner.update(Text(f"{self._activity}: {percent}%"))

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != "ggpy.compile":
            if record.name == "ggpy.download":
                self._stop_spinner()  # the hub draws bars of its own
            say(record.getMessage())
            return
        self._kernels += 1
        if self._spinner is not None:
            from rich.text import Text

            self._spinner.update(Text(f"{self._activity}: compiling kernel {self._kernels}"))
        elif not self._has_named_compiling and not sys.stderr.isatty():  # that shows the reply
            self._has_named_compiling = True
            say("compiling kernels; later runs will find them compiled")

    def _stop_spinner(self) -> None:
        if self._spinner is not None:
            self._spinner.stop()
            self._spinner = None
