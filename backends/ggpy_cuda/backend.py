"""The `Backend` of a CUDA device: allocation, transfers, DLPack and recording."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

import ggpy as gg
from ggpy.codegen.gpu.ranges import every
from ggpy.codegen.gpu.weight_layout import stored_bytes
from ggpy.fusion.span import Options
from ggpy.graph import dtypes
from ggpy.graph.const import Const
from ggpy.graph.dims import Sizes
from ggpy.rounding import round_up
from ggpy.runtime import tuning
from ggpy.runtime.backend import Buffer, Buffers, Copy, Rates, Run, Task
from ggpy.system.forks import pause_for_forks
from ggpy.system.identities import WeakIdentityDict
from ggpy_cuda.ops.matmul.tiling import TILE_FLOPS
from ggpy_cuda.ops.unpack import unpack_code
from ggpy_cuda.registry import registry
from ggpy_cuda.runtime import driver, weights
from ggpy_cuda.runtime.compiler import check_supported, nvrtc
from ggpy_cuda.runtime.device import Device, Releases, address
from ggpy_cuda.runtime.growing import Reservation, VirtualMemory
from ggpy_cuda.runtime.launch import STATIC_SHARED_BYTES, Gpu
from ggpy_cuda.runtime.recording import Recorder, Recording
from ggpy_cuda.runtime.replay import Replay
from ggpy_cuda.runtime.staging import LARGEST_INLINE, LARGEST_STAGED, MAPPED_SIZES, StagingBuffers
from ggpy_cuda.runtime.uploads import CudaUploader

OLDEST_ARCHITECTURE = 70
LINK_BANDWIDTHS = {7: 10e9, 8: 20e9, 9: 40e9}
"""By compute capability. Those generations came with PCIe 3, 4 and 5."""
_DLPACK_CUDA = 2


class CudaBackend(gg.Backend):
    registry = registry
    rates = Rates(launch=1.5e-6, bandwidth=2.5e12, flops=2e13, matmul_flops=4e14)
    priority = 100
    attention_types: Sequence[str] = ("f16",)
    tile_shapes = tuple(TILE_FLOPS)

    @classmethod
    def count(cls) -> int:
        return driver.device_count()

    @classmethod
    def open(cls, family: str, index: int) -> Self:
        if index >= cls.count():
            raise gg.BackendError(f"{family}:{index}: the driver lists {cls.count()} devices")
        nvrtc()
        try:
            import cupy
        except ImportError as error:
            raise driver.missing("CuPy", error) from None
        try:
            return cls(f"{family}:{index}" if index else family, cupy, index)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise gg.BackendError(f"{family}: {error}") from None

    def __init__(self, name: str, cupy: Any, index: int) -> None:
        super().__init__(name)
        self._cupy, self._runtime, self._index = cupy, cupy.cuda.runtime, index
        properties = self._runtime.getDeviceProperties(index)
        self.gpu = Gpu(
            architecture=properties["major"] * 10 + properties["minor"],
            sm_count=properties["multiProcessorCount"],
            shared_bytes=properties["sharedMemPerBlockOptin"] - STATIC_SHARED_BYTES,
            wgmma=properties["major"] == 9,
        )
        if self.gpu.architecture < 80:
            self.attention_types = ()
        self.hardware = properties["name"].decode()  # a new driver may report another size
        self.description = f"{self.hardware}, {properties['totalGlobalMem'] >> 20} MiB"
        if self.gpu.architecture < OLDEST_ARCHITECTURE:
            raise gg.BackendError(
                f"{name}: {self.description} is older than compute capability 7.0"
            )
        check_supported(self.gpu.architecture)
        has_policies = properties.get("persistingL2CacheMaxSize", 0) > 0
        window_bytes = properties.get("accessPolicyMaxWindowSize", 0) * has_policies
        self._reserved: dict[Const, Buffer] = {}  # for `store`, which is asked one const at a time
        self._device = Device(name, cupy, index)
        self._stream = self._device.stream
        self.recorder = Recorder(cupy, self._device, self.gpu, window_bytes)
        self._staging = StagingBuffers(cupy)
        self._releases = Releases(self._device, self.lock)
        self._virtual = VirtualMemory(self._device, index, self._releases)
        self._streamed: WeakIdentityDict[Const, bool] = WeakIdentityDict()
        self.link_bandwidth = LINK_BANDWIDTHS[min(properties["major"], 9)]
        self.growth_bytes = self._virtual.page_bytes
        pause_for_forks(self.lock)

    def allocate(self, nbytes: int) -> Buffer:
        with self.lock, self._device:
            self._releases.run()
            try:
                memory = self._cupy.cuda.Memory(max(nbytes, 1))
            except (self._runtime.CUDARuntimeError, OverflowError):
                raise self._out_of_memory(nbytes) from None
            self._runtime.memsetAsync(memory.ptr, 0, nbytes, self._stream.ptr)
        return Buffer(memory, 0, nbytes)

    def reserve(self, nbytes: int, most: int) -> Buffer:
        with self.lock:
            reservation = self._virtual.reserve(most) if self.growth_bytes else None
            return (
                self.extend(Buffer(reservation, 0, 0), nbytes)
                if reservation
                else self.allocate(nbytes)
            )

    def extend(self, buffer: Buffer, nbytes: int) -> Buffer:
        if not isinstance(buffer.memory, Reservation):
            return super().extend(buffer, nbytes)
        if not self._virtual.map(buffer.memory, nbytes):
            raise self._out_of_memory(nbytes - buffer.nbytes)
        return buffer.part(0, nbytes)

    def _out_of_memory(self, nbytes: int) -> gg.BackendError:
        return gg.BackendError(
            f"{self.name}: out of memory: {nbytes:,} bytes are needed, "
            f"and {self.free_memory():,} are free"
        )

    def free_memory(self) -> int:
        with self.lock, self._device:
            self._releases.run()
            return self._runtime.memGetInfo()[0]

    def footprint(self, nbytes: int) -> int:
        alone = nbytes > weights.PAGE_BYTES // 2
        return round_up(nbytes, weights.PAGE_BYTES if alone else weights.ALIGNMENT)

    def store(self, const: Const) -> Buffer:
        buffer = self._reserved.get(const) or self.allocate(stored_bytes(const))
        if buffer.nbytes:
            self.write(buffer, weights.stored_values(const))
        return weights.BeyondF16(*buffer) if weights.overflows_f16(const) else buffer

    def stored_bytes(self, const: Const) -> int:
        return stored_bytes(const)

    def uploader(self, ring_bytes: int) -> CudaUploader:
        ring, recorder = self.allocate(ring_bytes), self.recorder
        return CudaUploader(self._cupy, recorder, self._releases, ring, unpack_code, self._streamed)

    def _hold(self, tensors: list[gg.Tensor], buffers: Buffers) -> dict[gg.Tensor, Buffer]:
        """The tensors' buffers. Consts that are new to this device are packed together."""
        bases = dict.fromkeys(x.base for x in tensors)
        consts = (x for x in bases if isinstance(x, Const) and x not in self._streamed)
        new = [x for x in consts if not x.has_buffer(self)]
        self._reserved = weights.pack_together(new, self.allocate)
        try:
            return {x: buffers(x.base) for x in tensors}
        finally:
            self._reserved = {}

    def write(self, buffer: Buffer, values: np.ndarray) -> None:
        with self._device:
            if LARGEST_INLINE < buffer.nbytes <= LARGEST_STAGED:
                array = self._staging.array(buffer.nbytes)
                array[:] = values.reshape(-1).view(np.uint8)[: buffer.nbytes]
                self._device.copy(address(buffer), array.ctypes.data, buffer.nbytes)
                self._staging.hold(array, self._stream)
                return
            self._device.copy(address(buffer), values.ctypes.data, buffer.nbytes)
            # Pageable memory has been read by now. Other memory may be pinned, and is read later.
            owner = values.base if isinstance(values.base, np.ndarray) else values
            if not owner.flags.owndata:
                self._stream.synchronize()

    def read(self, buffer: Buffer) -> np.ndarray:
        with self._device:
            array = self._staging.array(buffer.nbytes)
            self._device.copy(array.ctypes.data, address(buffer), buffer.nbytes)
            self._stream.synchronize()
        return self._staging.handed_over(array)

    def run_and_fetch(
        self, replay: Callable[[], None], buffer: Buffer, tensor: gg.Tensor
    ) -> np.ndarray:
        is_worth_it = buffer.nbytes in MAPPED_SIZES
        if not (is_worth_it and isinstance(replay, Replay) and address(buffer) in replay.results):
            return super().run_and_fetch(replay, buffer, tensor)
        with self._device:
            array = self._staging.array(buffer.nbytes)
            replay.redirected(address(buffer), array.ctypes.data)
            self._stream.synchronize()
        kind = dtypes.numpy_type(tensor.dtype)
        return np.ndarray(tensor.shape, kind, self._staging.handed_over(array))

    def read_later(self, buffer: Buffer) -> Callable[[], np.ndarray]:
        if buffer.nbytes > LARGEST_STAGED:
            return super().read_later(buffer)
        with self._device:
            array = self._staging.array(buffer.nbytes)
            self._device.copy(array.ctypes.data, address(buffer), buffer.nbytes)
            event = self._staging.hold(array, self._stream)

        def wait() -> np.ndarray:
            self._device.wait(event)
            return array.copy()

        return wait

    def reader(self, buffers: Sequence[Buffer]) -> Callable[[], Sequence[np.ndarray]]:
        arrays = self._staging.reused([x.nbytes for x in buffers])
        if arrays is None:
            return lambda: [self.read(x) for x in buffers]
        device = self._device
        copies = [(to.ctypes.data, address(x), x.nbytes) for to, x in zip(arrays, buffers)]

        def read(alive: object = buffers) -> Sequence[np.ndarray]:
            with device:
                for copy in copies:
                    device.copy(*copy)
                device.stream.synchronize()
            return arrays

        return read

    def adopt(self, buffer: Buffer, tensor: gg.Tensor, value: Any) -> bool:
        if tuple(map(int, value.__dlpack_device__())) != (_DLPACK_CUDA, self._index):
            return False
        wanted = dtypes.numpy_type(tensor.dtype)
        with self._device, self._stream:  # DLPack makes our stream wait for the producer's
            try:
                array = self._cupy.from_dlpack(value)
            except (BufferError, TypeError, ValueError):
                return False
            if array.dtype != wanted and (tensor.dtype == "i32" or array.dtype.kind != "f"):
                return False  # the host checks that every value fits
            converted = self._cupy.ascontiguousarray(array, wanted)
            if array.dtype != wanted and self._overflows(array, converted):
                return False
            self._device.copy(address(buffer), converted.data.ptr, buffer.nbytes)
            self._stream.synchronize()
        return True

    def _overflows(self, given: Any, converted: Any) -> bool:
        if np.can_cast(given.dtype, converted.dtype):
            return False
        return bool((self._cupy.isinf(converted) & self._cupy.isfinite(given)).any())

    def export(self, buffer: Buffer, tensor: gg.Tensor) -> Any:
        with self._device:
            array = self._cupy.empty(tensor.shape, dtypes.numpy_type(tensor.dtype))
            # The pool may hand out memory that the caller's stream is still using.
            self._cupy.cuda.get_current_stream().synchronize()
            self._device.copy(array.data.ptr, address(buffer), buffer.nbytes)
            self._stream.synchronize()
        return array

    def record(
        self, tasks: Sequence[Task], buffers: Buffers, options: Options
    ) -> Callable[[], None]:
        return self._recording(tasks, buffers).captured()

    def record_dims(
        self, tasks: Sequence[Task], buffers: Buffers, options: Options
    ) -> Callable[[Sizes], Callable[[], None]]:
        return self._recording(tasks, buffers).at

    def compile_ahead(self, runs: Sequence[Run], buffers: Buffers) -> None:
        self.recorder.load(x.code for x in every(self._launches(runs, buffers)))

    def _recording(self, tasks: Sequence[Task], buffers: Buffers) -> Recording:
        work, scratch = list(self._launches(tasks, buffers)), self.scratch_allocator(self.allocate)
        recording = Recording(self.recorder, self.gpu, work, buffers, scratch)
        self._hold([x for x in _inputs(tasks) if x.literal is None], buffers)
        return recording

    def _launches(self, tasks: Sequence[Task], buffers: Buffers) -> Iterator[Any]:
        """Some consts are stored first, as their range decides what may multiply them."""
        gpu = dataclasses.replace(self.gpu, tile_flops=tuple(tuning.load(self).tiles.items()))
        held = self._hold(list(filter(weights.has_range_checked, _inputs(tasks))), buffers)
        beyond = {x for x, buffer in held.items() if isinstance(buffer, weights.BeyondF16)}
        in_f32 = dataclasses.replace(gpu, weights_fit_f16=False)
        for task in tasks:
            if isinstance(task, Copy):
                yield task
            else:
                yield from task.launch(gpu if beyond.isdisjoint(task.span.inputs) else in_f32)


def _inputs(tasks: Sequence[Task]) -> Iterator[gg.Tensor]:
    return (x for task in tasks if isinstance(task, Run) for x in task.span.inputs)
