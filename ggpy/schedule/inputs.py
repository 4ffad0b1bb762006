"""A call's inputs: checking them, and sending them to the backends that read them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ggpy.errors import ShapeError
from ggpy.graph import dtypes
from ggpy.graph.tensor import Tensor
from ggpy.schedule.binding import InputBlock

_ON_THE_HOST = 1  # DLPack's device type


class Inputs:
    def __init__(self, tensors: Mapping[str, Tensor], blocks: Iterable[InputBlock]) -> None:
        self._tensors = tensors
        self._blocks = [block for block in blocks if block.staging.size]
        self._kinds = {name: (x.shape, dtypes.numpy_type(x.dtype)) for name, x in tensors.items()}
        self._staged: dict[str, list[np.ndarray]] = {name: [] for name in tensors}
        for block in self._blocks:
            for tensor, start in block.starts.items():
                shape, kind = self._kinds[str(tensor.name)]
                values = block.staging[start : start + tensor.nbytes]
                self._staged[str(tensor.name)].append(values.view(kind).reshape(shape))

    def accept(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Each input as a NumPy array of its type, or as it came if it lies on some device."""
        if not isinstance(given, dict) and not isinstance(given, Mapping):
            raise ShapeError(f"plan: inputs are given by name; got a {type(given).__name__}")
        if given.keys() != self._tensors.keys():
            faults = [f"{name!r} is missing" for name in self._tensors if name not in given]
            faults += [f"{name!r} is unknown" for name in given if name not in self._tensors]
            takes = ", ".join(self._tensors) or "no inputs"
            raise ShapeError(f"plan: the input {' and '.join(faults)}; it takes {takes}")
        values = dict(given)
        for name, value in given.items():
            if type(value) is not np.ndarray or (value.shape, value.dtype) != self._kinds[name]:
                values[name] = _converted(self._tensors[name], value)
        return values

    def send(self, values: Mapping[str, Any]) -> None:
        remote = {}
        for name, value in values.items():
            if isinstance(value, np.ndarray):
                for staged in self._staged[name]:
                    staged[...] = value
            else:
                remote[self._tensors[name]] = value
        for block in self._blocks:
            if not remote or block.starts.keys() - remote.keys():
                block.backend.write(block.buffer, block.staging)
            for tensor, value in remote.items():
                wanted = tensor.size and tensor in block.starts
                if wanted and not block.backend.adopt(block.part(tensor), tensor, value):
                    block.backend.write(block.part(tensor), on_the_host(tensor, value))


def on_the_host(tensor: Tensor, value: Any) -> np.ndarray:
    """An accepted input as a NumPy array."""
    if isinstance(value, np.ndarray):
        return value
    who = f"input {tensor.name!r}"
    return np.ascontiguousarray(dtypes.convert(who, _from_dlpack(who, value), tensor.dtype))


def _converted(tensor: Tensor, value: Any) -> Any:
    who = f"input {tensor.name!r}"
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack_device__"):
        if value.__dlpack_device__()[0] != _ON_THE_HOST and hasattr(value, "shape"):
            _check_shape(who, tensor, tuple(value.shape))
            return value
        value = _from_dlpack(who, value)
    array = dtypes.as_numbers(who, value)
    _check_shape(who, tensor, array.shape)
    return dtypes.convert(who, array, tensor.dtype)


def _check_shape(who: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if shape != tensor.shape:
        raise ShapeError(f"{who}: expected the shape {tensor.shape}, got {shape}")


def _from_dlpack(who: str, value: Any) -> np.ndarray:
    try:
        on_host = value.__dlpack_device__()[0] == _ON_THE_HOST
        return np.from_dlpack(value) if on_host else np.from_dlpack(value, device="cpu")
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ShapeError(f"{who}: cannot be read through DLPack ({error})") from None
