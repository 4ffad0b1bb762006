"""Checks the output file of `ggpy batch`, and writes the results as JSON Lines, CSV or Parquet."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import ggpy as gg
from ggpy.system.files import check_output, replacing, writing
from ggpy_tools.batch import parquet
from ggpy_tools.batch.journal import Journal
from ggpy_tools.batch.rows import Rows
from ggpy_tools.console.inputs import COMPRESSIONS, Input, format_suffix
from ggpy_tools.console.quoting import for_csv

FIELDS = (
    *("line", "output", "output_ids", "outputs", "logprob", "choice_scores", "tokens", "finish"),
    *("is_greedy", "logprobs", "error"),
)
_GROUP = 16384  # rows of a Parquet file that are held at once
_PARQUET = (".parquet", ".parq", ".pq")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_OTHER_FORMATS = re.compile(
    r"\.(xls[xmb]?|ods|numbers|arrows?|feather|ipc|orc|avro|db|sqlite3?|duckdb|sql|pkl|pickle"
    r"|np[yz]|h5|hdf5|pt|bin|gguf|safetensors|html?|xml|ya?ml|toml|md|pdf|docx?|msgpack"
    r"|zip|tar|tgz|7z|rar|zstd?|lz4|lzma|br|snappy|gzip|progress)"
)
_START_OF_RESULTS = re.compile(
    rb'\{"line": \d+, .*"(tokens|error)": |(\xef\xbb\xbf)?line[,\t].*\berror\r?$'
)


def check_kept(names: Iterable[str]) -> None:
    if clashes := sorted({*names} & {*FIELDS}):
        raise gg.Error(f"--keep: the output has a field {clashes[0]!r} of its own")


def check(path: Path, sources: Iterable[str | Path | None]) -> None:
    suffix, is_compressed = format_suffix(path), path.suffix.lower() in COMPRESSIONS
    if _OTHER_FORMATS.fullmatch(suffix) or (suffix in _PARQUET and is_compressed):
        raise gg.FileError(
            f"{path}: ggpy cannot write this format; name a .parquet file, or a .jsonl, .csv or "
            f".tsv file, which may end in {', '.join(COMPRESSIONS)}"
        )
    if suffix in _PARQUET:
        parquet.import_arrow(path)
    check_output(path, "a file of results", lambda file: _holds_results(path), sources)


def _holds_results(path: Path) -> bool:
    with contextlib.suppress(gg.FileError), Input(path.absolute()) as source:
        with source.open() as file:
            if not (line := file.readline(1 << 28)).startswith(parquet.MAGIC):
                return bool(_START_OF_RESULTS.match(line))
        with parquet.opened(source) as table:
            names = table.schema_arrow.names
            return (names[0], names[-1]) == ("line", "error")
    return False


def write(path: Path, journal: Journal, rows: Rows, kept: Sequence[str]) -> None:
    suffix = format_suffix(path)
    with writing(path), replacing(path.resolve()) as temporary, contextlib.ExitStack() as stack:
        raw = stack.enter_context(temporary.open("wb", buffering=0))
        raw.name = path.name  # gzip stores it, for unpacking
        file: IO[bytes] = stack.enter_context(io.BufferedWriter(raw))
        if suffix in _PARQUET:
            return _write_parquet(file, journal, rows, kept)
        if compression := COMPRESSIONS.get(path.suffix.lower()):
            file = stack.enter_context(compression.module.open(file, "wb"))
        # Without the mark, Excel reads CSV in the system's code page.
        encoding = "utf-8-sig" if suffix in _DELIMITERS and not compression else "utf-8"
        text = stack.enter_context(io.TextIOWrapper(file, encoding, "backslashreplace", ""))
        results = (
            {"line": line} | fields | result
            for (line, result), fields in zip(journal, rows.kept(kept), strict=True)
        )
        if suffix in _DELIMITERS:
            names = ["line", *kept, *_own_fields(journal)]
            writer = csv.writer(text, delimiter=_DELIMITERS[suffix])
            writer.writerow(map(for_csv, names))
            writer.writerows([_as_cell(row.get(name)) for name in names] for row in results)
        else:
            text.writelines(as_json(result) + "\n" for result in results)


def as_json(value: Any) -> str:
    # Half a surrogate pair comes out as the escape that it was read from.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _as_cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else as_json(value)
    is_number = re.fullmatch(r"-[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?", value)
    return value if is_number else for_csv(value)


def _own_fields(journal: Journal) -> list[str]:
    present = {name for _, result in journal for name in result} | {"error"}
    return [name for name in FIELDS if name in present]


def _own_types(arrow: Any) -> dict[str, Any]:
    whole, real, text = arrow.int64(), arrow.float64(), arrow.string()
    token = {"id": arrow.int32(), "token": text, "logprob": real}
    logprobs = arrow.list_(arrow.struct(token | {"top_logprobs": arrow.list_(arrow.struct(token))}))
    shared = {"tokens": whole, "logprobs": logprobs}
    reply = {"output": text, "output_ids": arrow.list_(arrow.int32()), "finish": text} | shared
    score = {"logprob": real, "is_greedy": arrow.bool_()} | shared
    lists = {"outputs": reply, "choice_scores": score}
    types = {name: arrow.list_(arrow.struct(fields)) for name, fields in lists.items()}
    return types | reply | score | {"line": whole, "error": text}


def _write_parquet(file: IO[bytes], journal: Journal, rows: Rows, kept: Sequence[str]) -> None:
    arrow = parquet.import_arrow(file)
    types = _own_types(arrow)
    own = arrow.schema([(name, types[name]) for name in ["line", *_own_fields(journal)]])
    results = ({"line": line} | result for line, result in journal)
    with contextlib.ExitStack() as stack:
        writer = None
        tables: Iterable[Any] = _kept_tables(arrow, rows, kept) if kept else itertools.repeat(None)
        for fields in tables:
            size = _GROUP if fields is None else fields.num_rows
            if not (group := list(itertools.islice(results, size))):
                break
            table = arrow.Table.from_pylist(group, own)
            for place, name in enumerate(kept, 1):
                table = table.add_column(place, fields.field(name), fields[name])
            writer = writer or stack.enter_context(arrow.parquet.ParquetWriter(file, table.schema))
            writer.write_table(table)


def _kept_tables(arrow: Any, rows: Rows, kept: Sequence[str]) -> Iterator[Any]:
    """The kept fields, some rows at a time. Parquet's columns are copied, and so never change."""
    if rows.is_parquet:
        parts = parquet.batches(rows.source, kept.__contains__)
        while some := list(itertools.islice(parts, _GROUP // parquet.BATCH)):
            yield arrow.Table.from_batches(some)
    else:
        table = arrow.table({name: _column(arrow, rows, name) for name in kept})
        yield from (table.slice(start, _GROUP) for start in range(0, len(table), _GROUP))


def _column(arrow: Any, rows: Rows, name: str) -> Any:
    """In the type that Arrow finds for the values, or else as their JSON."""
    values = [fields.get(name) for fields in rows.kept([name])]
    try:
        column = arrow.array(values)
        # Parquet lacks some of Arrow's types, such as a struct with no fields.
        arrow.parquet.write_table(arrow.table({name: column[:0]}), arrow.BufferOutputStream())
    except (arrow.ArrowException, ValueError, OverflowError):
        column = arrow.array([None if value is None else as_json(value) for value in values])
    return column
