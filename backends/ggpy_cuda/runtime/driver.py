"""The calls to CUDA's driver API, through `cuda.bindings`.

Counting devices here spares a machine without one the import of CuPy. Kernels are launched here
because CuPy cannot pass launch attributes.
"""

import array
import ctypes
import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any

from ggpy.errors import BackendError

INSTALL = 'in the checkout, pip install ".[cuda13]", or ".[cuda12]" for an older driver'


def missing(library: str, error: Exception) -> BackendError:
    reason = str(error).strip().partition("\n")[0]
    return BackendError(f"cuda: {library} is needed ({reason}); {INSTALL}")


@functools.cache
def bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise missing("cuda-bindings", error) from None
    return driver


def checked(doing: str, status: Any, result: Any = None) -> Any:
    """The bindings return a status, and then any result."""
    if status:
        _, text = bindings().cuGetErrorString(status)
        raise BackendError(f"cuda: {doing} failed: {text.decode() if text else int(status)}")
    return result


def is_installed() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def device_count() -> int:
    # First, so that a machine with no driver imports nothing and is not told to install more.
    if not is_installed():
        raise BackendError("cuda: no NVIDIA driver is installed")
    try:
        checked("starting the driver", *bindings().cuInit(0))
    except RuntimeError as error:  # a driver that is too old for the bindings
        raise BackendError(f"cuda: the driver cannot be used: {error}") from None
    return checked("counting devices", *bindings().cuDeviceGetCount())


def set_shared_memory(function: int, nbytes: int, max_carveout: bool) -> None:
    """Allow a kernel `nbytes` of dynamic shared memory. With `max_carveout`, its SMs give as much
    of their L1 cache to shared memory as they can."""
    cuda = bindings()
    names = cuda.CUfunction_attribute
    settings = {names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: nbytes}
    if max_carveout:
        settings[names.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT] = 100
    for name, value in settings.items():
        checked("loading a kernel", *cuda.cuFuncSetAttribute(function, name, value))


def static_shared_bytes(function: int) -> int:
    name = bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
    return checked("loading a kernel", *bindings().cuFuncGetAttribute(name, function))


class PreparedLaunch:
    """Each argument is one or more 64-bit `words`, which may be changed between launches.

    With `pdl` (programmatic dependent launch), the kernel may start while the previous one runs,
    and must wait for it by itself. `streamed` is the address and size of an L2 access policy
    window, whose bytes are evicted first.
    """

    def __init__(
        self,
        function: int,
        threads: int,
        stream: int,
        arguments: Sequence[Sequence[int]],
        pdl: bool,
        streamed: tuple[int, int] | None,
    ) -> None:
        cuda = bindings()
        attributes = ([_pdl_attribute()] if pdl else []) + (
            [_window(*streamed)] if streamed else []
        )
        config = self._config = cuda.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ, config.gridDimZ = threads, 1, 1, 1
        config.hStream, config.attrs, config.numAttrs = (
            cuda.CUstream(stream),
            attributes,
            len(attributes),
        )
        self.words = array.array("q", itertools.chain(*arguments))
        first, _ = self.words.buffer_info()
        starts = itertools.accumulate(map(len, arguments[:-1]), initial=0)
        self._pointers = array.array("q", [first + 8 * start for start in starts])
        self._call = (config, function, self._pointers.buffer_info()[0], 0)

    def launch(self, wide: int, tall: int, shared_bytes: int) -> None:
        config = self._config
        config.gridDimX, config.gridDimY, config.sharedMemBytes = wide, tall, shared_bytes
        checked("a launch", *bindings().cuLaunchKernelEx(*self._call))


def _pdl_attribute() -> Any:
    cuda = bindings()
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def _window(address: int, nbytes: int) -> Any:
    cuda = bindings()
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
    window = attribute.value.accessPolicyWindow  # a view of the attribute's memory
    window.base_ptr, window.num_bytes, window.hitRatio = address, nbytes, 1.0
    window.hitProp = window.missProp = cuda.CUaccessProperty.CU_ACCESS_PROPERTY_STREAMING
    return attribute
