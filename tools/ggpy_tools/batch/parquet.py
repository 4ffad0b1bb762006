"""Reading and writing Parquet. pyarrow is an extra, so it is imported on first use."""

import base64
import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import ggpy as gg
from ggpy_tools.console.inputs import Input

MAGIC = b"PAR1"
BATCH = 1024  # rows that are read at once


def import_arrow(source: object) -> ModuleType:
    try:
        import pyarrow.parquet
    except ImportError:
        raise gg.FileError(f'{source}: Parquet needs pyarrow: pip install ".[parquet]"') from None
    return pyarrow


@contextlib.contextmanager
def opened(source: Input) -> Iterator[Any]:
    arrow = import_arrow(source)
    try:
        with source.open() as stream, arrow.parquet.ParquetFile(stream) as file:
            yield file
    except arrow.ArrowException as error:
        raise gg.FileError(f"{source}: {error}") from error


def batches(source: Input, is_wanted: Callable[[str], bool]) -> Iterator[Any]:
    with opened(source) as file:
        columns = list(filter(is_wanted, file.schema_arrow.names))
        for part in file.iter_batches(BATCH, columns=columns):
            source.check_unchanged()
            yield part.select(columns)  # "a.b" also brings a struct "a"


def without_nulls(value: Any) -> Any:
    """A struct has every field that any row has, and a template asks which a message has."""
    if isinstance(value, dict):
        kept = {x: each for x, each in value.items() if each is not None or x == "content"}
        return {name: without_nulls(each) for name, each in kept.items()}
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # a map
        return without_nulls(dict(value))
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(without_nulls, value))
    return value


def as_json(scalar: Any) -> Any:
    """A value that JSON can hold, with nothing lost."""
    import pyarrow

    if not scalar.is_valid:
        return None
    if isinstance(scalar, pyarrow.DictionaryScalar):
        return as_json(scalar.value)
    if isinstance(scalar, pyarrow.StructScalar):
        return {name: as_json(each) for name, each in scalar.items()}
    if isinstance(scalar, pyarrow.MapScalar):
        return [[as_json(pair[0]), as_json(pair[1])] for pair in scalar.values]
    if isinstance(scalar, pyarrow.ListScalar):
        return list(map(as_json, scalar.values))
    try:
        is_fine = getattr(scalar.type, "unit", None) == "ns" and scalar.value % 1000
        value = scalar.cast(pyarrow.string()).as_py() if is_fine else scalar.as_py()
    except UnicodeDecodeError:
        value = scalar.as_buffer().to_pybytes()
    except (ValueError, OverflowError):  # a date that Python cannot hold
        value = scalar.value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if isinstance(value, bool | int | float | list | dict) else str(value)
