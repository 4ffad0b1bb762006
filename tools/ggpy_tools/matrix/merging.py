"""Columns from CSV files: those of `ggpy test-ops`, of `ggpy ops`, and of test-backend-ops."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ggpy.errors import FileError
from ggpy_tools.conformance.result import Result
from ggpy_tools.console.inputs import Input
from ggpy_tools.console.tables import Table
from ggpy_tools.matrix import formats
from ggpy_tools.matrix.table import Cell, Column, column_of

Row = dict[str, str]

_CASE_COLUMNS = ["backend_name", "op_name", "op_params", "test_mode", "supported", "error_message"]
_TRUTHS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


def merged(columns: Sequence[Column], more: Sequence[Column], source: Path) -> list[Column]:
    """A column whose name is taken is named after its file too."""
    result = list(columns)
    for column in more:
        taken = {x.name for x in result}
        names = [column.name, f"{column.name} in {source.name}"]
        names += [f"{column.name} {number}" for number in range(2, len(taken) + 2)]
        result.append(column._replace(name=next(x for x in names if x not in taken)))
    return result


def read_columns(path: Path) -> list[Column]:
    cases: dict[str, list[Result]] = defaultdict(list)
    summed: dict[str, Column] = {}
    for line, row in _rows(path):
        try:
            if "op_name" in row:
                result = _result(row)
                cases[result.backend].append(result)
            else:
                empty = Column(row["backend"], row["basis"] == "verified", {})
                summed.setdefault(empty.name, empty).cells[row["op"]] = _cell(row)
        except ValueError as error:
            raise FileError(f"{path}, line {line}: {error}") from None
    if not cases and not summed:
        raise FileError(f"{path}: it has no rows")
    return [*summed.values(), *(column_of(name, results, True) for name, results in cases.items())]


def _rows(path: Path) -> Iterator[tuple[int, Row]]:
    with Input(path) as source:
        table = Table(path, io.StringIO(source.read_text()), _is_header)
    if not (names := _spelled(table.names)):
        raise FileError(
            f"{path}: expected the CSV of `ggpy ops`, or one with {', '.join(_CASE_COLUMNS)}"
        )
    for line, cells in table:
        if len(cells) != len(names):
            raise FileError(f"{path}, line {line}: expected {len(names)} cells, found {len(cells)}")
        yield line, dict(zip(names, map(str.strip, cells)))


def _spelled(names: list[str]) -> list[str]:
    return [name.lower().replace(" ", "_") for name in names]


def _is_header(names: list[str]) -> bool:
    return any({*wanted} <= {*_spelled(names)} for wanted in (_CASE_COLUMNS, formats.CSV_COLUMNS))


def _truth(row: Row, name: str) -> bool:
    if row[name].lower() not in _TRUTHS:
        raise ValueError(f"{name} must be 0 or 1; got {row[name]!r}")
    return _TRUTHS[row[name].lower()]


def _count(row: Row, name: str) -> int:
    with contextlib.suppress(ValueError):
        if (number := float(row[name])).is_integer():  # pandas writes 67.0
            return int(number)
    raise ValueError(f"{name} must be a whole number; got {row[name]!r}")


def _result(row: Row) -> Result:
    backend, message = row["backend_name"], row["error_message"]
    supported, tested = _truth(row, "supported"), row["test_mode"] == "test"
    if "passed" in row:
        passed = _truth(row, "passed") if tested and row["passed"] else None
    else:  # ggml's, which has a message for a failure, and no reason for a gap
        backend, passed = f"ggml {backend}", not message if tested and supported else None
        message = message if supported else "ggml gives no reason"
    return Result(backend, row["op_name"], row["op_params"], supported, passed, message)


def _cell(row: Row) -> Cell:
    if row["format"] not in formats.READABLE:
        known = " and ".join(formats.READABLE)
        raise ValueError(f"the format is {row['format']!r}, and this ggpy reads {known}")
    cases, good, decomposed = (_count(row, name) for name in ("cases", "good", "decomposed"))
    if not 0 <= decomposed <= good <= cases:
        raise ValueError(f"{good} of {cases} cases, {decomposed} decomposed, cannot be")
    return Cell(
        cases, good, decomposed, list(filter(None, row["gaps"].split(formats.BETWEEN_GAPS)))
    )
