"""Binding a schedule to its devices: allocating its buffers, and recording its spans for replay."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ggpy.graph.const import Const
from ggpy.graph.dims import Sizes, is_fixed
from ggpy.graph.state import State
from ggpy.graph.storage import Region
from ggpy.graph.tensor import INPUT, Tensor
from ggpy.rounding import round_up
from ggpy.runtime.backend import Backend, Buffer, Copy, Recording, Run, Task
from ggpy.runtime.budget import Budget, Ring
from ggpy.runtime.scheduled import STORE, TRANSFER, UPLOAD, Memory, Schedule, ScheduledSpan
from ggpy.runtime.uploads import HostWeight, ring_bytes

KEPT_SIZES = 64
"""For so many of its latest sizes, a plan keeps what its backends made ready."""
LOCKING_RESERVE = 1 << 30
"""A host with less memory free than this may be paging, so none of its weights are locked."""

Scratch = dict[Backend, dict[Hashable, Buffer]]


class InputBlock:
    """A backend's inputs in one buffer, so that one transfer from the staging array fills all."""

    def __init__(
        self, backend: Backend, tensors: Sequence[Tensor], claim: Callable[[int], None]
    ) -> None:
        # The largest input with a dim comes last, so that its unused part lies past all the others.
        tensors = sorted(tensors, key=lambda x: 0 if is_fixed(x.size) else x.held_bytes)
        sizes = [round_up(tensor.held_bytes, backend.alignment) for tensor in tensors]
        starts = [0, *itertools.accumulate(sizes)]
        self.backend = backend
        claim(starts[-1])
        self.buffer = backend.allocate(starts[-1])
        self.staging = np.zeros(starts[-1], np.uint8)
        self.starts = {str(x.name): start for x, start in zip(tensors, starts)}

    def part(self, tensor: Tensor) -> Buffer:
        return self.buffer.part(self.starts[str(tensor.name)], tensor.held_bytes)


@dataclass(eq=False)
class Claim:
    """Memory that a plan has to itself. Its budget counts it for as long as this lives."""

    nbytes: int


@dataclass
class Usage:
    """What a plan has on one backend."""

    stored: dict[Const | State, None] = field(default_factory=dict)  # in order of use
    arena_bytes: int = 0
    inputs: list[Claim] = field(default_factory=list)
    scratch: list[Claim] = field(default_factory=list)
    streamed: list[Const] = field(default_factory=list)  # to it
    ring: Ring | None = None
    budget: int | None = None

    @property
    def working_bytes(self) -> int:
        claimed = sum(claim.nbytes for claim in self.inputs + self.scratch)
        return self.arena_bytes + claimed + (self.ring.nbytes if self.ring else 0)


class Addresses(NamedTuple):
    """Where a plan's tensors lie. A tensor with dims has the room that their bounds need."""

    memory: Memory
    arenas: dict[Backend, Region]
    blocks: dict[Backend, InputBlock]
    streams: dict[tuple[Backend, Tensor], tuple[Ring, HostWeight]]

    def room(self, backend: Backend, weight: Const) -> Buffer:
        """What a weight streams into."""
        offset = self.memory.offsets[self.memory.uploads[weight]]
        return self.arenas[backend].buffer.part(offset, backend.stored_bytes(weight))

    def buffer(self, backend: Backend, tensor: Tensor) -> Buffer:
        owner = self.memory.owner(tensor)
        if isinstance(owner, Const):
            if stream := self.streams.get((backend, owner)):
                return stream[0].uploader.buffer(stream[1], self.room(backend, owner))
            return owner.buffer(backend)
        if isinstance(owner, State):
            whole = owner.buffer(backend)
            return whole.part(0, owner.nbytes) if is_fixed(owner.size) else whole
        if owner.op is INPUT:
            return self.blocks[backend].part(owner)
        return self.arenas[backend].buffer.part(self.memory.offsets[owner], tensor.held_bytes)


class Replays(NamedTuple):
    unchecked: list[Callable[[], None]]  # those that run before the guards are checked
    checked: list[Callable[[], None]]


def _bytes_on(backend: Backend, x: Tensor) -> int:
    return x.contents.bytes_on(backend, x.contents.nbytes) if isinstance(x, State) else x.nbytes


def _claim(budget: Budget, backend: Backend, claims: list[Claim], nbytes: int) -> None:
    if nbytes:
        claim = Claim(nbytes)
        budget.charge(backend, {claim: nbytes})
        claims.append(claim)


class Bound:
    """A plan's buffers and recordings."""

    def __init__(self, schedule: Schedule, budget: Budget) -> None:
        self.spans, self._places, self._memory = schedule.spans, schedule.places, schedule.memory
        self._options, self._budget = schedule.options, budget
        self.usage: dict[Backend, Usage] = defaultdict(Usage)
        self.addresses = Addresses(self._memory, self._charge(), {}, {})
        self._load_streamed()
        wanted: dict[Backend, dict[Tensor, None]] = {}
        for item in self.spans:
            inputs = (tensor for tensor in item.span.inputs if tensor.op is INPUT)
            wanted.setdefault(self.backend_of(item), {}).update(dict.fromkeys(inputs))
        for backend, tensors in wanted.items():
            if tensors:
                claim = partial(_claim, budget, backend, self.usage[backend].inputs)
                self.addresses.blocks[backend] = InputBlock(backend, list(tensors), claim)
        self._replays: dict[Sizes, Replays] = {}  # the least recently used first
        self._recordings: list[list[Recording]] | None = None
        self._scratch: Scratch = defaultdict(dict)
        states = [(x.contents, b) for x, b in self._places.items() if isinstance(x, State)]
        for region in (*self.addresses.arenas.values(), *(x.region(b) for x, b in states)):
            region.users.add(self)
        self.recordings()
        if not schedule.is_from_disk:
            self._compile_ahead()

    def _load_streamed(self) -> None:
        for device, usage in self.usage.items():
            for x in usage.streamed:
                assert usage.ring
                buffer, host = x.buffer(self._places[x]), self._places[x]
                may_lock = (free := host.free_memory()) is None or free > LOCKING_RESERVE
                weight = HostWeight(x, buffer, host.panel_rows, may_lock)
                self.addresses.streams[device, x] = usage.ring, weight
                with device.lock:
                    self.addresses.buffer(device, x)

    def _compile_ahead(self) -> None:
        for backend in self.usage:
            own = (x for x in self.spans if self.backend_of(x) is backend and x.span.has_dims)
            distinct = {(x.kernel, x.span.signature): x for x in own if x.kernel}
            with backend.lock:
                runs = [Run(x.span, kernel.build(x.span)) for (kernel, _), x in distinct.items()]
                backend.compile_ahead(runs, partial(self.addresses.buffer, backend))

    def _charge(self) -> dict[Backend, Region]:
        """Charge everything first, so that a plan that does not fit loads nothing."""
        budget, uploads = self._budget, self._memory.uploads
        for item in (item for item in self.spans if item.span.node.op is not TRANSFER):
            backend = self.backend_of(item)
            usage = self.usage[backend]
            for x in (x for x in item.span.inputs if isinstance(x, Const) and x.literal is None):
                if item.span.node.op is UPLOAD:
                    usage.streamed.append(x)
                    self.usage[self._places[x]].stored[x] = None
                elif x not in uploads or self._places[uploads[x]] is not backend:
                    usage.stored[x] = None
        for state, backend in self._places.items():
            if isinstance(state, State):
                self.usage[backend].stored[state] = None
        for backend, size in self._memory.arena_sizes.items():
            self.usage[backend].arena_bytes = size
        arenas = {backend: budget.arena(backend) for backend in self._memory.arena_sizes}
        for backend, usage in self.usage.items():
            usage.budget = budget.limits.get(backend)
            if usage.streamed:
                rows = max(self._places[x].panel_rows for x in usage.streamed)
                usage.ring = budget.ring(backend, ring_bytes(usage.streamed, rows))
            owners: dict[Any, Any] = {getattr(x, "contents", x): x for x in usage.stored}
            sizes = {owner: _bytes_on(backend, x) for owner, x in owners.items()}
            loaded = {owner: sizes[owner] for owner, x in owners.items() if x.has_buffer(backend)}
            if arena := arenas.get(backend):
                sizes[arena], loaded[arena] = usage.arena_bytes, arena.buffer.nbytes
            budget.charge(backend, sizes, loaded)
        for backend, arena in arenas.items():
            with backend.lock:
                size = self.usage[backend].arena_bytes
                if arena.buffer.memory is None or arena.buffer.nbytes < size:
                    arena.replace(backend.allocate(size))
        return arenas

    def backend_of(self, item: ScheduledSpan) -> Backend:
        return self._places[item.span.node]

    def forget_recordings(self) -> None:
        """Memory has moved. The old memory goes with the recordings that hold its address."""
        self._recordings, self._replays, self._scratch = None, {}, defaultdict(dict)
        for usage in self.usage.values():
            usage.scratch.clear()

    def replays(self, sizes: Sizes) -> Replays:
        """The caller holds the backends' locks."""
        kept = self._replays
        replays = kept.pop(sizes, None)
        if replays is None:
            replays = Replays(*([x(sizes) for x in part] for part in self.recordings()))
            if len(kept) >= KEPT_SIZES:
                del kept[next(iter(kept))]
        kept[sizes] = replays
        return replays

    @property
    def is_recorded(self) -> bool:
        return self._recordings is not None

    def recordings(self) -> list[list[Recording]]:
        if self._recordings is None:
            self.forget_recordings()  # an attempt that failed may have left claims
            first = self._memory.unchecked_spans
            parts = self.spans[:first], self.spans[first:]
            self._recordings = [list(self._record(part, self._scratch)) for part in parts]
        return self._recordings

    def recorder(self) -> Callable[[Sequence[ScheduledSpan]], Iterator[Recording]]:
        """A function that records spans apart from the plan, in the plan's scratch memory. Any more
        that they need is shared too, and goes when they do."""
        self.recordings()
        scratch: Scratch = defaultdict(dict, {x: dict(own) for x, own in self._scratch.items()})
        return partial(self._record, scratch=scratch)

    def _record(self, spans: Sequence[ScheduledSpan], scratch: Scratch) -> Iterator[Recording]:
        def segment(item: ScheduledSpan) -> tuple[Backend, Backend | None, bool]:
            node = item.span.node
            sender = self._places[node.inputs[0]] if node.op is TRANSFER else None
            return self._places[node], sender, node.op is UPLOAD

        for (backend, sender, is_upload), group in itertools.groupby(spans, segment):
            if is_upload:
                yield from (self._upload(backend, item.span.inputs[0]) for item in group)
            elif sender:
                yield self._transfers(sender, backend, [item.span.node for item in group])
            else:
                yield self._record_on(backend, list(group), scratch)

    def _upload(self, backend: Backend, const: Tensor) -> Recording:
        ring, weight = self.addresses.streams[backend, const]
        with backend.lock:
            upload = ring.uploader.upload(weight, self.addresses.room(backend, weight.const))
        return lambda sizes: upload

    def _record_on(
        self, backend: Backend, spans: list[ScheduledSpan], scratch: Scratch
    ) -> Recording:
        buffers = partial(self.addresses.buffer, backend)
        with backend.lock:
            tasks = [task for item in spans for task in self._tasks(backend, item)]
            usual = backend.claim_scratch, backend.plan_scratch
            backend.plan_scratch = scratch[backend]
            if scratch is self._scratch:
                claims = self.usage[backend].scratch
                backend.claim_scratch = partial(_claim, self._budget, backend, claims)
            try:
                if any(item.span.has_dims for item in spans):
                    return backend.record_dims(tasks, buffers, self._options)
                replay = backend.record(tasks, buffers, self._options)
            finally:
                backend.claim_scratch, backend.plan_scratch = usual
        return lambda sizes: replay

    def _used(self, backend: Backend, tensor: Tensor) -> Buffer:
        return self.addresses.buffer(backend, tensor).part(0, tensor.nbytes)

    def _transfers(self, sender: Backend, receiver: Backend, nodes: list[Tensor]) -> Recording:
        copies = [Copy(self._used(sender, x.inputs[0]), self._used(receiver, x)) for x in nodes]

        def at(sizes: Sizes) -> Callable[[], None]:
            own = [copy for copy in (x.at(sizes) for x in copies) if copy.source.nbytes]
            read, write = sender.reader([copy.source for copy in own]), receiver.write

            def transfer() -> None:
                for copy, values in zip(own, read()):
                    write(copy.destination, values)

            return transfer

        return at

    def _tasks(self, backend: Backend, item: ScheduledSpan) -> Iterator[Task]:
        for output in item.span.outputs:
            if output.op.overwrites or output.op is STORE:
                old = output.inputs[0].base
                if self._memory.owner(old) is not self._memory.owner(output):
                    yield Copy(self._used(backend, old), self._used(backend, output))
        if item.kernel:
            yield Run(item.span, item.kernel.build(item.span))
