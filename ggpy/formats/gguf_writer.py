"""Writing GGUF: the `gguf` package lays out the header, and tensors follow a few rows at a time."""

import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from ggpy.errors import FileError
from ggpy.formats import encodings
from ggpy.formats.tensors import Stack, StoredTensor
from ggpy.system.files import replacing, writing

TERNARY = ("tq1_0", "tq2_0")

_TERNARY_SLACK = 2.0**-7  # of the scale: room for a source that was rounded to BF16 or Q8_0
_BF16_OVERFLOW = 2.0**128 - 2.0**119


@dataclass(frozen=True)
class Entry:
    """A tensor to write. `stored` has its values in any type, and is converted to `dtype`."""

    name: str
    dtype: str
    stored: StoredTensor

    @property
    def size(self) -> int:
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind_of(self.dtype)]
        return math.prod(self.stored.shape) // block_values * block_bytes


def kind_of(dtype: str) -> GGMLQuantizationType:
    return GGMLQuantizationType[dtype.upper()]


def write(
    path: Path,
    metadata: Mapping[str, Any],
    entries: Sequence[Entry],
    report: Callable[[int, int], None],
) -> None:
    """Write the whole file or nothing. Calls `report(bytes_done, total_bytes)` as it goes."""
    done, total = 0, sum(entry.size for entry in entries)
    with writing(path):
        target = path.resolve()
        if (free := shutil.disk_usage(target.parent).free) < total:
            raise FileError(f"{path}: needs {total >> 20} MiB, and the disk has {free >> 20} free")
        with replacing(target) as temporary:
            _write_header(temporary, metadata, entries)
            with temporary.open("ab") as file:
                for entry in entries:
                    file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
                    for chunk in _chunks(entry.stored, entry.dtype):
                        done += file.write(np.ascontiguousarray(chunk).data)
                        report(done, total)
                file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


def _write_header(path: Path, metadata: Mapping[str, Any], entries: Sequence[Entry]) -> None:
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key == "general.architecture" or value in (None, []):
            continue
        if isinstance(value, list):
            items = list(map(_encoded, value)) if isinstance(value[0], str) else value
            writer.add_key_value(key, items, GGUFValueType.ARRAY, _value_type(value, signed=True))
        else:
            writer.add_key_value(key, _encoded(value), _value_type([value], signed=False))
    for entry in entries:
        writer.add_tensor_info(
            entry.name, entry.stored.shape, np.dtype(np.float32), entry.size, kind_of(entry.dtype)
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _encoded(value: Any) -> Any:
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value


def _value_type(values: list[Any], signed: bool) -> GGUFValueType:
    """llama.cpp insists on a key's type: counts are unsigned, and lists of integers are signed."""
    if type(values[0]) is not int:
        return GGUFValueType.get_type(values[0])
    least, most = min(values), max(values)
    if least >= 0 and (not signed or most >= 2**31):
        return GGUFValueType.UINT32 if most < 2**32 else GGUFValueType.UINT64
    return GGUFValueType.INT32 if least >= -(2**31) and most < 2**31 else GGUFValueType.INT64


def _chunks(stored: StoredTensor, dtype: str) -> Iterator[np.ndarray]:
    if isinstance(stored, Stack):
        for expert in stored.parts:
            yield from _chunks(expert, dtype)
        return
    columns = stored.shape[-1]
    rows = stored.data.reshape(math.prod(stored.shape[:-1]), -1)
    chunk_rows = max(1, encodings.CHUNK_VALUES // columns)
    for start in range(0, len(rows), chunk_rows):
        part = rows[start : start + chunk_rows]
        if stored.dtype == dtype:
            yield part
            continue
        chunk = StoredTensor(stored.path, stored.name, stored.dtype, (len(part), columns), part)
        values = encodings.to_f32(chunk)
        _check_fit(stored, values, dtype)
        yield gguf.quantize(values, kind_of(dtype))


def _check_fit(stored: StoredTensor, values: np.ndarray, dtype: str) -> None:
    if dtype == "f32":
        return
    sizes = np.abs(values)
    peak = sizes.max()
    if not peak < (_BF16_OVERFLOW if dtype == "bf16" else encodings.F16_OVERFLOW):
        wider = "bf16 or f32" if peak < _BF16_OVERFLOW else "f32"
        raise stored.error(f"holds {peak:g}, which does not fit in {dtype}; convert to {wider}")
    if dtype in TERNARY:
        blocks = sizes.reshape(-1, gguf.GGML_QUANT_SIZES[kind_of(dtype)][0])
        scales = blocks.max(axis=1, keepdims=True)
        if (np.minimum(blocks, scales - blocks) > _TERNARY_SLACK * scales).any():
            raise stored.error(
                f"is not ternary, and {dtype} keeps only -1, 0 and 1 times a scale; convert to q8_0"
            )
