"""Pass 5: where every value lies. It comes last, so fusion can never clobber a live value."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ggpy.fusion.span import Options, Span
from ggpy.graph.graph import Graph
from ggpy.graph.op import Kind
from ggpy.graph.state import State
from ggpy.graph.tensor import Tensor
from ggpy.runtime.arena import Arena
from ggpy.runtime.backend import Backend
from ggpy.runtime.scheduled import STORE, Memory, ScheduledSpan


def plan_memory(
    steps: Sequence[ScheduledSpan], graph: Graph, places: Mapping[Tensor, Backend]
) -> Memory:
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
    memory: Memory, steps: Sequence[ScheduledSpan], graph: Graph, last_read: Mapping[Tensor, float]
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
    steps: Sequence[ScheduledSpan],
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


def stores(
    graph: Graph, places: dict[Tensor, Backend], memory: Memory, options: Options
) -> Iterator[ScheduledSpan]:
    """A final copy for each state whose new value was not computed in place.

    Each is entered in `places` and `memory`.
    """
    for state, value in graph.updates.items():
        if memory.home(value.base) is not state:
            node = Tensor(STORE, state.shape, state.dtype, value)
            backend = places[node] = places[state]
            memory.homes[node] = state
            seconds = backend.rates.launch + 2 * state.nbytes / backend.rates.bandwidth
            span = Span.unfused([node], options)
            yield ScheduledSpan(backend.name, None, span, None, seconds, seconds, "stores a state")
