"""Element types: their names and sizes, and checked conversion between the plain ones."""

import contextlib
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ggpy.errors import ShapeError
from ggpy.quant.decoders import FORMATS, GROUP


class Block(NamedTuple):
    """The unit of storage of a type: so many values in so many bytes."""

    values: int
    nbytes: int


PLAIN = {"f32": Block(1, 4), "f16": Block(1, 2), "bf16": Block(1, 2), "i32": Block(1, 4)}
QUANTISED = {name: Block(x.groups * GROUP, x.nbytes) for name, x in FORMATS.items()}
BLOCKS = PLAIN | QUANTISED

WHOLE_UP_TO = {"f32": 2**24, "f16": 2**11, "bf16": 2**8}
"""Each float type holds every integer up to this."""
I32 = range(-(2**31), 2**31)

_NUMPY_NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "i32": "int32"}
BOOL = "bool"
"""The type of a `Boolean`, which no buffer has."""
_ALIASES = {numpy: own for own, numpy in _NUMPY_NAMES.items()} | {
    **dict.fromkeys(("float64", "f64", "float", "f4"), "f32"),
    **dict.fromkeys(("int64", "i64", "int", "i4"), "i32"),
    "f2": "f16",
}
_OTHER_INTEGERS = ("int8", "int16", "uint8", "uint16", "uint32", "uint64")


def dtypes() -> list[str]:
    """The names of the types that a const may have."""
    return list(BLOCKS)


def name_of(dtype: Any, widened: bool = False) -> str:
    """ggpy's name for a type of NumPy's, Python's or torch's. Those of 64 bits become 32.

    With `widened`, i32 stands for every integer type.
    """
    if isinstance(dtype, type | np.dtype):
        with contextlib.suppress(TypeError):
            dtype = np.dtype(dtype).name
    name = str(dtype).removeprefix("torch.")
    return "i32" if widened and name in _OTHER_INTEGERS else _ALIASES.get(name, name)


def check_dtype(who: str, dtype: object, allowed: dict[str, Block] = BLOCKS) -> str:
    if (name := name_of(dtype)) not in allowed:
        raise ShapeError(f"{who}: dtype must be one of {', '.join(allowed)}; got {dtype!r}")
    return name


def nbytes(shape: tuple[int, ...], dtype: str) -> int:
    block = BLOCKS[dtype]
    return math.prod(shape) // block.values * block.nbytes


@functools.cache
def numpy_type(dtype: str) -> np.dtype:
    if dtype == "bf16":
        import ml_dtypes  # which takes most of a second, so loading a model avoids it

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(_NUMPY_NAMES[dtype])


def natural_dtype(array: np.ndarray) -> str:
    """The type that an array gets when none is asked for."""
    if array.dtype.kind in "iu":
        return "i32"
    return {"float16": "f16", "bfloat16": "bf16"}.get(array.dtype.name, "f32")


def convert(who: str, array: np.ndarray, dtype: str) -> np.ndarray:
    """`array` in a plain type. Floats may be rounded, but no finite value may become infinite, and
    an integer must come through i32 and f32 unchanged."""
    wanted = numpy_type(dtype)
    if array.dtype == wanted:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(wanted)
        if dtype == "i32":
            lost, fault = converted != array, "expected 32-bit integers, got {}"
        elif dtype == "f32" and array.dtype.kind in "iu":
            lost = (converted != array) | (converted.astype(array.dtype) != array)
            fault = "f32 cannot hold the integer {} exactly; use i32, or give floats to round it"
        else:
            lost, fault = np.isinf(converted), f"{dtype} cannot hold a value as large as {{:g}}"
            lost = lost & np.isfinite(array) if lost.any() else lost
    if lost.any():
        raise ShapeError(f"{who}: {fault.format(array[lost].flat[0].item())}")
    return converted


def as_booleans(who: str, array: np.ndarray) -> np.ndarray:
    """Ones and zeros, such as a tokenizer's mask, count as booleans. Other numbers do not."""
    flags = array.astype(bool, copy=False)
    if flags is not array and (lost := flags != array).any():
        raise ShapeError(f"{who}: expected booleans, or ones and zeros; got {array[lost].flat[0]}")
    return flags
