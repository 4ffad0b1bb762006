"""The rows of a JSON Lines or Parquet file."""

import contextlib
import hashlib
import json
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import ggpy as gg
from ggpy.formats.files import is_garbled, open_text

PROMPT_FIELDS = ("prompt", "messages", "text")
LONGEST_LINE = 1 << 26  # characters
_DEEPEST = 64


class Request(NamedTuple):
    """What the model is asked for one row."""

    line: int
    prompt: Any = None
    completion: Any = None
    problem: str | None = None  # why the row is bad, if reading it shows that


class Rows:
    """Read again for each pass, so that a file may be larger than memory."""

    def __init__(self, path: Path, field: str | None) -> None:
        self.path = path
        self._fields = PROMPT_FIELDS if field is None else (field,)
        self._stamp = self._read_stamp()
        with self._reading(), path.open("rb") as file:
            self._is_parquet = file.read(4) == b"PAR1"
        self.unit = "row" if self._is_parquet else "line"

    def survey(self) -> tuple[int, str]:
        """How many rows there are, and a digest of what they ask. One at least must be good."""
        count, good, digest, first = 0, False, hashlib.sha256(), None
        for count, request in enumerate(self.requests(), 1):  # noqa: B007
            digest.update(json.dumps(request[:3], default=str).encode())
            first, good = first or request, good or not request.problem
        if first is None:
            raise gg.FileError(f"{self.path}: the file has no rows")
        if not good:
            raise gg.FileError(
                f"{self.path}: no row can be used; {self.unit} {first.line}: {first.problem}"
            )
        return count, digest.hexdigest()

    def requests(self) -> Iterator[Request]:
        for line, row in self._records([*self._fields, "completion"]):
            if isinstance(row, str):
                yield Request(line, problem=row)
            elif found := [row[name] for name in self._fields if row.get(name) is not None]:
                yield Request(line, found[0], row.get("completion"))
            else:
                wanted = " or ".join(map(repr, self._fields))
                yield Request(line, problem=f"it has no {wanted}; --field names the prompt's field")

    def kept(self, names: Sequence[str]) -> Iterator[dict[str, Any]]:
        """These fields of each row, where it has them."""
        for _, row in self._records(names):
            yield {} if isinstance(row, str) else {name: row[name] for name in names if name in row}

    def _records(self, names: Sequence[str]) -> Iterator[tuple[int, dict[str, Any] | str]]:
        """Each row's number, and its fields or what is wrong with it."""
        for record in self._parquet_records(names) if self._is_parquet else self._json_records():
            if self._read_stamp() != self._stamp:
                raise gg.FileError(f"{self.path}: the file changed while the job was running")
            yield record

    def _json_records(self) -> Iterator[tuple[int, dict[str, Any] | str]]:
        with open_text(self.path) as file:
            for line, text in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
                if len(text) == LONGEST_LINE and not text.endswith("\n"):
                    while (rest := file.readline(LONGEST_LINE)) and not rest.endswith("\n"):
                        pass
                    yield line, f"it is longer than {LONGEST_LINE} characters"
                elif line == 1 and text.strip() in ("[", "{"):
                    raise gg.FileError(
                        f"{self.path}: expected one JSON object on each line, "
                        "but this is one value spread over many"
                    )
                elif text := text.lstrip("\ufeff").strip():  # joined files have a mark each
                    yield line, _parse(text)

    def _parquet_records(self, names: Sequence[str]) -> Iterator[tuple[int, dict[str, Any] | str]]:
        arrow = import_arrow(self.path)
        with self._reading(arrow.ArrowException), arrow.parquet.ParquetFile(self.path) as file:
            columns = [name for name in dict.fromkeys(names) if name in file.schema_arrow.names]
            line = 0
            for part in file.iter_batches(1024, columns=columns):
                for index in range(part.num_rows):
                    line += 1
                    try:
                        row = {name: part[name][index].as_py() for name in columns}
                    except (ValueError, OverflowError) as error:
                        yield line, f"it cannot be read: {error}"
                    else:
                        yield line, row

    def _read_stamp(self) -> tuple[int, int]:
        with self._reading():
            status = os.stat(self.path)
        if not stat.S_ISREG(status.st_mode):
            raise gg.FileError(f"{self.path}: not a regular file, and the rows are read twice")
        return status.st_size, status.st_mtime_ns

    @contextlib.contextmanager
    def _reading(self, failure: type[Exception] = OSError) -> Iterator[None]:
        try:
            yield
        except (OSError, failure) as error:
            raise gg.FileError(f"{self.path}: {getattr(error, 'strerror', 0) or error}") from error


def import_arrow(path: Path) -> ModuleType:
    try:
        import pyarrow.parquet
    except ImportError:
        raise gg.FileError(f'{path}: Parquet needs pyarrow: pip install ".[parquet]"') from None
    return pyarrow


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
