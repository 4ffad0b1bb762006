"""rwkv.cpp's files: six integers, then each tensor's header and data in turn."""

from pathlib import Path

from ggpy.errors import FileError
from ggpy.formats.cursor import Cursor
from ggpy.formats.encodings import FLOATS, measure
from ggpy.formats.settings import Settings
from ggpy.formats.tensors import StoredTensor, Tensors, add_tensor, cut_tensor, tensor_error

MAGIC = b"fmgg"

# rwkv.cpp's type id -> ggml's.
_TYPES = {0: 0, 1: 1, 2: 2, 3: 3, 7: 6, 8: 7, 9: 8}


def read(path: Path) -> tuple[Settings, Tensors]:
    """The header's sizes, under GGUF's keys, and the tensors."""
    cursor = Cursor(path)
    _, version, vocabulary, width, layers, _ = cursor.numbers("i", 6)
    if version not in (100, 101):
        raise FileError(f"{path}: rwkv.cpp version {version}; ggpy reads 100 and 101")
    tensors: Tensors = {}
    while cursor.remaining:
        tensor = _read_tensor(cursor)
        if version == 100 and tensor.dtype not in FLOATS:
            raise tensor.error("is quantised in version 100's retired layout: quantise it again")
        add_tensor(tensors, tensor)
    sizes = {"vocab_size": vocabulary, "embedding_length": width, "block_count": layers}
    return Settings(path, sizes), tensors


def _read_tensor(cursor: Cursor) -> StoredTensor:
    cursor.reading = "a tensor's header"
    rank, name_size, type_id = cursor.numbers("i", 3)
    if not 1 <= rank <= 4:
        raise FileError(
            f"{cursor.path}: damaged: a tensor at byte {cursor.position} has {rank} axes"
        )
    shape = cursor.numbers("i", rank)[::-1]
    name = cursor.text(name_size)
    if type_id not in _TYPES:
        raise tensor_error(cursor.path, name, f"has the removed or unknown type {type_id}")
    dtype, size = measure(cursor.path, name, _TYPES[type_id], shape)
    where = slice(cursor.position, cursor.position + size)
    cursor.position = where.stop
    return cut_tensor(cursor.path, cursor.file, name, dtype, shape, where)
