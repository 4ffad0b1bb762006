"""What `torch.save` writes: a zip of raw storages, and a pickle that makes tensors of them.

The pickle is given none of the functions that it names, only stand-ins that note their arguments.
"""

import collections
import io
import math
import pickle
import pickletools
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ggpy.errors import FileError
from ggpy.formats.checkpoint import StoredTensor, tensor_error
from ggpy.formats.files import map_file

MAGIC = b"PK\x03\x04"

_STORAGES = {
    "torch.FloatStorage": "f32",
    "torch.HalfStorage": "f16",
    "torch.BFloat16Storage": "bf16",
    "torch.DoubleStorage": "f64",
}
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the sizes of the name and the extra field


class _View(NamedTuple):
    """Counted in elements. Nothing in it has been checked."""

    storage: Any
    offset: Any
    shape: Any
    strides: Any


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        match named := f"{module}.{name}":
            case "collections.OrderedDict":
                return collections.OrderedDict
            case "torch._utils._rebuild_tensor_v2":
                return lambda *arguments: _View(*arguments[:4])
            case "torch._utils._rebuild_parameter":
                return lambda tensor, *options: tensor
        if named in _STORAGES:
            return _STORAGES[named]
        raise FileError(
            f"{self._path}: it names {named[:200]!r}; ggpy reads only a dictionary of "
            "floating-point tensors, and runs no code from a file"
        )

    def persistent_load(self, storage: Any) -> tuple[Any, Any]:
        _, dtype, key, *_ = storage
        return dtype, key


def read(path: Path) -> dict[str, StoredTensor]:
    """The dictionary of tensors in the file. Contiguous ones are mapped, not read."""
    try:
        records = _records(path)
        pickled = records["data.pkl"].tobytes()
        for opcode, argument, _ in pickletools.genops(pickled):
            # The unpickler would allocate a table as long as this index.
            if opcode.name.endswith("PUT") and int(argument or 0) > len(pickled):
                raise ValueError("an index in its pickle is out of range")
        views = _Unpickler(path, pickled).load()
    except FileError:
        raise
    except Exception as error:  # `pickle` may raise anything on bad data
        raise FileError(f"{path}: truncated, damaged or not a PyTorch file: {error!r}") from error
    if "byteorder" in records and records["byteorder"].tobytes() != b"little":
        raise FileError(f"{path}: not little-endian")
    if not isinstance(views, dict) or not all(isinstance(name, str) for name in views):
        raise FileError(f"{path}: expected a dictionary of tensors by name")
    return {name: _tensor(path, name, view, records) for name, view in dict.items(views)}


def _records(path: Path) -> dict[str, np.ndarray]:
    """The bytes of each member of the zip, by its name within the top folder."""
    file, records = map_file(path), {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.partition("/")[2]
            if member.compress_type != zipfile.ZIP_STORED:
                raise FileError(f"{path}: a compressed archive; `torch.save` writes plain ones")
            sizes = _LOCAL_HEADER.unpack_from(file.data, member.header_offset)
            start = member.header_offset + _LOCAL_HEADER.size + sum(sizes)
            records[name] = file[start : start + member.file_size]
            if name == "data.pkl":
                archive.read(member)  # verifies its checksum
    return records


def _tensor(path: Path, name: str, view: Any, records: dict[str, np.ndarray]) -> StoredTensor:
    if not isinstance(view, _View):
        raise FileError(f"{path}: {name[:200]!r} is not a tensor, but a {type(view).__name__}")
    try:
        dtype, key = view.storage
        if dtype not in _STORAGES.values():
            raise TypeError("its storage has no type")
        storage, size = records["data/" + key], int(dtype[-2:]) // 8
        strides = [size * int(stride) for stride in view.strides]
        # NumPy checks that the view lies within the storage.
        array: np.ndarray = np.ndarray(
            view.shape, f"u{size}", storage, size * int(view.offset), strides
        )
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise tensor_error(path, name, f"does not fit its storage: {error!r}") from error
    if not 0 < math.prod(array.shape) * size <= len(storage):
        raise tensor_error(path, name, f"has the impossible shape {array.shape}")
    values = np.ascontiguousarray(array)
    return StoredTensor(path, name, dtype, values.shape, values.reshape(-1).view(np.uint8))
