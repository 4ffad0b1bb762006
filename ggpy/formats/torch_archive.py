"""What `torch.save` writes: a zip of raw storages, and a pickle that makes tensors of them.

The pickle is given none of the functions that it names, only stand-ins that note their arguments.
"""

import math
import struct
import zipfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ggpy.errors import FileError
from ggpy.formats import pickles
from ggpy.formats.files import map_file
from ggpy.formats.tensors import StoredTensor, tensor_error

MAGIC = b"PK\x03\x04"

_OLD_MAGIC = b"\x80\x02\x8a\x0a"
_STORAGES = {
    "torch.FloatStorage": "f32",
    "torch.HalfStorage": "f16",
    "torch.BFloat16Storage": "bf16",
    "torch.DoubleStorage": "f64",
}
_LONGEST_PICKLE = 1 << 20  # room for 8,000 tensors
_MOST_AXES = 8
_MOST_SHARING = 4
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the sizes of the name and the extra field


class _View(NamedTuple):
    """Counted in elements. Nothing in it has been checked."""

    storage: Any
    offset: Any
    shape: Any
    strides: Any


def _stand_in(path: Path, name: str) -> Any:
    match name:
        case "collections.OrderedDict":
            return dict
        case "torch._utils._rebuild_tensor_v2":
            return lambda *arguments: _View(*arguments[:4])
        case "torch._utils._rebuild_parameter":
            return lambda tensor, *options: tensor
    if name in _STORAGES:
        return _STORAGES[name]
    raise FileError(
        f"{path}: it names {name[:200]!r}; ggpy reads only a dictionary of "
        "floating-point tensors, and runs no code from a file"
    )


def read(path: Path) -> dict[str, StoredTensor]:
    """The dictionary of tensors in the file. Contiguous ones are mapped, not read."""
    try:
        records = _records(path)
        pickled = records["data.pkl"].tobytes()
        views = pickles.load(pickled, partial(_stand_in, path), lambda storage: storage[1:3])
    except FileError:
        raise
    except Exception as error:  # `zipfile` may raise anything on bad data
        raise FileError(f"{path}: truncated, damaged or not a PyTorch file: {error!r}") from error
    if "byteorder" in records and records["byteorder"].tobytes() != b"little":
        raise FileError(f"{path}: not little-endian")
    if not isinstance(views, dict):
        raise FileError(f"{path}: expected a dictionary of tensors by name")
    arrays = {name: _array(path, name, view, records) for name, view in views.items()}
    # Tied weights share a storage, but many copies of one would fill the memory.
    if sum(array.nbytes for _, array in arrays.values()) > _MOST_SHARING * path.stat().st_size:
        raise FileError(f"{path}: its tensors overlap, and are far larger than the file")
    return {name: _tensor(path, name, *typed) for name, typed in arrays.items()}


def _records(path: Path) -> dict[str, np.ndarray]:
    """The bytes of each member of the zip, by its name within the top folder."""
    file, records = map_file(path), {}
    if file[:4].tobytes() == _OLD_MAGIC:
        raise FileError(f"{path}: in the format of PyTorch before 1.6; load and save it again")
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.partition("/")[2]
            if member.compress_type != zipfile.ZIP_STORED:
                raise FileError(f"{path}: a compressed archive; `torch.save` writes plain ones")
            sizes = _LOCAL_HEADER.unpack_from(file.data, member.header_offset)
            start = member.header_offset + _LOCAL_HEADER.size + sum(sizes)
            records[name] = file[start : start + member.file_size]
            if name == "data.pkl":
                if max(member.file_size, member.compress_size) > _LONGEST_PICKLE:
                    raise FileError(f"{path}: its pickle is over {_LONGEST_PICKLE:,} bytes long")
                archive.read(member)  # verifies its checksum
    return records


def _array(
    path: Path, name: str, view: Any, records: dict[str, np.ndarray]
) -> tuple[str, np.ndarray]:
    if not isinstance(view, _View):
        raise FileError(f"{path}: {name[:200]!r} is not a tensor, but a {type(view).__name__}")
    try:
        dtype, key = view.storage
        if dtype not in _STORAGES.values():
            raise TypeError("its storage has no type")
        storage, size = records["data/" + key], int(dtype[-2:]) // 8
        if max(len(view.shape), len(view.strides)) > _MOST_AXES:
            raise ValueError(f"it has more than {_MOST_AXES} axes")
        strides = [size * int(stride) for stride in view.strides]
        # NumPy checks that the view lies within the storage.
        array: np.ndarray = np.ndarray(
            view.shape, f"u{size}", storage, size * int(view.offset), strides
        )
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise tensor_error(path, name, f"does not fit its storage: {error!r}") from error
    if not 0 < math.prod(array.shape) * size <= len(storage):
        raise tensor_error(path, name, f"has the impossible shape {array.shape}")
    return dtype, array


def _tensor(path: Path, name: str, dtype: str, array: np.ndarray) -> StoredTensor:
    values = np.ascontiguousarray(array)
    return StoredTensor(path, name, dtype, values.shape, values.reshape(-1).view(np.uint8))
