"""The few calls that go to the driver itself.

Counting devices this way spares a machine without one the import of CuPy, and CuPy cannot launch a
kernel with attributes.
"""

import ctypes
import functools
import struct
import sys
from collections.abc import Sequence

from ggpy.errors import BackendError

_WINDOW = 1  # CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
_STREAMING = 1  # CU_ACCESS_PROPERTY_STREAMING
_OVERLAP = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int64), ("value", ctypes.c_int * 16))


class _Configuration(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise BackendError("cuda: no NVIDIA driver is installed") from None


def _check(status: int, doing: str) -> None:
    if status:
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        raise BackendError(f"cuda: {doing} failed: {(text.value or b'%d' % status).decode()}")


def device_count() -> int:
    count = ctypes.c_int()
    _check(_library().cuInit(0), "starting the driver")
    _check(_library().cuDeviceGetCount(ctypes.byref(count)), "counting devices")
    return count.value


def launch(
    function: int,
    blocks: tuple[int, int],
    threads: int,
    shared_bytes: int,
    stream: int,
    arguments: Sequence[Sequence[int]],
    overlap: bool,
    streamed: tuple[int, int] | None,
) -> None:
    """Each argument is one or more 64-bit words. With `overlap`, the kernel may start while the
    one before it runs, and must wait for that by itself. What it reads of the bytes at
    `streamed`, an address and a size, is the first to leave the cache."""
    attributes = [_Attribute(_OVERLAP, (1,))] if overlap else []
    if streamed:
        window = struct.pack("QQfii", *streamed, 1.0, _STREAMING, _STREAMING)
        attributes.append(_Attribute(_WINDOW, struct.unpack("7i", window)))
    array = (_Attribute * 2)(*attributes)
    configuration = _Configuration(
        (*blocks, 1), (threads, 1, 1), shared_bytes, stream, array, len(attributes)
    )
    values = [(ctypes.c_int64 * len(words))(*words) for words in arguments]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    status = _library().cuLaunchKernelEx(
        ctypes.byref(configuration), ctypes.c_void_p(function), pointers, None
    )
    _check(status, "a launch")
