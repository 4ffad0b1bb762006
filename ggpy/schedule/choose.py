"""Pass 4, fusion: choose which nodes run together as one span.

The choice is greedy: every match of every pattern gets a cost estimate, and the one that saves
most is taken first. Matches around a matmul or a recurrence go before all others, because that
kernel is launched anyway, unless a template's own kernel runs some of their nodes for less.
A match that has lost nodes to another is grown again from the rest.
A backend's conditions are checked last, because they may have to lower the span.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ggpy.fusion.dataflow import Dataflow
from ggpy.fusion.matcher import is_exact
from ggpy.fusion.pattern import Match, Pattern
from ggpy.fusion.registry import Kernel
from ggpy.fusion.span import Options, Span, extent
from ggpy.graph.op import Kind
from ggpy.graph.tensor import Tensor, are_same
from ggpy.runtime import cost
from ggpy.runtime.backend import Backend
from ggpy.runtime.scheduled import TRANSFER, Refusal, ScheduledSpan
from ggpy.schedule.order import ahead_of_the_checks
from ggpy.schedule.place import Placement, unit_of

Offers = Mapping[Pattern, Sequence[Kernel]]
"""The patterns that a backend may use, in order of preference, with their kernels."""


class Candidate(NamedTuple):
    pattern: Pattern
    kernel: Kernel
    match: Match
    recompute: bool  # whether shared values are computed again, rather than written out


class Estimate(NamedTuple):
    span: Span
    owned: frozenset[Tensor]  # the span's other nodes are also computed elsewhere
    fused: float
    unfused: float


@dataclass(eq=False)
class Chooser:
    nodes: Sequence[Tensor]
    placement: Placement
    offers: Mapping[Backend, Offers]
    options: Options
    slowdown: Callable[[Span, Backend, Pattern], float] | None = None
    """Times a template's own kernel against the generated ones."""

    def __post_init__(self) -> None:
        nodes, placement = self.nodes, self.placement
        self.results = {root.base for root in placement.graph.roots}
        self.kept = set(self.results)
        # No span mixes nodes that run before the index checks with nodes that run after.
        self.ahead = ahead_of_the_checks(placement.graph)
        self.ahead.update(
            x for x in nodes if x.kind is Kind.NEW_STATE and x.inputs[1] in self.ahead
        )
        sides = {x: (placement.places[x], x in self.ahead) for x in nodes}
        self.flow = Dataflow(nodes, self.kept, sides)
        self.queue: list[tuple[tuple[float, ...], Candidate, Estimate]] = []
        self.ticket = itertools.count()
        self.tried: set[tuple[Pattern, Match | frozenset[Tensor]]] = set()
        self.rivals: dict[Tensor, list[tuple[Candidate, Estimate]]] = defaultdict(list)
        """By their roots, the matches of templates that have kernels of their own."""
        self.refusals: dict[Tensor, dict[str, tuple[Refusal, Sequence[Tensor]]]] = defaultdict(dict)
        self.scheduled: dict[Tensor, ScheduledSpan] = {}
        for unit in self.flow.units():
            self.scheduled.update(dict.fromkeys(unit.nodes, self._unfused(unit.nodes)))

    def _unfused(self, nodes: list[Tensor]) -> ScheduledSpan:
        span = Span.unfused(nodes, self.options)
        if span.node.op is TRANSFER:
            rates = self.placement.forms.rates(self.placement.places[span.node])
            item = self._schedule(None, span, None, cost.seconds(span, None, rates))
            sender = self.placement.places[span.inputs[0]]
            item.note = f"{span.node.held_bytes:,} bytes from {sender.name}"
        else:
            variant = self.placement.choices[span.node].variant
            item = self._schedule(None, span, variant.kernel, variant.seconds)
        item.unfused_seconds = item.seconds
        return item

    def _schedule(
        self, pattern: str | None, span: Span, kernel: Kernel | None, seconds: float
    ) -> ScheduledSpan:
        item = ScheduledSpan(self.placement.places[span.node].name, pattern, span, kernel, seconds)
        item.detour = next(filter(None, map(self.placement.notes.get, span.nodes)), None)
        notes = [item.detour]
        for choice in filter(None, map(self.placement.choices.get, span.nodes)):
            item.form = item.form or choice.variant.form
            notes.append(choice.reason)
        item.note = "; ".join(filter(None, notes)) or None
        return item

    def _kernels(self, pattern: Pattern, match: Match, seed: Tensor) -> list[Kernel]:
        """The pattern's kernels. Around a recurrence, only those of the form chosen for it."""
        recurrences = (x for x in match.nodes if x.kind is Kind.RECURRENCE)
        forms = {None, *(self.placement.choices[x].variant.form for x in recurrences)}
        return [x for x in self.offers[self.placement.places[seed]][pattern] if x.form in forms]

    def _seconds(self, span: Span, kernel: Kernel) -> float:
        """A recurrence costs its form's time alone, plus what the fused ops add."""
        rates = self.placement.forms.rates(self.placement.places[span.node])
        if kernel.form is None:
            return cost.seconds(span, kernel, rates)
        recurrence = span.nodes_of(Kind.RECURRENCE)[0]
        alone = Span.unfused(unit_of(recurrence), self.options)
        added = cost.seconds(span, None, rates) - cost.seconds(alone, None, rates)
        return self.placement.choices[recurrence].variant.seconds + max(added, 0)

    def choose(self) -> list[ScheduledSpan]:
        for backend, offered in self.offers.items():
            here = [node for node in self.flow.nodes if self.placement.places[node] is backend]
            for pattern in offered:
                self._seed(pattern, here, backend.max_span_nodes)
        while self.queue:
            _, candidate, estimate = heapq.heappop(self.queue)
            self._decide(candidate, estimate)
        return self._spans()

    def _seed(self, pattern: Pattern, seeds: Iterable[Tensor], limit: int) -> None:
        covered: set[Tensor] = set()
        for seed in reversed(self.flow.ordered(seeds)):
            if seed in covered or seed in self.flow.claimed:
                continue
            for match in pattern.matches(self.flow, seed, limit):
                if pattern.open_ended:
                    # Smaller values may do better in a span of their own, so they stay seeds.
                    covered.update(x for x in match.nodes if _peers(x, seed))
                    lone = sum(node.kind is not Kind.NEW_STATE for node in match.nodes) < 2
                    if lone or (pattern, match.nodes) in self.tried:
                        continue
                    self.tried.add((pattern, match.nodes))
                shares = any(self.flow.escapes(x, match.nodes) for x in match.nodes - {seed})
                for kernel in self._kernels(pattern, match, seed):
                    self._offer(Candidate(pattern, kernel, match, not kernel.general))
                    if shares and kernel.general and not pattern.open_ended:
                        self._offer(Candidate(pattern, kernel, match, True))

    def _offer(self, candidate: Candidate) -> None:
        estimate = self._estimate(candidate)
        backend = self.placement.places[estimate.span.node]
        preference = list(self.offers[backend]).index(candidate.pattern)
        loss = round(estimate.fused - estimate.unfused, 15)
        optional = not estimate.span.nodes_of(Kind.MATMUL, Kind.RECURRENCE)
        rank = (optional, loss, preference, next(self.ticket))
        heapq.heappush(self.queue, (rank, candidate, estimate))
        if (root := candidate.match.root) is not None and not candidate.kernel.general:
            self.rivals[root].append((candidate, estimate))

    def _estimate(self, candidate: Candidate) -> Estimate:
        match, kernel = candidate.match, candidate.kernel
        nodes = self.flow.ordered(match.nodes)
        owned = match.nodes
        if match.root is not None:
            owned = owned - self._recomputed(candidate, nodes)
        outputs = tuple(x for x in nodes if x in owned and self.flow.escapes(x, owned))
        span = Span(nodes, outputs, self.options, None if kernel.general else match.binding)
        fused = self._seconds(span, kernel) * self._measured(candidate, span)
        apart = (x for x in nodes if x in owned and x.kind is not Kind.NEW_STATE)
        return Estimate(span, owned, fused, sum(self.scheduled[node].seconds for node in apart))

    def _measured(self, candidate: Candidate, span: Span) -> float:
        """The factor by which a kernel that declares no cost differs from a generated one."""
        kernel, backend = candidate.kernel, self.placement.places[span.node]
        if not self.slowdown or kernel.general or kernel.cost or candidate.pattern.open_ended:
            return 1.0
        is_comparable = backend.registry.fuses_freely() and not span.has_dims
        return self.slowdown(span, backend, candidate.pattern) if is_comparable else 1.0

    def _recomputed(self, candidate: Candidate, nodes: Sequence[Tensor]) -> set[Tensor]:
        """The nodes of a template's match that another span computes too, with their sources."""
        root = candidate.match.root
        again: set[Tensor] = set()
        assert root is not None
        for node in reversed(nodes):
            if node is root or node.op.overwrites:
                continue
            shared = self.flow.escapes(node, candidate.match.nodes)
            unwritable = candidate.recompute or extent(node) != extent(root)
            feeds_one = not again.isdisjoint(self.flow.users[node])
            if node in self.flow.claimed or feeds_one or (shared and unwritable):
                again.add(node)
        return again

    def _decide(self, candidate: Candidate, offered: Estimate) -> None:
        pattern, match = candidate.pattern, candidate.match
        if match.root in self.flow.claimed:
            winner = self.scheduled[match.root].pattern
            if winner != pattern.name:
                self._refuse(candidate, offered, f"{winner} saves more on these nodes", saves=False)
            return
        if pattern.open_ended and not self.flow.claimed.isdisjoint(match.nodes):
            backend = self.placement.places[offered.span.node]
            self._seed(pattern, match.nodes, backend.max_span_nodes)
            return
        estimate = self._estimate(candidate)
        if estimate.owned != offered.owned or not are_same(
            estimate.span.outputs, offered.span.outputs
        ):
            self._offer(candidate)
        elif rival := self._cheaper_within(candidate, estimate):
            self._decide(*rival)
            self._decide(candidate, offered)
        elif reason := self._refusal(candidate, estimate) or self.flow.claim(estimate.owned):
            self._refuse(candidate, estimate, reason, saves=estimate.fused < estimate.unfused)
            if pattern.open_ended and len(match.nodes) > 2:
                self._seed(pattern, match.nodes, (len(match.nodes) + 1) // 2)
        else:
            self._accept(candidate, estimate)

    def _cheaper_within(
        self, candidate: Candidate, estimate: Estimate
    ) -> tuple[Candidate, Estimate] | None:
        """A match among these nodes, whose own kernel takes less than the span would save without
        them. Each is tried once."""
        span = estimate.span
        for root in span.nodes if self.rivals and candidate.kernel.general else ():
            for at, (_, own) in enumerate(self.rivals.get(root, ())):
                rest = tuple(x for x in span.nodes if x not in own.owned)
                if rest and own.owned <= estimate.owned:
                    outputs = tuple(x for x in rest if self.flow.escapes(x, set(rest)))
                    rates = self.placement.forms.rates(self.placement.places[root])
                    without = cost.roofline(Span(rest, outputs, self.options), rates)
                    if own.fused + without < cost.roofline(span, rates):
                        return self.rivals[root].pop(at)
        return None

    def _refusal(self, candidate: Candidate, estimate: Estimate) -> str | None:
        span = estimate.span
        if estimate.fused > estimate.unfused:
            fused, unfused = estimate.fused * 1e6, estimate.unfused * 1e6
            return f"it would take {fused:.1f} us (unfused {unfused:.1f})"
        if any(
            x.kind is Kind.RECURRENCE or x.op.overwrites for x in set(span.nodes) - estimate.owned
        ):
            return "it would have to change a state twice"
        claimed = filter(self.flow.claimed.__contains__, span.inputs)
        if any(x not in set(self.scheduled[x].span.outputs) for x in claimed):
            return "it needs a value that stays inside another span"
        if span.binding and (
            {x.base for x in span.arguments}.intersection(span.nodes)
            or not is_exact(candidate.match)
        ):
            return "its kernel takes only the template as written, with no views between the ops"
        return candidate.kernel.refusal(span)

    def _refuse(self, candidate: Candidate, estimate: Estimate, reason: str, saves: bool) -> None:
        """Each node remembers its first refusal by each pattern, which is the largest."""
        name, span = candidate.pattern.name, estimate.span
        heavy = span.nodes_of(Kind.RECURRENCE) or span.nodes_of(Kind.MATMUL)
        if (node := candidate.match.root) is None:
            node = heavy[0] if heavy else span.nodes[-1]
        refusal = Refusal(name, tuple(span.ops), reason, saves)
        self.refusals[node].setdefault(name, (refusal, span.nodes))

    def _accept(self, candidate: Candidate, estimate: Estimate) -> None:
        span = estimate.span
        item = self._schedule(candidate.pattern.name, span, candidate.kernel, estimate.fused)
        item.unfused_seconds = estimate.unfused
        self.scheduled.update(dict.fromkeys(estimate.owned, item))
        if len(estimate.owned) < len(span.nodes):
            self.kept.update(span.inputs)  # a node that is computed twice is read from twice

    def _spans(self) -> list[ScheduledSpan]:
        """The spans in order, without those that recomputation has made dead."""
        spans, needed = [], set(self.results)
        for unit in reversed(self.flow.units()):
            item = self.scheduled[unit.nodes[0]]
            if needed.isdisjoint(item.span.outputs):
                continue
            _trim(item, needed)
            needed.update(item.span.inputs)
            inside = set(item.span.nodes)
            refusals = (
                r._replace(is_loss=False) if inside.issuperset(nodes) else r
                for node in unit.nodes
                for r, nodes in self.refusals[node].values()
            )
            own = (item.pattern, tuple(item.ops))
            item.refusals = [r for r in refusals if (r.pattern, r.ops) != own]
            spans.append(item)
        spans.reverse()
        return sorted(spans, key=lambda item: item.span.node not in self.ahead)


def _peers(node: Tensor, seed: Tensor) -> bool:
    return node.kind is seed.kind is Kind.MATMUL or extent(node) == extent(seed)


def _trim(item: ScheduledSpan, needed: set[Tensor]) -> None:
    outputs = tuple(x for x in item.span.outputs if x in needed or x.op.overwrites)
    if (
        item.pattern
        and item.kernel
        and item.kernel.general
        and len(outputs) < len(item.span.outputs)
    ):
        trimmed = replace(item.span, outputs=outputs)
        if item.kernel.refusal(trimmed) is None:
            item.span = trimmed
