"""Loading a plan's kernels, and capturing its launches as one CUDA graph."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ggpy import Tensor
from ggpy.codegen.gpu.weight_layout import padded_blocks
from ggpy.graph import dtypes
from ggpy.graph.const import Const
from ggpy.runtime.backend import Buffer, Copy
from ggpy_cuda.runtime import driver
from ggpy_cuda.runtime.compiler import compile_all
from ggpy_cuda.runtime.device import Device, address
from ggpy_cuda.runtime.launch import Code, Gpu, Launch, Scratch
from ggpy_cuda.runtime.weights import access_policy_range

SPARE_KERNELS = 1024
"""How many kernels stay loaded beyond those that plans hold."""


class Recorder:
    """`window_bytes` is the GPU's largest L2 access policy window, or 0 if it has none."""

    def __init__(self, cupy: Any, device: Device, gpu: Gpu, window_bytes: int) -> None:
        self._cupy, self._device, self._gpu, self._window_bytes = cupy, device, gpu, window_bytes
        self.loaded: dict[Code, Any] = {}  # the least recently used function first

    def record(
        self, work: Sequence[Launch | Copy], held: Mapping[Tensor, Buffer], scratch: Buffer
    ) -> Callable[[], None]:
        device = self._device
        with device:
            functions = self._load({x.code for x in work if isinstance(x, Launch)})
            device.stream.begin_capture()
            try:
                for earlier, task in zip([None, *work], work):
                    if isinstance(task, Copy):
                        source = task.source
                        device.copy(address(task.destination), address(source), source.nbytes)
                    else:
                        after_kernel = isinstance(earlier, Launch)
                        self.launch(task, functions[task.code], held, scratch, after_kernel)
            finally:
                graph = device.stream.end_capture()

        def replay(alive: object = (scratch, held, work, functions)) -> None:
            with device:
                graph.launch(device.stream)

        return replay

    def _load(self, codes: set[Code]) -> dict[Code, Any]:
        missing = [code for code in codes if code not in self.loaded]
        for code, binary in zip(missing, compile_all(missing, self._gpu.architecture)):
            module = self._cupy.cuda.Module()
            module.load(binary)
            function = module.get_function(code.name)
            # Under PDL, two kernels share an SM only if they have the same carveout.
            driver.set_shared_memory(function.ptr, code.shared_bytes, self._gpu.has_pdl)
            self.loaded[code] = function
        functions = {code: self.loaded.pop(code) for code in codes}
        self.loaded |= functions
        while len(self.loaded) > SPARE_KERNELS:
            del self.loaded[next(iter(self.loaded))]
        return functions

    def launch(
        self,
        launch: Launch,
        function: Any,
        held: Mapping[Tensor, Buffer],
        scratch: Buffer,
        after_kernel: bool,
    ) -> None:
        def words(x: Tensor | Scratch | int) -> tuple[int, ...]:
            if not isinstance(x, Tensor):
                return (address(scratch) if isinstance(x, Scratch) else x,)
            if x.dtype in dtypes.QUANTISED:
                return address(held[x]), padded_blocks(x)
            return (address(held[x]) + dtypes.nbytes((x.layout.offset,), x.dtype),)

        # Weights that are read once would otherwise evict code, states and activations from L2.
        tensors = [x for x in launch.arguments if isinstance(x, Tensor) and launch.reads_once]
        consts = [held[x] for x in tensors if isinstance(x.base, Const)]
        window = access_policy_range(consts, self._window_bytes)
        driver.launch(
            function.ptr,
            launch.grid or launch.blocks,
            launch.code.threads,
            launch.code.shared_bytes,
            self._device.stream.ptr,
            [*map(words, launch.arguments), (math.prod(launch.blocks),)],
            pdl=after_kernel and launch.code.pdl and self._gpu.has_pdl,
            streamed=window and (address(window), window.nbytes),
        )
