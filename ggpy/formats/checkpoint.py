"""What every format is read into: settings and tensors, asked for by their GGUF names."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ggpy.errors import FileError

Value = TypeVar("Value")

_KIND_NAMES = {
    int: "an integer",
    float: "a number",
    str: "a string",
    bool: "true or false",
    dict: "an object",
    list: "a list",
}


@dataclass(frozen=True)
class Settings:
    """A file's metadata, checked as it is read. A null value counts as absent."""

    path: Path
    values: Mapping[str, Any]
    prefix: str = ""

    def __contains__(self, key: str) -> bool:
        return self.values.get(self.prefix + key) is not None

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        """The value under `key`, which must be there unless it has a default."""
        if key not in self:
            if default is None:
                raise FileError(f"{self.path}: the setting {self.prefix}{key} is missing")
            return default
        value = self.values[self.prefix + key]
        if kind is float and type(value) is int and abs(value) < 2**63:
            value = float(value)
        if type(value) is not kind:
            raise self.error(key, f"expected {_KIND_NAMES.get(kind, kind.__name__)}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, int, default)
        if not 0 < value < 2**31:
            raise self.error(key, "expected a positive 32-bit integer")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, float, default)
        # Null means "derive it" for a size, but a constant has nothing to be derived from.
        if not 1e-30 <= value <= 1e30 or self.values.get(self.prefix + key, value) is None:
            raise self.error(key, "expected a positive number, from 1e-30 to 1e30")
        return value

    def of_layer(self, key: str, index: int) -> int:
        """A layer's entry in a list of counts or flags."""
        values = self.get(key, list)
        if index >= len(values) or not isinstance(values[index], int):
            raise self.error(key, "expected an integer for each layer")
        return int(values[index])

    def allow_only(self, key: str, *allowed: object) -> None:
        """Refuse an option that would change the numbers if it were ignored."""
        if key in self and self.values[self.prefix + key] not in allowed:
            choices = " or ".join(map(repr, allowed))
            raise self.error(key, f"ggpy supports only {choices}" if allowed else "not supported")

    def error(self, key: str, problem: str) -> FileError:
        value = reprlib.repr(self.values.get(self.prefix + key))
        return FileError(f"{self.path}: {self.prefix}{key} is {value}: {problem}")


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor where it lies: `data` is its bytes, and `shape` is in NumPy's order."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    data: np.ndarray

    @property
    def originals(self) -> list["StoredTensor"]:
        """The file's tensors that it is made of. Their `data` costs nothing to ask for."""
        return [self]

    def error(self, problem: str) -> FileError:
        return tensor_error(self.path, self.name, problem)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model's files. `tensors` has the file's own names; `stored_name` maps GGUF's to them."""

    path: Path
    architecture: str
    settings: Settings
    tensors: Mapping[str, StoredTensor]
    stored_name: Callable[[str], str] = str
    stop_tokens: frozenset[int] = frozenset()
    # The folder that may hold tokenizer.json, and whether tokens are plain bytes instead.
    tokenizer_folder: Path | None = None
    tokens_are_bytes: bool = False


def tensor_error(path: Path, name: str, problem: str) -> FileError:
    return FileError(f"{path}: tensor {name[:200]!r} {problem}")


def cut_tensor(
    path: Path, file: np.ndarray, name: str, dtype: str, shape: tuple[int, ...], where: slice
) -> StoredTensor:
    """The tensor that lies at `where` in a mapped file."""
    if where.stop > len(file):
        raise tensor_error(
            path, name, f"ends at byte {where.stop}, but the file is truncated at {len(file)}"
        )
    return StoredTensor(path, name, dtype, shape, file[where])


def add_tensor(tensors: dict[str, StoredTensor], tensor: StoredTensor) -> None:
    if tensors.setdefault(tensor.name, tensor) is not tensor:
        raise tensor.error("appears twice")
