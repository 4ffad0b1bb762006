"""Safetensors weights: one file, or shards listed by an index."""

import json
from pathlib import Path

from ggpy.errors import FileError
from ggpy.formats.checkpoint import Settings, StoredTensor, add_tensor, cut_tensor
from ggpy.formats.cursor import LONGEST_TEXT, Cursor
from ggpy.formats.files import read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def list_files(folder: Path) -> list[Path]:
    """The weight files that a folder should hold."""
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        raise FileError(f"{folder}: found neither {SINGLE} nor {INDEX}")
    index = Settings(folder / INDEX, read_json(folder / INDEX))
    names = index.get("weight_map", dict).values()
    for name in names:
        if not isinstance(name, str) or Path(name).name != name:
            raise FileError(f"{index.path}: {name!r} is not the name of a file in this folder")
    return [folder / name for name in sorted(set(names))]


def read(paths: list[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        for tensor in _read_file(path):
            add_tensor(tensors, tensor)
    return tensors


def _read_file(path: Path) -> list[StoredTensor]:
    import safetensors

    cursor = Cursor(path)
    # The library checks the header, but would copy the data, so the mapping is ours.
    try:
        with safetensors.safe_open(path, framework="numpy"):
            pass
    except (safetensors.SafetensorError, OSError) as error:
        raise FileError(f"{path}: truncated or damaged: {error}") from error
    header = json.loads(cursor.text(cursor.number("Q"), LONGEST_TEXT))
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        where = slice(*(cursor.position + offset for offset in entry["data_offsets"]))
        dtype, shape = entry["dtype"].lower(), tuple(entry["shape"])
        tensors.append(cut_tensor(path, cursor.file, name, dtype, shape, where))
    return tensors
