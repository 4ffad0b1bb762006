"""GGUF files, whole or split into shards."""

import itertools
import re
from pathlib import Path
from typing import Any, NamedTuple

from ggpy.errors import FileError
from ggpy.formats.cursor import LONGEST_TEXT, Cursor
from ggpy.formats.encodings import measure
from ggpy.formats.settings import Settings
from ggpy.formats.tensors import Tensors, add_tensor, cut_tensor, tensor_error
from ggpy.rounding import round_up

MAGIC = b"GGUF"

_ALIGNMENT = 32
_MOST_ENTRIES = 1 << 16  # of settings, and of tensors
_MOST_VALUES = 1 << 21  # in an array
_STRING, _ARRAY = 8, 9
# Value type -> `struct` code.
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf")


class _Entry(NamedTuple):
    offset: int
    size: int
    name: str
    dtype: str
    shape: tuple[int, ...]


class _Header(NamedTuple):
    cursor: Cursor  # at its end
    metadata: Settings
    entries: list[_Entry]  # by their offsets

    def is_padded_to(self, alignment: int) -> bool:
        end = max((entry.offset + entry.size for entry in self.entries), default=0)
        padded = round_up(self.cursor.position, alignment) + round_up(end, alignment)
        aligned = not any(entry.offset % alignment for entry in self.entries)
        return aligned and padded == len(self.cursor.file)


def read(path: Path) -> tuple[Settings, Tensors]:
    """The metadata and tensors of a file, or of all the shards of which it is one."""
    header = _read_header(path)
    if header.metadata.get("split.count", int, 0) > 1:
        return _read_shards(path, header.metadata.size("split.count"))
    return header.metadata, _tensors(header, _ALIGNMENT)


def _read_shards(path: Path, count: int) -> tuple[Settings, Tensors]:
    name = _SHARD_NAME.fullmatch(path.name)
    if name is None:
        raise FileError(
            f"{path}: this is one of {count} shards, so its name must end in "
            f"-00001-of-{count:05}.gguf or the like"
        )
    headers = []
    tensors: Tensors = {}
    for index in range(count):
        shard = _read_header(path.with_name(f"{name[1]}-{index + 1:05}-of-{count:05}.gguf"))
        if shard.metadata.get("split.no", int) != index:
            raise shard.metadata.error("split.no", f"its name says {index}")
        headers.append(shard.metadata)
        # The `gguf` package pads every shard to an alignment that it states only in the first.
        first = headers[0].size("general.alignment", _ALIGNMENT)
        alignment = first if shard.is_padded_to(first) else _ALIGNMENT
        for tensor in _tensors(shard, alignment).values():
            add_tensor(tensors, tensor)
    if headers[0].get("split.tensors.count", int) != len(tensors):
        raise headers[0].error("split.tensors.count", f"the shards hold {len(tensors)}")
    return headers[0], tensors


def _read_header(path: Path) -> _Header:
    cursor = Cursor(path)
    if cursor.take(4) != MAGIC:
        raise FileError(f"{path}: not a GGUF file")
    version = cursor.number("I")
    if version not in (2, 3):
        raise FileError(f"{path}: GGUF version {version}; ggpy reads 2 and 3, little-endian")
    tensor_count, key_count = cursor.numbers("Q", 2)
    cursor.reading = f"a header of {key_count} settings and {tensor_count} tensors"
    cursor.expect(8 * (tensor_count + key_count))
    cursor.at_most(max(tensor_count, key_count), _MOST_ENTRIES, "of one kind")

    metadata = _read_metadata(cursor, key_count)
    return _Header(cursor, metadata, sorted(_read_entry(cursor) for _ in range(tensor_count)))


def _tensors(header: _Header, default_alignment: int) -> Tensors:
    (cursor, metadata, entries), path = header, header.cursor.path
    alignment = metadata.size("general.alignment", default_alignment)
    if alignment.bit_count() != 1:
        raise metadata.error("general.alignment", "expected a power of two")
    data_start = round_up(cursor.position, alignment)

    tensors: Tensors = {}
    for offset, size, name, dtype, shape in entries:
        if offset % alignment:
            raise tensor_error(path, name, f"lies at {offset}, not a multiple of {alignment}")
        where = slice(data_start + offset, data_start + offset + size)
        add_tensor(tensors, cut_tensor(path, cursor.file, name, dtype, shape, where))
    for before, after in itertools.pairwise(entries):
        if before.offset + before.size > after.offset:
            raise tensor_error(path, after.name, f"overlaps {before.name!r}")
    return tensors


def _read_metadata(cursor: Cursor, count: int) -> Settings:
    values: dict[str, Any] = {}
    for _ in range(count):
        cursor.reading = "a setting's name"
        key = cursor.text(cursor.number("Q"))
        cursor.reading = f"the setting {key[:200]!r}"
        if key in values:
            raise FileError(f"{cursor.path}: {cursor.reading} appears twice")
        kind = cursor.number("I")
        if kind == _ARRAY:
            values[key] = _read_values(cursor, cursor.number("I"), cursor.number("Q"))
        elif kind == _STRING:
            values[key] = cursor.text(cursor.number("Q"), LONGEST_TEXT)
        else:
            (values[key],) = _read_values(cursor, kind, 1)
    return Settings(cursor.path, values)


def _read_values(cursor: Cursor, kind: int, count: int) -> list[Any]:
    cursor.at_most(count, _MOST_VALUES, "values")
    if kind in _NUMBERS:
        return list(cursor.numbers(_NUMBERS[kind], count))
    if kind == _STRING:
        cursor.expect(8 * count)
        return cursor.texts(count)
    raise FileError(f"{cursor.path}: {cursor.reading} has the unsupported value type {kind}")


def _read_entry(cursor: Cursor) -> _Entry:
    cursor.reading = "a tensor's name"
    name = cursor.text(cursor.number("Q"))
    cursor.reading = f"tensor {name[:200]!r}"
    rank = cursor.number("I")
    if rank > 4:
        raise tensor_error(cursor.path, name, f"has {rank} axes; GGUF allows 4")
    shape = cursor.numbers("q", rank)[::-1] or (1,)
    dtype, size = measure(cursor.path, name, cursor.number("I"), shape)
    return _Entry(cursor.number("Q"), size, name, dtype, shape)
