"""CSV and TSV, as spreadsheets save them."""

import contextlib
import csv
import itertools
from collections.abc import Callable, Iterable, Iterator

from ggpy.errors import FileError

LONGEST_CELL = 1 << 26  # characters
_MOST_TITLE_LINES = 20
_NO_DELIMITER = "\uffff"  # a noncharacter: in a table of one column, a comma is text


class Table:
    """The rows under the first line that `is_header`. What stands above that is a title.

    `names` is empty if there is no such line.
    """

    def __init__(
        self, source: object, lines: Iterable[str], is_header: Callable[[list[str]], bool]
    ) -> None:
        csv.field_size_limit(LONGEST_CELL)
        self.names: list[str] = []
        self._source, self._lines = source, iter(lines)
        for number, line in enumerate(itertools.islice(self._lines, _MOST_TITLE_LINES), 1):
            self._header_line, self._delimiter, self._spaced = number, _NO_DELIMITER, False
            with contextlib.suppress(csv.Error):
                dialect = csv.Sniffer().sniff(line[:4096], ",;\t|")
                self._delimiter, self._spaced = dialect.delimiter, dialect.skipinitialspace
            names = next(csv.reader([line], delimiter=self._delimiter, skipinitialspace=True), [])
            if is_header(names := [name.strip() for name in names]):
                self.names = names
                return

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """The line on which each row starts, and its cells."""
        reader = csv.reader(
            self._lines, delimiter=self._delimiter, skipinitialspace=self._spaced, strict=True
        )
        line = self._header_line + 1
        try:
            for cells in reader:
                bare = [cell.lstrip("\ufeff").strip() for cell in cells]
                if any(bare) and bare != self.names:  # files that were joined repeat their header
                    yield line, cells if any(bare[len(self.names) :]) else cells[: len(self.names)]
                line = self._header_line + reader.line_num + 1
        except csv.Error as error:
            raise FileError(
                f"{self._source}, line {line}: the quotes do not match ({error}); "
                'a cell with a " in it must be quoted, and have that " doubled'
            ) from None
