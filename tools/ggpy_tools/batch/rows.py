"""The rows of a JSON Lines, CSV or Parquet file."""

import hashlib
import json
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TextIO

import ggpy as gg
from ggpy.formats.files import is_garbled
from ggpy_tools.batch import parquet
from ggpy_tools.batch.fields import Fields, Request, spelled
from ggpy_tools.console.inputs import Input, format_suffix
from ggpy_tools.console.tables import Table

LONGEST_LINE = 1 << 26  # characters
_DEEPEST = 64

Record = tuple[int, dict[str, Any] | str]
"""A row's number, and its fields or what is wrong with it."""


class Survey(NamedTuple):
    rows: int
    digest: str  # of all that the rows ask
    kept: list[str]  # the fields to keep that some row has, as the rows spell them


class Rows:
    """Read again for each pass, so that a file may be larger than memory."""

    def __init__(self, source: Input, fields: Fields) -> None:
        self.source, self.fields = source, fields
        with source.open() as file:
            self.is_parquet = file.read(4) == parquet.MAGIC
        self.unit = "row" if self.is_parquet else "line"
        self._is_table = not self.is_parquet and self._looks_like_a_table()

    def survey(self, kept: Sequence[str], must_exist: bool) -> Survey:
        """One row at least must be good."""
        count, good, digest, first = 0, False, hashlib.sha256(), None
        wanted, names = {*map(spelled, kept)}, dict.fromkeys(self._columns())
        for line, row in self.records():
            request = self.request(line, row)
            digest.update(json.dumps(request[:4], default=str).encode())
            count, first, good = count + 1, first or request, good or not request.problem
            if not isinstance(row, str):
                new = (x for x in row if x not in names)
                names.update((x, None) for x in new if len(names) < 100 or spelled(x) in wanted)
        if first is None:
            raise gg.FileError(f"{self.source}: the file has no rows")
        if not good:
            raise gg.FileError(
                f"{self.source}: no row can be used; {self.unit} {first.line}: {first.problem}"
            )
        found = []
        for name in kept:
            alike = [name] if name in names else [x for x in names if spelled(x) == spelled(name)]
            if must_exist and not alike:
                raise gg.Error(
                    f"--keep: no row has a field {name!r}; they have {', '.join([*names][:20])}"
                )
            found += alike
        return Survey(count, digest.hexdigest(), list(dict.fromkeys(found)))

    def requests(self, kept: Sequence[str] = ()) -> Iterator[tuple[Request, dict[str, Any]]]:
        """Each with those of the `kept` fields that its row has."""
        if self.is_parquet:
            for line, cells in self._cells(kept):
                values = {name: parquet.as_json(cells[name]) for name in kept}
                yield self.request(line, self._from_cells(cells)), values
        else:
            for line, row in self.records():
                yield self.request(line, row), _chosen(row, kept)

    def kept(self, names: Sequence[str]) -> Iterator[dict[str, Any]]:
        if self.is_parquet:
            for part in parquet.batches(self.source, names.__contains__):
                for index in range(part.num_rows):
                    yield {name: parquet.as_json(part[name][index]) for name in names}
        else:
            yield from (_chosen(row, names) for _, row in self.records())

    def request(self, line: int, row: dict[str, Any] | str) -> Request:
        if isinstance(row, str):
            return Request(line, problem=row)
        if self.is_parquet:
            row = parquet.without_nulls(row)
        elif self._is_table:  # an empty cell is no value
            row = {name: cell for name, cell in row.items() if cell}
        return self.fields.request(line, row)

    def records(self) -> Iterator[Record]:
        """Of a Parquet file, without the columns that are only data."""
        if self.is_parquet:
            yield from ((line, self._from_cells(cells)) for line, cells in self._cells(()))
            return
        with self.source.open_text() as file:
            for record in self._table_records(file) if self._is_table else self._json_records(file):
                self.source.check_unchanged()
                yield record
        self.source.check_unchanged()

    def _looks_like_a_table(self) -> bool:
        with self.source.open_text() as file:
            start = file.read(4096).lstrip()
            if start.startswith("{") or (suffix := format_suffix(self.source.path)) == ".jsonl":
                return False
        if suffix in (".csv", ".tsv"):
            return True
        with self.source.open_text() as file:
            return not start.startswith("[") and bool(self._table(file).names)

    def _table(self, file: TextIO) -> Table:
        return Table(self.source, file, lambda names: any(map(self.fields.is_prompt, names)))

    def _table_records(self, file: TextIO) -> Iterator[Record]:
        table = self._table(file)
        if not (names := table.names):
            wanted = " or ".join(map(repr, self.fields.prompts))
            raise gg.FileError(
                f"{self.source}: no header names a column {wanted}; --field names the prompt's"
            )
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise gg.FileError(f"{self.source}: two columns are named {reprlib.repr(twice[0])}")
        for line, cells in table:
            if len(cells) > len(names):
                yield line, f"it has {len(cells)} cells, and the header {len(names)}"
            elif any(map(is_garbled, cells)):
                yield line, "it is not UTF-8 text"
            else:
                yield line, dict(zip(names, cells))

    def _json_records(self, file: TextIO) -> Iterator[Record]:
        for line, text in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
            if len(text) == LONGEST_LINE and not text.endswith("\n"):
                while (rest := file.readline(LONGEST_LINE)) and not rest.endswith("\n"):
                    pass
                yield line, f"it is longer than {LONGEST_LINE} characters"
            elif line == 1 and text.strip() in ("[", "{"):
                raise gg.FileError(
                    f"{self.source}: expected one JSON object on each line, "
                    "but this is one value spread over many"
                )
            elif text := text.lstrip("\ufeff").strip():  # joined files have a mark each
                yield line, _parse(text)

    def _columns(self) -> list[str]:
        if not self.is_parquet:
            return []
        with parquet.opened(self.source) as file:
            return file.schema_arrow.names

    def _cells(self, kept: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        line = 0
        for part in parquet.batches(self.source, lambda x: x in kept or not self.fields.is_data(x)):
            columns = dict(zip(part.schema.names, part.columns))
            for index in range(part.num_rows):
                line += 1
                yield line, {name: column[index] for name, column in columns.items()}

    def _from_cells(self, cells: dict[str, Any]) -> dict[str, Any] | str:
        try:
            return {name: x.as_py() for name, x in cells.items() if not self.fields.is_data(name)}
        except (ValueError, OverflowError) as error:
            return f"it cannot be read: {error}"


def _chosen(row: dict[str, Any] | str, names: Sequence[str]) -> dict[str, Any]:
    return {} if isinstance(row, str) else {name: row[name] for name in names if name in row}


def _parse(text: str) -> dict[str, Any] | str:
    if is_garbled(text):
        return "it is not UTF-8 text"
    try:
        row = json.loads(text)
    except json.JSONDecodeError as error:
        return f"it is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError):
        return "it is nested too deeply, or holds a number that is too long"
    if not isinstance(row, dict):
        return f'expected an object such as {{"prompt": "..."}}, found a {type(row).__name__}'
    level = [row]
    for _ in range(_DEEPEST):  # what can just be parsed may be too deep to send or write
        inside = (x for each in level for x in (each.values() if type(each) is dict else each))
        if not (level := [x for x in inside if type(x) in (dict, list)]):
            return row
    return "it is nested too deeply"
