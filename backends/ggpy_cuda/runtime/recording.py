"""Loading a plan's kernels, and preparing its launches for any sizes."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from ggpy_cuda.runtime.occupancy import on_every_sm, shared_bytes_of_slots, with_filler_blocks
from ggpy_cuda.runtime.replay import DIRECT_CALLS, Pointer, Replay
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
                most = self.gpu.shared_bytes if self.gpu.has_pdl else code.shared_bytes
                driver.set_shared_memory(function.ptr, most, self.gpu.has_pdl)
        functions = {code: self.loaded.pop(code) for code in codes}
        self.loaded |= functions
        while len(self.loaded) > SPARE_KERNELS:
            del self.loaded[next(iter(self.loaded))]
        return functions


class _Prepared(NamedTuple):
    launch: driver.PreparedLaunch
    variables: Sequence[tuple[int, int]]  # each word that depends on a dim: its place and its size
    results: Mapping[int, Pointer]
    static_bytes: int  # of shared memory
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
        starts = itertools.accumulate(map(len, arguments), initial=0)
        results = {
            own[0]: Pointer(prepared.words, start)
            for x, own, start in zip(launch.arguments, arguments, starts)
            if any(x is result for result in launch.results)
        }
        alive = launch, held, self._scratch, self._functions[launch.code]
        static_bytes = driver.static_shared_bytes(self._functions[launch.code].ptr)
        return _Prepared(prepared, variables, results, static_bytes, alive)

    def _replay(self, sizes: Sizes, direct_calls: int) -> Replay:
        device, gpu = self._recorder.device, self._gpu
        tasks, grids = [], []
        for task in picked(self._work, sizes):
            wide, tall = task.blocks if type(task) is Launch else (task.source.nbytes, 1)
            if (wide := sizes(wide)) and (tall := sizes(tall)):
                tasks.append(task)
                grids.append((wide, tall))
        codes = [x.code if type(x) is Launch else None for x in tasks]
        filled = with_filler_blocks(codes, [wide * tall for wide, tall in grids], gpu)
        slots = shared_bytes_of_slots(codes, filled, gpu)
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

        def enqueue(places: Sequence[int]) -> None:
            for at in places:
                task, code, (wide, tall) = tasks[at], codes[at], grids[at]
                if code is None:
                    device.copy(address(task.destination), address(task.source), wide)
                    continue
                launch, variables, _, static_bytes, _ = prepared[keys[at]]
                for place, size in variables:
                    launch.words[place] = sizes(size)
                if at in filled:
                    wide, tall = on_every_sm(wide, tall, gpu)
                launch.launch(wide, tall, max(code.shared_bytes, slots.get(at, 0) - static_bytes))

        results = prepared[keys[-1]].results if tasks and codes[-1] else {}
        return Replay(device, enqueue, len(tasks), results, direct_calls)

    def captured(self) -> Replay:
        """For work without dims."""
        return self._replay(AT_THE_BOUNDS, direct_calls=0)

    def at(self, sizes: Sizes) -> Replay:
        return self._replay(sizes, DIRECT_CALLS)


def _share_ids(task: object, last: object) -> bool:
    if isinstance(task, Launch) and isinstance(last, Launch):
        return task.ids is not None and task.ids is last.ids
    return False
