"""Pass 5: where every value lies. It comes last, so fusion can never clobber a live value."""

import bisect
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ggpy.fusion.span import Span
from ggpy.graph.leaves import State
from ggpy.graph.op import Kind
from ggpy.graph.tensor import Tensor
from ggpy.rounding import round_up
from ggpy.runtime.backend import Backend
from ggpy.schedule.graph import Graph
from ggpy.schedule.step import Step


@dataclass
class Memory:
    """A computed value lies in a state, or at an offset in the arena of its backend."""

    homes: dict[Tensor, Tensor] = field(default_factory=dict)  # whose memory a value takes over
    offsets: dict[Tensor, int] = field(default_factory=dict)
    arena_sizes: dict[Backend, int] = field(default_factory=dict)
    unchecked_steps: int = 0  # how many run before the guards are checked, and write to no state

    def home(self, tensor: Tensor) -> Tensor:
        return self.homes.get(tensor, tensor)


def plan_memory(steps: Sequence[Step], graph: Graph, places: Mapping[Tensor, Backend]) -> Memory:
    last_read: dict[Tensor, float] = defaultdict(lambda: -1)
    for at, step in enumerate(steps):
        last_read.update(dict.fromkeys(step.span.inputs + step.span.outputs, at))
    results = (root.base for root in graph.roots if root.base.kind is not Kind.LEAF)
    last_read.update(dict.fromkeys(results, math.inf))
    guards = set(graph.guards)
    guarding = (at for at, step in enumerate(steps, 1) if not guards.isdisjoint(step.span.outputs))
    memory = Memory(unchecked_steps=max(guarding, default=0))
    _work_in_place(memory, steps, graph, last_read)
    _lay_out_arenas(memory, steps, places, last_read)
    return memory


def _work_in_place(
    memory: Memory, steps: Sequence[Step], graph: Graph, last_read: Mapping[Tensor, float]
) -> None:
    """Let a value take over the memory of what it replaces, once nothing will read that again."""
    destined: dict[Tensor, State] = {}
    for state, value in graph.updates.items():
        chain = [value.base]
        while chain[-1].op.overwrites:
            earlier = chain[-1].inputs[0].base
            # A result must outlast the store of the new value, so it cannot lie in this state.
            if earlier.kind is Kind.LEAF or last_read[earlier] == math.inf:
                break
            chain.append(earlier)
        for tensor in chain:
            destined.setdefault(tensor, state)
    taken: set[Tensor] = set()
    for at, step in enumerate(steps):
        for output in step.span.outputs:
            state_to_be = destined.get(output) if at >= memory.unchecked_steps else None
            if output.op.overwrites:
                target = output.inputs[0].base
                home = memory.home(target)
                ours = home.kind is not Kind.LEAF or home is state_to_be
                if ours and last_read[target] == at and _only_overwritten(step.span, output):
                    memory.homes[output] = home
                    taken.add(home)
                    continue
            if state_to_be is None or state_to_be in taken or last_read[state_to_be] >= at:
                continue
            if graph.updates[state_to_be].base is output:
                memory.homes[output] = state_to_be
                taken.add(state_to_be)


def _only_overwritten(span: Span, output: Tensor) -> bool:
    """Whether the span reads the old values only as what this output starts from."""
    target = output.inputs[0].base
    reads = sum(x.base is target for node in span.nodes for x in node.inputs)
    return reads == (2 if output.kind is Kind.NEW_STATE else 1)


def _lay_out_arenas(
    memory: Memory,
    steps: Sequence[Step],
    places: Mapping[Tensor, Backend],
    last_read: Mapping[Tensor, float],
) -> None:
    death: dict[Tensor, float] = defaultdict(lambda: -1)
    for step in steps:
        for output in step.span.outputs:
            death[memory.home(output)] = max(death[memory.home(output)], last_read[output])
    dying = defaultdict(list)
    arenas: dict[Backend, Arena] = {}
    for at, step in enumerate(steps):
        for output in step.span.outputs:
            if output not in memory.homes:
                backend = places[output]
                arena = arenas.setdefault(backend, Arena(backend.alignment))
                memory.offsets[output] = arena.take(output.nbytes + backend.guard)
                dying[death[output]].append(output)
        for tensor in dying.pop(at, ()):
            backend = places[tensor]
            arenas[backend].give_back(memory.offsets[tensor], tensor.nbytes + backend.guard)
    memory.arena_sizes = {backend: arena.size for backend, arena in arenas.items()}


class Arena:
    """Best fit over a sorted list of holes."""

    def __init__(self, alignment: int) -> None:
        self.alignment = alignment
        self.size = 0
        self.holes: list[tuple[int, int]] = []  # (start, stop)

    def take(self, nbytes: int) -> int:
        nbytes = round_up(nbytes, self.alignment)
        fitting = [hole for hole in self.holes if hole[1] - hole[0] >= nbytes]
        if not fitting:
            start = (
                self.holes.pop()[0] if self.holes and self.holes[-1][1] == self.size else self.size
            )
            self.size = start + nbytes
            return start
        start, stop = hole = min(fitting, key=lambda hole: hole[1] - hole[0])
        at = self.holes.index(hole)
        self.holes[at : at + 1] = [(start + nbytes, stop)] if start + nbytes < stop else []
        return start

    def give_back(self, start: int, nbytes: int) -> None:
        stop = start + round_up(nbytes, self.alignment)
        at = bisect.bisect(self.holes, (start, stop))
        if at < len(self.holes) and self.holes[at][0] == stop:
            stop = self.holes.pop(at)[1]
        if at and self.holes[at - 1][1] == start:
            at -= 1
            start = self.holes.pop(at)[0]
        self.holes.insert(at, (start, stop))
