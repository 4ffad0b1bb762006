"""Pass 2: a backend for every node, and a kernel there or a decomposition."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from ggpy.backend import Backend
from ggpy.discovery import host_backends
from ggpy.errors import BackendError
from ggpy.graph.leaves import Const, State
from ggpy.graph.op import Decomposition, Kind, structural
from ggpy.graph.ops.recurrence import new_state
from ggpy.graph.tensor import Tensor
from ggpy.graph.walk import rebuilt, topological
from ggpy.schedule.forms import DECOMPOSED, Choice, Forms
from ggpy.schedule.graph import Graph
from ggpy.span import Options, Span

TRANSFER = structural("CPY", Kind.OTHER)
"""A copy of a value from another backend."""


@dataclass(frozen=True)
class Devices:
    """Where the caller lets nodes run."""

    backends: Sequence[Backend]
    fallback: bool
    budgets: Mapping[Backend, int]
    pins: Mapping[str, Backend]


@dataclass
class Placement:
    graph: Graph
    forms: Forms
    places: dict[Tensor, Backend] = field(default_factory=dict)  # computed nodes and states
    notes: dict[Tensor, str] = field(default_factory=dict)  # why a node left its backend
    choices: dict[Tensor, Choice] = field(default_factory=dict)  # how each node would run alone


def place(graph: Graph, devices: Devices, options: Options) -> Placement:
    placer = _Placer(devices, options)
    graph = graph.rewritten(placer.place)
    placer.keep_copies_few(topological(graph.roots))
    return placer.with_transfers(graph)


def unit_of(node: Tensor) -> tuple[Tensor, ...]:
    return (node, new_state(node)) if node.kind is Kind.RECURRENCE else (node,)


class _Placer:
    def __init__(self, devices: Devices, options: Options) -> None:
        self.devices = devices
        self.options = options
        self.places: dict[Tensor, Backend] = {}
        self.notes: dict[Tensor, str] = {}
        self.forms = Forms()
        self.choices: dict[Tensor, Choice] = {}
        self.stored: dict[Tensor, Backend] = {}
        self.used = dict.fromkeys(devices.backends, 0)
        self.current = 0
        self.decomposed_states: dict[Tensor, Tensor] = {}

    def place(self, node: Tensor) -> Tensor:
        if node.kind in (Kind.LEAF, Kind.VIEW):
            return node
        if node.kind is Kind.NEW_STATE:
            if node.inputs[1] in self.decomposed_states:
                return self.decomposed_states[node.inputs[1]]
            self.places[node] = self.places[node.inputs[1]]
            return node
        return self._settle(node, self._preferred(node))

    def _settle(self, node: Tensor, preferred: Backend) -> Tensor:
        reasons: list[str] = []
        for backend in self._backends(preferred):
            result = self._placed(node, backend)
            if not isinstance(result, str):
                if reasons:
                    self.notes.setdefault(result.base, "; ".join(reasons))
                return result
            reasons.append(f"{backend.name}: {result}")
        advice = "" if self.devices.fallback else "; fallback=True would let the CPU run it"
        shapes = ", ".join(f"{x.shape} {x.dtype}" for x in node.inputs)
        raise BackendError(f"cannot run {node.op.name} of {shapes} ({'; '.join(reasons)}){advice}")

    def _backends(self, preferred: Backend) -> Iterator[Backend]:
        listed = list(dict.fromkeys([preferred, *self.devices.backends]))
        yield from listed
        if self.devices.fallback:
            yield from (backend for backend in host_backends() if backend not in listed)

    def _placed(self, node: Tensor, backend: Backend) -> Tensor | str:
        """The node or what replaces it, on this backend; or the reason why it cannot run there."""
        choices = self.forms.choices(Span.unfused(unit_of(node), self.options), backend)
        for choice in () if isinstance(choices, str) else choices:
            if choice.way.kernel:
                self.places[node], self.choices[node] = backend, choice
                return node
            assert node.op.alternative
            result = self._decomposed(node, backend, node.op.alternative.build, choice)
            if result is not None:
                return result
        result = self._decomposed(node, backend, node.op.decompose)
        if result is not None:
            return result
        return choices if isinstance(choices, str) else f"no kernel for {node.op.name}"

    def _decomposed(
        self, node: Tensor, backend: Backend, build: Decomposition, choice: Choice | None = None
    ) -> Tensor | None:
        """The node in simpler ops, placed, if the backend can run all of those."""
        results = build(node)
        if results is None:
            return None
        roots = results if isinstance(results, tuple) else (results,)
        done = {source: source for x in node.inputs for source in (x, x.base)}
        for piece in topological(roots, stop=done):
            part = rebuilt(piece, [done[source] for source in piece.inputs])
            if part.kind is Kind.NEW_STATE:
                part = self.place(part)
            elif part.kind not in (Kind.LEAF, Kind.VIEW):
                placed = self._placed(part, backend)
                if isinstance(placed, str):
                    return None
                part = placed
            done[piece] = part
        out = done[roots[0]]
        if len(roots) > 1:
            self.decomposed_states[out] = done[roots[1]]
        if choice and (last := self.choices.get(out.base)):
            reason = f"{node.op.name} {choice.reason}"
            self.choices[out.base] = Choice(last.way._replace(form=DECOMPOSED), reason)
        return out

    def _preferred(self, node: Tensor) -> Backend:
        """Weights fill the listed backends in turn, and a node runs beside its weights."""
        stored = [x.base for x in node.inputs if isinstance(x.base, Const | State)]
        stored = sorted((x for x in stored if x.literal is None), key=lambda x: -x.nbytes)
        for tensor in stored:
            if tensor not in self.stored:
                self.stored[tensor] = self._pinned(tensor) or self._room_for(tensor)
        pinned = next(filter(None, map(self._pinned, stored)), None)
        return pinned or (self.stored[stored[0]] if stored else self.devices.backends[self.current])

    def _pinned(self, tensor: Tensor) -> Backend | None:
        pins = self.devices.pins.items()
        return next((b for glob, b in pins if tensor.name and fnmatchcase(tensor.name, glob)), None)

    def _room_for(self, tensor: Tensor) -> Backend:
        for at, backend in enumerate(self.devices.backends[self.current :], self.current):
            budget = self.devices.budgets.get(backend)
            if budget is None or self.used[backend] + tensor.nbytes <= budget:
                self.used[backend] += tensor.nbytes
                self.current = at
                return backend
        budgets = ", ".join(f"{b.name} {size:,}" for b, size in self.devices.budgets.items())
        raise BackendError(
            f"the weights do not fit their budgets ({budgets} bytes): after "
            f"{sum(self.used.values()):,} bytes, {tensor!r} needs {tensor.nbytes:,} more"
        )

    def keep_copies_few(self, order: list[Tensor]) -> None:
        """Move a cheap node that stands between nodes of one other backend over to it."""
        around: dict[Tensor, list[Backend | None]] = {}
        for node in filter(self.places.__contains__, order):
            for source in node.inputs:
                if source.base.literal is None:
                    around.setdefault(node, []).append(self.places.get(source.base))
                    around.setdefault(source.base, []).append(self.places[node])
        for node, backends in around.items():
            other = backends[0]
            between = len(backends) > len(node.inputs) and len(set(backends)) == 1
            movable = node.kind is Kind.ELEMENTWISE and other and other is not self.places[node]
            if between and movable and other:
                choices = self.forms.choices(Span.unfused([node], self.options), other)
                if not isinstance(choices, str):
                    self.places[node], self.choices[node] = other, choices[0]
                    self.notes[node] = "moved here to save two copies"

    def with_transfers(self, graph: Graph) -> Placement:
        """Add a copy wherever a node reads a value or a state that lives on another backend."""
        result = Placement(graph, self.forms)
        places = result.places
        done: dict[Tensor, Tensor] = {}
        copies: dict[tuple[Tensor, Backend], Tensor] = {}

        def brought(x: Tensor, backend: Backend) -> Tensor:
            if isinstance(x.base, State):
                places.setdefault(x.base, backend)
            if places.get(x.base, backend) is backend:
                return x
            fresh = Tensor(TRANSFER, x.base.shape, x.dtype, x.base)
            copy = copies.setdefault((x.base, backend), fresh)
            places[copy] = backend
            return copy.viewed(x.layout)

        for tensor in topological(graph.roots):
            inputs = [done[source] for source in tensor.inputs]
            if backend := self.places.get(tensor):
                node = done[tensor] = tensor.with_inputs(tuple(brought(x, backend) for x in inputs))
                places[node] = backend
                if tensor in self.notes:
                    result.notes[node] = self.notes[tensor]
                if tensor in self.choices:
                    result.choices[node] = self.choices[tensor]
            else:
                done[tensor] = rebuilt(tensor, inputs)
        graph = graph.with_roots(done.__getitem__)
        first = self.devices.backends[0]
        updates = {}
        for state, value in graph.updates.items():
            home = places.setdefault(state, places.get(value.base, first))
            updates[state] = brought(value, home)
        for root in graph.roots:
            if isinstance(root.base, State):
                places.setdefault(root.base, first)
        result.graph = Graph(graph.outputs, updates, graph.limits)
        return result
