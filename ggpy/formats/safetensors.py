"""A safetensors file."""

import json
from pathlib import Path

from ggpy.errors import FileError
from ggpy.formats.cursor import LONGEST_TEXT, Cursor
from ggpy.formats.tensors import StoredTensor, cut_tensor


def read(path: Path) -> dict[str, StoredTensor]:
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
    tensors = {}
    for name, entry in header.items():
        where = slice(*(cursor.position + offset for offset in entry["data_offsets"]))
        dtype, shape = entry["dtype"].lower(), tuple(entry["shape"])
        tensors[name] = cut_tensor(path, cursor.file, name, dtype, shape, where)
    return tensors
