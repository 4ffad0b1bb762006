"""A CUDA device: its memory, its stream, and recordings as CUDA graphs."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

import ggpy as gg
from ggpy.codegen.gpu.weight_layout import plane_blocks, stored_bytes
from ggpy.fusion.span import Options
from ggpy.graph import dtypes
from ggpy.graph.const import Const
from ggpy.rounding import round_up
from ggpy.runtime import tuning
from ggpy.runtime.backend import Buffer, Buffers, Copy, Rates, Task
from ggpy.system.forks import pause_for_forks
from ggpy_cuda import driver, weights
from ggpy_cuda.compiler import check_supported, compile_all, nvrtc
from ggpy_cuda.landing import Landing
from ggpy_cuda.launch import Card, Code, Launch, Scratch
from ggpy_cuda.places import with_spare_blocks
from ggpy_cuda.registry import registry
from ggpy_cuda.tiling import TILE_FLOPS

OLDEST_ARCHITECTURE = 70
STATIC_SHARED_BYTES = 8 << 10
"""What a kernel's reductions may take of a block's shared memory."""
SPARE_KERNELS = 1024
"""How many stay loaded beyond those that plans hold."""
_DLPACK_CUDA = 2
_MAX_DYNAMIC_SHARED = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_SHARED_PERCENT = 9  # CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_100OUT


def _address(buffer: Buffer) -> int:
    return buffer.memory.ptr + buffer.offset


class _Current:
    """Makes the device current, and turns CUDA's errors into ours."""

    def __init__(self, name: str, cupy: Any, index: int) -> None:
        self._name, self._index, self._runtime = name, index, cupy.cuda.runtime
        self._errors = (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)
        self._outer: list[int] = []
        self._process = os.getpid()

    def __enter__(self) -> None:
        if os.getpid() != self._process:
            raise gg.BackendError(
                f"{self._name}: a forked child cannot use the GPU that its parent opened; "
                "start the process with multiprocessing's 'spawn'"
            )
        self._outer.append(self._runtime.getDevice())
        self._runtime.setDevice(self._index)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if (outer := self._outer.pop()) != self._index:
            self._runtime.setDevice(outer)
        if isinstance(error, self._errors):
            raise gg.BackendError(f"{self._name}: {error}") from error


class CudaBackend(gg.Backend):
    registry = registry
    rates = Rates(launch=1.5e-6, bandwidth=2.5e12, flops=2e13, matmul_flops=4e14)
    priority = 100
    tile_shapes = tuple(map(str, TILE_FLOPS))

    @classmethod
    def count(cls) -> int:
        return driver.device_count()

    @classmethod
    def open(cls, family: str, index: int) -> Self:
        if index >= cls.count():
            raise gg.BackendError(f"{family}:{index}: the driver lists {cls.count()} devices")
        nvrtc()
        import cupy

        try:
            return cls(f"{family}:{index}" if index else family, cupy, index)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise gg.BackendError(f"{family}: {error}") from None

    def __init__(self, name: str, cupy: Any, index: int) -> None:
        super().__init__(name)
        self._cupy, self._runtime, self._index = cupy, cupy.cuda.runtime, index
        self._current = _Current(name, cupy, index)
        properties = self._runtime.getDeviceProperties(index)
        self.card = Card(
            architecture=properties["major"] * 10 + properties["minor"],
            processors=properties["multiProcessorCount"],
            shared_bytes=properties["sharedMemPerBlockOptin"] - STATIC_SHARED_BYTES,
            warpgroups=properties["major"] == 9,
        )
        self.hardware = properties["name"].decode()  # a new driver may report another size
        self.description = f"{self.hardware}, {properties['totalGlobalMem'] >> 20} MiB"
        if self.card.architecture < OLDEST_ARCHITECTURE:
            raise gg.BackendError(
                f"{name}: {self.description} is older than compute capability 7.0"
            )
        check_supported(self.card.architecture)
        has_policies = properties.get("persistingL2CacheMaxSize", 0) > 0
        self._window_bytes = properties.get("accessPolicyMaxWindowSize", 0) * has_policies
        self._recent: dict[Code, Any] = {}  # loaded functions, the oldest first
        self._rooms: dict[Const, Buffer] = {}  # for `store`, which is asked one const at a time
        with self._current:
            self._stream = cupy.cuda.Stream(non_blocking=True)
        self._landing = Landing(cupy)
        pause_for_forks(self.lock)

    def allocate(self, nbytes: int) -> Buffer:
        with self.lock, self._current:
            try:
                memory = self._cupy.cuda.Memory(max(nbytes, 1))
            except (self._runtime.CUDARuntimeError, OverflowError):
                raise gg.BackendError(
                    f"{self.name}: out of memory: {nbytes:,} bytes are needed, "
                    f"and {self.free_memory():,} are free"
                ) from None
            self._runtime.memsetAsync(memory.ptr, 0, nbytes, self._stream.ptr)
        return Buffer(memory, 0, nbytes)

    def free_memory(self) -> int:
        with self.lock, self._current:
            return self._runtime.memGetInfo()[0]

    def footprint(self, nbytes: int) -> int:
        alone = nbytes > weights.PAGE_BYTES // 2
        return round_up(nbytes, weights.PAGE_BYTES if alone else weights.ALIGNMENT)

    def store(self, const: Const) -> Buffer:
        buffer = self._rooms.get(const) or self.allocate(stored_bytes(const))
        if buffer.nbytes:
            self.write(buffer, weights.stored_values(const))
        return buffer

    def _hold(self, tensors: list[gg.Tensor], buffers: Buffers) -> dict[gg.Tensor, Buffer]:
        """Their buffers. The consts that are new here are stored together."""
        bases = dict.fromkeys(x.base for x in tensors)
        new = [x for x in bases if isinstance(x, Const) and not x.has_buffer(self)]
        self._rooms = weights.side_by_side(new, self.allocate)
        try:
            return {x: buffers(x.base) for x in tensors}
        finally:
            self._rooms = {}

    def _copy(self, destination: int, source: int, nbytes: int) -> None:
        self._runtime.memcpyAsync(
            destination, source, nbytes, self._runtime.memcpyDefault, self._stream.ptr
        )

    def write(self, buffer: Buffer, values: np.ndarray) -> None:
        with self._current:
            self._copy(_address(buffer), values.ctypes.data, buffer.nbytes)
            # NumPy's own memory has been read by now. Any other may be pinned, and is read later.
            if not values.flags.owndata:
                self._stream.synchronize()

    def read(self, buffer: Buffer) -> np.ndarray:
        with self._current:
            array = self._landing.array(buffer.nbytes)
            self._copy(array.ctypes.data, _address(buffer), buffer.nbytes)
            self._stream.synchronize()
        return self._landing.handed_over(array)

    def adopt(self, buffer: Buffer, tensor: gg.Tensor, value: Any) -> bool:
        if tuple(map(int, value.__dlpack_device__())) != (_DLPACK_CUDA, self._index):
            return False
        wanted = dtypes.numpy_type(tensor.dtype)
        with self._current, self._stream:  # DLPack makes our stream wait for the producer's
            try:
                array = self._cupy.from_dlpack(value)
            except (BufferError, TypeError, ValueError):
                return False
            if array.dtype != wanted and (tensor.dtype == "i32" or array.dtype.kind != "f"):
                return False  # the host checks that every value fits
            converted = self._cupy.ascontiguousarray(array, wanted)
            if array.dtype != wanted and self._overflows(array, converted):
                return False
            self._copy(_address(buffer), converted.data.ptr, buffer.nbytes)
            self._stream.synchronize()
        return True

    def _overflows(self, given: Any, converted: Any) -> bool:
        if np.can_cast(given.dtype, converted.dtype):
            return False
        return bool((self._cupy.isinf(converted) & self._cupy.isfinite(given)).any())

    def export(self, buffer: Buffer, tensor: gg.Tensor) -> Any:
        with self._current:
            array = self._cupy.empty(tensor.shape, dtypes.numpy_type(tensor.dtype))
            # The pool may hand out memory that the caller's stream is still using.
            self._cupy.cuda.get_current_stream().synchronize()
            self._copy(array.data.ptr, _address(buffer), buffer.nbytes)
            self._stream.synchronize()
        return array

    def record(
        self, tasks: Sequence[Task], buffers: Buffers, options: Options
    ) -> Callable[[], None]:
        card = dataclasses.replace(self.card, tile_flops=tuple(tuning.load(self).tiles.items()))
        each = ([task] if isinstance(task, Copy) else task.launch(card) for task in tasks)
        work = with_spare_blocks([x for own in each for x in own], card)
        launches = [x for x in work if isinstance(x, Launch)]
        arguments = [x for launch in launches for x in launch.arguments]
        scratch_bytes = max((x.nbytes for x in arguments if isinstance(x, Scratch)), default=0)
        self.claim_scratch(scratch_bytes)
        scratch = self.allocate(scratch_bytes)
        held = self._hold([x for x in arguments if isinstance(x, gg.Tensor)], buffers)

        with self._current:
            functions = self._load({launch.code for launch in launches})
            self._stream.begin_capture()
            try:
                for earlier, task in zip([None, *work], work):
                    if isinstance(task, Copy):
                        self._copy(
                            _address(task.destination), _address(task.source), task.source.nbytes
                        )
                    else:
                        follows_one = isinstance(earlier, Launch)
                        self._launch(task, functions[task.code], held, scratch, follows_one)
            finally:
                graph = self._stream.end_capture()

        def replay(alive: object = (scratch, held, work, functions)) -> None:
            with self._current:
                graph.launch(self._stream)

        return replay

    def _load(self, codes: set[Code]) -> dict[Code, Any]:
        missing = [code for code in codes if code not in self._recent]
        for code, binary in zip(missing, compile_all(missing, self.card.architecture)):
            module = self._cupy.cuda.Module()
            module.load(binary)
            function = module.get_function(code.name)
            set_attribute = self._cupy.cuda.driver.funcSetAttribute
            set_attribute(function.ptr, _MAX_DYNAMIC_SHARED, code.shared_bytes)
            if self.card.overlaps:
                # Kernels overlap on a processor only if they divide its cache in the same way.
                set_attribute(function.ptr, _SHARED_PERCENT, 100)
            self._recent[code] = function
        functions = {code: self._recent.pop(code) for code in codes}
        self._recent |= functions
        while len(self._recent) > SPARE_KERNELS:
            del self._recent[next(iter(self._recent))]
        return functions

    def _launch(
        self,
        launch: Launch,
        function: Any,
        held: dict[gg.Tensor, Buffer],
        scratch: Buffer,
        follows_one: bool,
    ) -> None:
        def words(argument: gg.Tensor | Scratch | int) -> tuple[int, ...]:
            if not isinstance(argument, gg.Tensor):
                return (_address(scratch) if isinstance(argument, Scratch) else argument,)
            if argument.dtype in dtypes.QUANTISED:
                return _address(held[argument]), plane_blocks(argument)
            return (
                _address(held[argument]) + dtypes.nbytes((argument.layout.offset,), argument.dtype),
            )

        # Weights that pass through the cache would push out code, states and activations.
        tensors = [x for x in launch.arguments if isinstance(x, gg.Tensor) and launch.reads_once]
        consts = [held[x] for x in tensors if isinstance(x.base, Const)]
        window = weights.widest_range(consts, self._window_bytes)
        code = launch.code
        driver.launch(
            function.ptr,
            launch.grid or launch.blocks,
            code.threads,
            code.shared_bytes,
            self._stream.ptr,
            [*map(words, launch.arguments), (math.prod(launch.blocks),)],
            overlap=follows_one and code.starts_early and self.card.overlaps,
            streamed=window and (_address(window), window.nbytes),
        )
