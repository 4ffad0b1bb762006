"""`gg.compile`: check the arguments, and run the passes in turn."""

import functools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ggpy.errors import Error, ShapeError
from ggpy.fusion.pattern import Pattern
from ggpy.fusion.span import Options, Span
from ggpy.graph.const import Const, as_tensor
from ggpy.graph.custom import CustomOp, inlined
from ggpy.graph.dims import Sizes, Undecided
from ggpy.graph.graph import Graph, with_limits
from ggpy.graph.op import Kind
from ggpy.graph.ops.convolution import conv
from ggpy.graph.ops.masks import masking_inputs
from ggpy.graph.specialise import alone, specialised
from ggpy.graph.state import State
from ggpy.graph.tensor import INPUT, Operand, Tensor
from ggpy.graph.walk import topological
from ggpy.runtime import discovery
from ggpy.runtime.backend import Backend
from ggpy.runtime.budget import Budget, NoRoomError
from ggpy.runtime.dims import Dims, too_small
from ggpy.runtime.executable import Executable
from ggpy.runtime.offload import Route
from ggpy.runtime.outputs import Outputs, listed
from ggpy.runtime.plan import Plan
from ggpy.runtime.scheduled import Schedule, ScheduledSpan
from ggpy.schedule.channels_last import with_channels_last
from ggpy.schedule.choose import Chooser, Offers
from ggpy.schedule.forms import FORMS
from ggpy.schedule.memory import plan_memory, stores
from ggpy.schedule.offload import offload_of, with_uploads
from ggpy.schedule.order import running_order, with_copies_together
from ggpy.schedule.place import Placement, is_split, place
from ggpy.schedule.plan_cache.key import Request
from ggpy.schedule.plan_cache.store import Decisions, remembered
from ggpy.schedule.rewrites.table import rewritten
from ggpy.schedule.simplify import simplify
from ggpy.schedule.timing import slowdown

MAX_THREADS = 1024
_log = logging.getLogger("ggpy.plans")


def compile(
    outputs: Outputs,
    backend: str | Backend | Sequence[str | Backend] | None = None,
    fuse: bool | str | Iterable[str] = True,
    updates: Mapping[Any, Operand] | None = None,
    fallback: bool = True,
    precision: str = "fast",
    *,
    patterns: Iterable[Pattern] = (),
    threads: int | None = None,
    budgets: Mapping[str, int] | Budget | None = None,
    pin: Mapping[str, str] | None = None,
    form: str | None = None,
    offload: bool = True,
) -> Plan:
    """A plan that computes the outputs, and gives each state in `updates` its new value.

    For a list or a dict of outputs, a call returns a tuple or a dict.
    `backend` is a name, a list of names, or None for the best one present. `fuse` is True, False,
    or the names of the patterns allowed; `patterns` offers the caller's own. With `fallback`, an
    op that the backend cannot run goes to the CPU. `precision` is "fast", where a matmul may round
    its activations, or "exact". Whole layers fill the listed backends in turn, each up to its free
    memory and its bytes in `budgets`; `pin` puts tensors whose names match a glob on a given
    backend. `form` runs each recurrence "recurrent", "chunked" or "decomposed" where it can, in
    place of the cheapest form. With `offload`, a call that is large enough to gain by it streams
    the CPU's weights to a GPU, and multiplies there.
    """
    budget = budgets if isinstance(budgets, Budget) else Budget(backend, budgets, pin)
    # Plans that share a budget may each use just some of its backends.
    backends = discovery.listed(backend) if budget is budgets else budget.backends
    options = _options(precision, threads, _form(form, backends))
    roots, results = listed("compile", outputs)
    graph = _graph(roots, updates or {})
    # A plan with dims may be scheduled again, for one size.
    fuse = list(fuse) if isinstance(fuse, Iterator) else fuse
    patterns = list(patterns) if isinstance(patterns, Iterator) else patterns
    tensors = topological([*graph.roots, *graph.updates])
    plain = graph
    if custom := {x.op for x in tensors if isinstance(x.op, CustomOp)}:
        plain = inlined(graph)
        declared = {op for op in custom if any(op in x.registry.ops for x in backends)}

        def keeps(node: Tensor) -> bool:
            return node.op in declared and (fuse is not True or _pays(node, backends, options))

        graph = inlined(graph, keeps) if declared else plain
        tensors += topological(plain.roots, set(tensors))
    inputs, dims, masks = _inputs(tensors), Dims(tensors), masking_inputs(plain.roots)

    def scheduled(graph: Graph, routes: Mapping[Const, Route]) -> Schedule:
        streamed: dict[Tensor, Backend] = {x: route.device for x, route in routes.items()}
        asked = backends, fallback, budget, options, fuse, patterns, streamed

        def decide(graph: Graph) -> Decisions:
            placement, spans = chosen_spans(simplify(with_limits(graph)), *asked)
            return Decisions(placement.graph, placement.places, spans)

        graph, places, spans, is_from_disk = remembered(Request(graph, *asked), decide)
        spans = list(
            with_uploads(list(with_copies_together(spans, places)), places, routes, options)
        )
        memory = plan_memory(spans, graph, places)
        spans += stores(graph, places, memory, options)
        return Schedule(graph, spans, places, memory, options, is_from_disk)

    def build(graph: Graph, inputs: dict[str, Tensor]) -> Executable:
        def bound(schedule: Schedule) -> Executable:
            own = inputs | _inputs(topological(schedule.graph.roots))
            return Executable(schedule, budget, own, masks)

        schedule = scheduled(graph, {})
        executable = bound(schedule)
        if offload and is_split(backends, budget):
            executable.offload = offload_of(schedule.spans, schedule.places, budget)
        if chosen := executable.offload:
            try:
                streaming = scheduled(graph, chosen.routes)
                if streaming.memory.uploads:
                    executable.streaming = bound(streaming)
                    executable.streaming.offload = chosen
                else:
                    chosen.refusal = "it cannot run their matmuls"
            except (NoRoomError, Undecided) as error:
                chosen.refusal = str(error)
                _log.warning("weights cannot stream, so large steps will be slower: %s", error)
        return executable

    def specialise(sizes: Sizes) -> Executable:
        try:
            fixed = specialised(graph, sizes)
        except ShapeError as error:
            raise too_small(sizes, error) from None
        return build(fixed, {name: alone(x, sizes) for name, x in inputs.items()})

    def exact() -> Plan:
        _log.info("a convolution's result is not finite, so such calls get an exact plan")
        others: Any = {
            "patterns": patterns,
            "threads": threads,
            "budgets": budget,
            "offload": offload,
        }
        return compile(
            list(graph.outputs), backends, fuse, graph.updates, fallback, "exact", **others
        )

    try:
        general = build(graph, inputs)
    except Undecided as reason:
        _log.info("each size gets a plan of its own: %s", reason)
        general = None
    convolves = any(x.op is conv for x in tensors)  # no other plan need keep its graph
    return Plan(
        inputs,
        dims,
        general,
        specialise if dims.by_name else None,
        results,
        exact if convolves else None,
    )


def _pays(node: Tensor, backends: Sequence[Backend], options: Options) -> bool:
    """Whether the kernel of a user's op is as quick as those that its function would get."""
    backend = next(x for x in backends if node.op in x.registry.ops)
    span = Span.unfused([node], options)
    return not backend.registry.fuses_freely() or slowdown(compile, span, backend) <= 1


def _inputs(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    return {str(x.name): x for x in tensors if x.op is INPUT}


def chosen_spans(
    graph: Graph,
    backends: Sequence[Backend],
    fallback: bool,
    budget: Budget,
    options: Options,
    fuse: bool | str | Iterable[str],
    patterns: Iterable[Pattern],
    streamed: Mapping[Tensor, Backend] | None = None,
) -> tuple[Placement, list[ScheduledSpan]]:
    """The passes that decide what runs where, on a simplified graph.

    They need no device, except to time a user's kernel when the scheduler is free to choose.
    """
    patterns = [patterns] if isinstance(patterns, Pattern) else list(patterns)
    rates = backends[0].rates if options.precision == "fast" else None
    laid_out = with_channels_last(graph, {op for x in backends for op in x.registry.ops}, rates)
    graph = graph if laid_out is graph else simplify(laid_out)
    if fuse is True and (first := backends[0]).registry.fuses_freely():
        graph = rewritten(graph, first, options, _offers(backends, fuse, patterns)[first])
    placement = place(graph, backends, fallback, budget, options, streamed or {})
    nodes = running_order(placement.graph)
    for node in nodes:
        if node.kind is Kind.NEW_STATE:
            placement.places[node] = placement.places[node.inputs[1]]
    used = dict.fromkeys([*backends, *placement.places.values()])
    offers = _offers(list(used), fuse, patterns)
    timer = functools.partial(slowdown, compile) if fuse is True else None
    return placement, Chooser(nodes, placement, offers, options, timer).choose()


def _options(precision: str, threads: int | None, form: str | None) -> Options:
    if precision not in ("fast", "exact"):
        raise Error(f"compile: precision must be 'fast' or 'exact'; got {precision!r}")
    if threads is not None and (not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS):
        raise Error(f"compile: threads must be from 1 to {MAX_THREADS}; got {threads!r}")
    return Options(precision, threads, form)


def _form(form: Any, backends: Sequence[Backend]) -> str | None:
    offered = ([*backend.registry.forms(), *backend.tile_shapes] for backend in backends)
    known = sorted({*FORMS}.union(*offered))
    if form is not None and (not isinstance(form, str) or form not in known):
        raise Error(f"compile: form must be None or one of {', '.join(known)}; got {form!r}")
    return form


def _graph(outputs: list[Tensor], updates: Mapping[Any, Operand]) -> Graph:
    if not isinstance(updates, Mapping):
        raise ShapeError("compile: updates must map each state to its new value")
    values = {}
    for state, given in updates.items():
        if not isinstance(state, State):
            raise ShapeError(f"compile: only a gg.state can be updated; got {state!r}")
        value = values[state] = as_tensor("compile: updates", given, state.dtype)
        if value.shape != state.shape:
            raise ShapeError(f"compile: {state!r} cannot be updated to the shape {value.shape}")
    return Graph(tuple(outputs), values)


def _offers(
    backends: Sequence[Backend], fuse: bool | str | Iterable[str], own: Iterable[Pattern]
) -> dict[Backend, Offers]:
    """The patterns that each backend may use. The order breaks ties: the most specific first."""
    own = [own] if isinstance(own, Pattern) else list(own)
    if others := [x for x in own if not isinstance(x, Pattern)]:
        raise Error(f"compile: patterns are made by @gg.pattern; got {others[0]!r}")
    offers = {}
    for backend in backends:
        declared = backend.registry.patterns
        offered = {x: declared.get(x) or backend.registry.generators() for x in own} | declared
        offers[backend] = dict(sorted(offered.items(), key=lambda item: item[0].open_ended))
    allowed = _allowed(fuse, offers)
    return {
        backend: {x: kernels for x, kernels in offered.items() if x.name in allowed}
        for backend, offered in offers.items()
    }


def _allowed(fuse: Any, offers: Mapping[Backend, Offers]) -> set[str]:
    known = {pattern.name for offered in offers.values() for pattern in offered}
    if not isinstance(fuse, Iterable | Pattern):
        return known if fuse else set()
    given = [fuse] if isinstance(fuse, str | Pattern) else list(fuse)
    allowed = {x.name if isinstance(x, Pattern) else x for x in given}
    if not allowed <= known:  # a name that only another backend declares is no mistake
        known |= {x.name for b in discovery.backend_classes().values() for x in b.registry.patterns}
    if unknown := allowed - known:
        raise Error(
            f"compile: unknown pattern {unknown.pop()!r}; known: {', '.join(sorted(known))}"
        )
    return allowed
