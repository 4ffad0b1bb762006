"""Loading a plan's kernels, enqueueing its launches, and capturing them as CUDA graphs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ggpy import Tensor
from ggpy.codegen.gpu.ranges import picked
from ggpy.codegen.gpu.weight_layout import padded_blocks
from ggpy.graph import dtypes
from ggpy.graph.const import Const
from ggpy.graph.dims import AT_THE_BOUNDS, Size, Sizes, upper
from ggpy.runtime.backend import Buffer, Buffers
from ggpy_cuda.runtime import driver
from ggpy_cuda.runtime.compiler import compile_all
from ggpy_cuda.runtime.device import Device, address
from ggpy_cuda.runtime.launch import Code, Gpu, Launch, Scratch
from ggpy_cuda.runtime.occupancy import filling_bytes, on_every_sm, with_filler_blocks
from ggpy_cuda.runtime.weights import access_policy_range

SPARE_KERNELS = 1024
"""How many kernels stay loaded beyond those that plans hold."""


class Recorder:
    """`window_bytes` is the GPU's largest L2 access policy window, or 0 if it has none."""

    def __init__(self, cupy: Any, device: Device, gpu: Gpu, window_bytes: int) -> None:
        self._cupy, self.device, self.gpu, self.window_bytes = cupy, device, gpu, window_bytes
        self.loaded: dict[Code, Any] = {}  # the least recently used function first

    def load(self, codes: Iterable[Code]) -> dict[Code, Any]:
        codes = set(codes)
        missing = [code for code in codes if code not in self.loaded]
        for code, binary in zip(missing, compile_all(missing, self.gpu.architecture)):
            with self.device:
                module = self._cupy.cuda.Module()
                module.load(binary)
                function = self.loaded[code] = module.get_function(code.name)
                # Under PDL, two kernels share an SM only if they have the same carveout.
                driver.set_shared_memory(
                    function.ptr, filling_bytes(code, self.gpu), self.gpu.has_pdl
                )
        functions = {code: self.loaded.pop(code) for code in codes}
        self.loaded |= functions
        while len(self.loaded) > SPARE_KERNELS:
            del self.loaded[next(iter(self.loaded))]
        return functions


class _Prepared(NamedTuple):
    launch: driver.PreparedLaunch
    variables: Sequence[
        tuple[int, int]
    ]  # the place of each word that depends on a dim, and its size
    alive: object


class Recording:
    """Some work, for any sizes. `work` may hold ranges of launches, which are made on first use."""

    def __init__(
        self,
        recorder: Recorder,
        gpu: Gpu,
        work: Sequence[Any],
        buffers: Buffers,
        allocate_scratch: Callable[[int], Buffer],
    ) -> None:
        self._recorder, self._work, self._buffers = recorder, work, buffers
        self._gpu, self._allocate_scratch = gpu, allocate_scratch
        self._scratch = Buffer(None, 0, -1)
        self._functions: dict[Code, Any] = {}
        self._prepared: dict[tuple[int, bool, bool], _Prepared] = {}  # by `_prepare`'s arguments
        self._provide([x for x in picked(work, AT_THE_BOUNDS) if isinstance(x, Launch)])

    def _provide(self, launches: Sequence[Launch]) -> None:
        """Load the kernels. Split-K can make fewer rows need more scratch memory than the bound."""
        self._functions |= self._recorder.load({x.code for x in launches} - self._functions.keys())
        scratches = {x.nbytes for each in launches for x in each.arguments if type(x) is Scratch}
        if (nbytes := max(map(upper, scratches), default=0)) > self._scratch.nbytes:
            self._scratch = self._allocate_scratch(nbytes)
            self._prepared = {}  # a span's launches must agree on where its scratch lies

    def _prepare(self, launch: Launch, pdl: bool, ids_are_settled: bool) -> _Prepared:
        buffers, recorder = self._buffers, self._recorder
        held = {x: buffers(x.base) for x in launch.arguments if isinstance(x, Tensor)}

        def words(x: Tensor | Scratch | int) -> tuple[int, ...]:
            if not isinstance(x, Tensor):
                return (address(self._scratch) if isinstance(x, Scratch) else x,)
            if x.dtype in dtypes.QUANTISED:
                return address(held[x]), padded_blocks(x)
            return (address(held[x]) + dtypes.nbytes((x.layout.offset,), x.dtype),)

        # Weights that are read once would otherwise evict code, states and activations from L2.
        consts = [held[x] for x in held if launch.reads_once and isinstance(x.base, Const)]
        window = access_policy_range(consts, recorder.window_bytes)
        flags = [] if launch.ids is None else [int(ids_are_settled)]
        last = (*flags, launch.blocks[0] * launch.blocks[1])
        arguments = [*map(words, launch.arguments + last)]
        flat = (word for argument in arguments for word in argument)
        prepared = driver.PreparedLaunch(
            self._functions[launch.code].ptr,
            launch.code.threads,
            recorder.device.stream.ptr,
            [[0 if type(x) is Size else x for x in argument] for argument in arguments],
            pdl,
            streamed=window and (address(window), window.nbytes),
        )
        variables = [(at, x) for at, x in enumerate(flat) if type(x) is Size]
        return _Prepared(
            prepared, variables, (launch, held, self._scratch, self._functions[launch.code])
        )

    def _enqueuer(self, sizes: Sizes) -> Callable[[], None]:
        """The function that puts the work at these sizes on the stream, launch by launch."""
        device, gpu = self._recorder.device, self._gpu
        tasks, grids = [], []
        for task in picked(self._work, sizes):
            wide, tall = task.blocks if type(task) is Launch else (task.source.nbytes, 1)
            if (wide := sizes(wide)) and (tall := sizes(tall)):
                tasks.append(task)
                grids.append((wide, tall))
        codes = [x.code if type(x) is Launch else None for x in tasks]
        filled = with_filler_blocks(codes, [wide * tall for wide, tall in grids], gpu)
        keys = [
            (id(task), bool(earlier and code and code.pdl and gpu.has_pdl), _share_ids(task, last))
            for task, last, earlier, code in zip(tasks, [None, *tasks], [None, *codes], codes)
        ]
        own = {key: x for key, x, code in zip(keys, tasks, codes) if code}
        if new := [x for key, x in own.items() if key not in self._prepared]:
            self._provide(new)
        prepared = self._prepared
        prepared |= {
            key: self._prepare(x, *key[1:]) for key, x in own.items() if key not in prepared
        }

        def enqueue() -> None:
            for at, (task, key, code, (wide, tall)) in enumerate(zip(tasks, keys, codes, grids)):
                if code is None:
                    device.copy(address(task.destination), address(task.source), wide)
                    continue
                launch, variables, _ = prepared[key]
                for place, size in variables:
                    launch.words[place] = sizes(size)
                if at in filled:
                    launch.launch(*on_every_sm(code, wide, tall, gpu))
                else:
                    launch.launch(wide, tall, code.shared_bytes)

        return enqueue

    def captured(self) -> Callable[[], None]:
        """For work without dims."""
        return _Replay(self._recorder.device, self._enqueuer(AT_THE_BOUNDS), direct_calls=0)

    def at(self, sizes: Sizes) -> Callable[[], None]:
        """A size may never come again, so it gets its graph only when it has."""
        return _Replay(self._recorder.device, self._enqueuer(sizes), direct_calls=2)


def _share_ids(task: object, last: object) -> bool:
    if isinstance(task, Launch) and isinstance(last, Launch):
        return task.ids is not None and task.ids is last.ids
    return False


class _Replay:
    """It enqueues its first calls directly, and captures a graph while the last of them runs."""

    def __init__(self, device: Device, enqueue: Callable[[], None], direct_calls: int) -> None:
        self._device, self._enqueue, self._direct_calls = device, enqueue, direct_calls
        self._graph = None if direct_calls else device.capture(enqueue)

    def __call__(self) -> None:
        device = self._device
        with device:
            if self._graph is not None:
                return self._graph.launch(device.stream)
            self._enqueue()
        self._direct_calls -= 1
        if self._direct_calls <= 0:
            self._graph = device.capture(self._enqueue)
        return None
