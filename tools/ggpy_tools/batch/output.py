"""The finished results, as JSON Lines or Parquet."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import ggpy as gg
from ggpy.files import check_replaceable, replacing
from ggpy_tools.batch.job import Result
from ggpy_tools.batch.rows import import_arrow

FIELDS = ("line", "output", "output_ids", "logprob", "tokens", "finish", "error")
_GROUP = 16384  # rows of a Parquet file that are held at once


def check(path: Path, sources: Iterable[Path]) -> None:
    """Refuse now what would fail, or do harm, after hours of work."""
    start = b"PAR1" if _is_parquet(path) else b'{"line": '
    check_replaceable(path, "a file of results", start, sources)
    if not path.parent.is_dir():
        raise gg.FileError(f"{path}: its folder does not exist")
    if _is_parquet(path):
        import_arrow(path)


def write(
    path: Path | BinaryIO, results: Callable[[], Iterator[Result]], kept: Sequence[str]
) -> None:
    if not isinstance(path, Path):
        path.writelines(map(_as_line, results()))
        return
    try:
        with replacing(path.resolve()) as temporary:
            if _is_parquet(path):
                _write_parquet(temporary, results, kept)
            else:
                with temporary.open("wb") as file:
                    file.writelines(map(_as_line, results()))
    except OSError as error:
        raise gg.FileError(f"{path}: cannot be written: {error.strerror or error}") from error


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def _as_json(value: Any) -> bytes:
    # Half a surrogate pair comes out as the escape that it was read from.
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="backslashreplace")


def _as_line(result: Result) -> bytes:
    return _as_json(result) + b"\n"


def _write_parquet(
    path: Path, results: Callable[[], Iterator[Result]], kept: Sequence[str]
) -> None:
    arrow = import_arrow(path)
    whole, text = arrow.int64(), arrow.string()
    own = [whole, text, arrow.list_(arrow.int32()), arrow.float64(), whole, text, text]
    present = {name for result in results() for name in result} | {"error"}
    types = {name: _common_type(arrow, results(), name) for name in kept if name in present}
    types = {"line": whole} | types | {x: kind for x, kind in zip(FIELDS, own) if x in present}
    schema = arrow.schema({name: kind or text for name, kind in types.items()})
    with arrow.parquet.ParquetWriter(path, schema) as writer:
        for group in _groups(results()):
            for name in (name for name, kind in types.items() if kind is None):
                for result in (result for result in group if name in result):
                    result[name] = _as_json(result[name]).decode()
            writer.write_table(arrow.Table.from_pylist(group, schema))


def _common_type(arrow: Any, results: Iterator[Result], name: str) -> Any:
    """The type that holds all of a field's values, or None if only JSON text can."""
    schema = arrow.schema([])
    try:
        for group in _groups(results):
            table = arrow.table({name: [result.get(name) for result in group]})
            schema = arrow.unify_schemas([schema, table.schema], promote_options="permissive")
        arrow.parquet.write_table(schema.empty_table(), arrow.BufferOutputStream())
    except (arrow.ArrowException, ValueError, OverflowError):
        return None
    return schema[0].type


def _groups(results: Iterator[Result]) -> Iterator[list[Result]]:
    return iter(lambda: list(itertools.islice(results, _GROUP)), [])
