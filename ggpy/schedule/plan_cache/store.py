"""Reads and writes the files of plans. One that is damaged or stale is built again."""

import json
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from ggpy.fusion.span import Options, Span
from ggpy.graph.graph import Graph
from ggpy.graph.tensor import Tensor
from ggpy.graph.walk import topological
from ggpy.runtime.backend import Backend
from ggpy.runtime.scheduled import Refusal, ScheduledSpan
from ggpy.schedule.plan_cache.key import Key, Request
from ggpy.schedule.plan_cache.records import Reader, Unstorable, Writer
from ggpy.system.cache import FileCache

PLANS = FileCache("plans-1", 128 << 20)
"""A file's content is its key, and then JSON."""
FEWEST_TENSORS = 256
"""A smaller graph is scheduled about as quickly as its key is made and its file is read."""

_log = logging.getLogger("ggpy.plans")


class Decisions(NamedTuple):
    """What passes 1 to 4 give."""

    graph: Graph
    places: dict[Tensor, Backend]
    spans: list[ScheduledSpan]
    is_from_disk: bool = False


def remembered(request: Request, decide: Callable[[Graph], Decisions]) -> Decisions:
    """What `decide` gives for this request, from a file if some process has asked before."""
    tensors = topological([*request.graph.roots, *request.graph.updates])
    try:
        key = Key(request, tensors) if len(tensors) >= FEWEST_TENSORS else None
    except Unstorable as reason:
        _log.debug("the plan is not kept, as %s", reason)
        key = None
    if key is None:
        return decide(request.graph)
    group, head = key.backends[0].name.partition(":")[0], key.digest.encode()
    content = PLANS.read(group, key.digest[:32]) or b""
    if content.startswith(head):
        try:
            return _loaded(json.loads(content[len(head) :]), key, request.options)
        except Exception as error:  # whatever is wrong with it, the passes give the same
            _log.debug("the plan's file cannot be used: %r", error)
    decisions = decide(request.graph)
    try:
        text = json.dumps(_records(decisions, key), separators=(",", ":"))
        PLANS.write(group, key.digest[:32], head + text.encode())
    except Unstorable as reason:
        _log.debug("the plan is not kept, as %s", reason)
    return decisions


def _records(decisions: Decisions, key: Key) -> Any:
    graph, places, spans, _ = decisions
    if not set(places.values()) <= set(key.backends):
        raise Unstorable("it falls back on a backend that its key does not describe")
    if any(item.span.binding for item in spans):
        raise Unstorable("it binds a template's function")
    writer = Writer(key.ops, key.tensors)
    writer.add([*graph.roots, *places, *(x for item in spans for x in item.span.nodes)])
    number = writer.numbers.__getitem__
    kernels = {id(kernel): at for at, kernel in enumerate(key.kernels)}
    firsts: dict[Any, int] = {}
    steps = []
    for at, x in enumerate(spans):
        refusals = tuple(map(tuple, x.refusals))
        reasons = float(x.seconds), float(x.unfused_seconds), x.note, x.detour, refusals, x.form
        steps.append(
            [
                list(map(number, x.span.nodes)),
                list(map(number, x.span.outputs)),
                None if x.kernel is None else kernels[id(x.kernel)],
                writer.value((x.backend, x.pattern, *reasons)),
                firsts.setdefault(x.span.signature, at),
            ]
        )
    homes = [(number(x), key.backends.index(backend)) for x, backend in places.items()]
    ends = writer.value((graph.outputs, graph.updates, graph.limits))
    return writer.values, writer.nodes, ends, homes, steps


def _loaded(records: Any, key: Key, options: Options) -> Decisions:
    values, nodes, ends, homes, steps = records
    reader = Reader(key.ops, key.tensors, values, nodes)
    tensor = reader.tensors.__getitem__
    spans: list[ScheduledSpan] = []
    for inside, outputs, kernel, reasons, first in steps:
        span = Span(tuple(map(tensor, inside)), tuple(map(tensor, outputs)), options)
        if first < len(spans):  # a repeated layer
            vars(span)["signature"] = spans[first].span.signature
        backend, pattern, seconds, unfused, note, detour, refusals, form = reader.value(reasons)
        kernel = None if kernel is None else key.kernels[kernel]
        item = ScheduledSpan(backend, pattern, span, kernel, seconds, unfused, note, detour)
        item.refusals, item.form = [Refusal(*x) for x in refusals], form
        spans.append(item)
    places = {tensor(x): key.backends[backend] for x, backend in homes}
    return Decisions(Graph(*reader.value(ends)), places, spans, is_from_disk=True)
