"""A caller's values as NumPy arrays, whichever library they come from."""

import mmap
import sys
from typing import Any

import numpy as np

from ggpy.errors import ShapeError
from ggpy.graph import dtypes

_DLPACK_CPU = 1


def as_numbers(who: str, value: Any) -> np.ndarray:
    """`value` as an array of real numbers, without a copy where it is one already."""
    if type(value) is not np.ndarray and _has_gaps(value):
        raise ShapeError(f"{who}: some values are masked or null; fill them in first")
    try:
        array = _as_array(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ShapeError(f"{who}: expected an array of numbers ({error})") from None
    if array.dtype.kind not in "fiub" and array.dtype.name != "bfloat16":
        came = type(value).__name__ if array.ndim == 0 else f"an array of {array.dtype}"
        raise ShapeError(f"{who}: expected real numbers, got {came}")
    return array


def _has_gaps(value: Any) -> bool:
    """NumPy's masked arrays and Arrow's nulls would both turn into ordinary numbers."""
    if isinstance(value, np.ndarray):
        return np.ma.is_masked(value)
    nulls = getattr(value, "null_count", 0)
    return isinstance(nulls, int) and nulls > 0


def _as_array(value: Any) -> np.ndarray:
    if _is_torch(value):
        torch = sys.modules["torch"]
        if value.dtype == torch.bfloat16:  # which torch cannot hand to NumPy
            bits = value.detach().resolve_neg().view(torch.int16).numpy(force=True)
            return bits.view(dtypes.numpy_type("bf16"))
        return value.numpy(force=True)
    if is_on_a_device(value):
        return np.from_dlpack(value, device="cpu")
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value)


def _is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_on_a_device(value: Any) -> bool:
    """Whether this is a DLPack array outside the host's memory."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return False
    try:
        return value.__dlpack_device__()[0] != _DLPACK_CPU
    except (BufferError, RuntimeError, TypeError, ValueError):
        return False  # DLPack cannot describe it, though NumPy may still read it


def detached(value: Any) -> Any:
    """DLPack refuses a torch tensor that requires a gradient."""
    return value.detach() if _is_torch(value) else value


def is_immutable(array: np.ndarray) -> bool:
    """Whether the memory itself is read-only, and not just this view of it."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        if isinstance(owner, memoryview):
            owner = owner.obj
        elif owner.flags.writeable or owner.base is None:
            return not owner.flags.writeable
        else:
            owner = owner.base
    return isinstance(owner, bytes | mmap.mmap) and memoryview(owner).readonly
