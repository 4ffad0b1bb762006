"""Timing each span of a plan on its device."""

import json
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ggpy.fusion.span import Options
from ggpy.graph.dims import Sizes
from ggpy.rounding import ceil_div
from ggpy.runtime import cost
from ggpy.runtime.backend import Backend, Copy
from ggpy.runtime.binding import Bound
from ggpy.runtime.scheduled import ScheduledSpan
from ggpy.system.files import write_text

Replay = Callable[[], None]

SHORT = 10
"""A span shorter than this many device synchronisations is lost in their noise."""
LAUNCHES = 128
"""Such a span is timed over at least this many launches in one replay."""


@dataclass(frozen=True)
class Profile:
    """`samples` has the times of each of `steps`, and `whole` the median of the plan's replay."""

    steps: Sequence[ScheduledSpan]
    samples: Sequence[Sequence[float]]
    whole: float

    @property
    def seconds(self) -> list[float]:
        """The median time of each span."""
        return [statistics.median(times) for times in self.samples]

    def __str__(self) -> str:
        total = sum(self.seconds)
        lines = []
        for at, (item, seconds) in enumerate(zip(self.steps, self.seconds)):
            lines.append(
                f"{at:4} {seconds * 1e6:9.1f} us {seconds / (total or 1):6.1%}  "
                f"(estimated {item.seconds * 1e6:7.1f})  {item.backend}  "
                f"{item.pattern or '-'}  {' '.join(item.ops)}"
            )
        lines.append(f"{total * 1e6:.1f} us span by span, {self.whole * 1e6:.1f} us as a whole")
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a trace that ui.perfetto.dev opens, with a track for each backend."""
        tracks = list(dict.fromkeys(item.backend for item in self.steps))
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": at, "args": {"name": name}}
            for at, name in enumerate(tracks, 1)
        ]
        now = 0  # in whole nanoseconds, since rounding could make neighbours overlap
        for at, (item, seconds) in enumerate(zip(self.steps, self.seconds)):
            length = round(seconds * 1e9)
            details = {
                "step": at,
                "ops": " ".join(item.ops),
                "reads": [x.name for x in item.span.inputs if x.name],
                "estimated_us": item.seconds * 1e6,
                "bytes": cost.traffic(item.span),
                "flops": sum(cost.flops(item.span)),
            }
            place = {"pid": 1, "tid": tracks.index(item.backend) + 1}
            times = {"ts": now / 1e3, "dur": length / 1e3}
            name = item.pattern or item.ops[0]
            events.append({"ph": "X", "name": name, **place, **times, "args": details})
            now += length
        about = {"format": "ggpy-trace-1", "whole_us": self.whole * 1e6}
        write_text(path, json.dumps({"traceEvents": events, "otherData": about}))


class _Clock:
    """Times work on one backend, less the overhead of submitting and synchronising."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._probe = backend.allocate(4)
        self.overhead = 0.0
        copy = Copy(self._probe, backend.allocate(4))
        replays = (
            backend.record([copy] * count, lambda x: self._probe, Options()) for count in (1, 9)
        )
        one, nine = (min(self.seconds(replay) for _ in range(20)) for replay in replays)
        self.overhead = min(max(one - (nine - one) / 8, 0), one)

    def seconds(self, *replays: Replay) -> float:
        start = time.perf_counter()
        for replay in replays:
            replay()
        self._backend.read(self._probe)
        return max(time.perf_counter() - start - self.overhead, 0)


def profile(bound: Bound, sizes: Sizes, repeats: int) -> Profile:
    """Spans run in their order, so each finds the caches as it would in a call."""
    backends = [bound.backend_of(item) for item in bound.spans]
    if not backends:
        return Profile([], [], 0.0)
    clocks = {backend: _Clock(backend) for backend in dict.fromkeys(backends)}
    record = bound.recorder()
    alone = [x(sizes) for item in bound.spans for x in record([item])]
    unchecked, checked = bound.replays(sizes)
    passes, wholes = [], []
    for _ in range(repeats + 1):
        passes.append([clocks[b].seconds(replay) for b, replay in zip(backends, alone)])
        wholes.append(clocks[backends[-1]].seconds(*unchecked, *checked))
    samples = [list(times) for times in zip(*passes[1:])]  # the first warms up

    for alike in _alike(bound.spans):
        clock = clocks[backends[alike[0]]]
        if statistics.median(samples[alike[0]]) < SHORT * clock.overhead:
            for replay in alone[: alike[0]]:  # so that the arena holds its inputs
                replay()
            # They alternate, since one alone would find its weights in the cache.
            spans = [bound.spans[at] for at in alike] * ceil_div(LAUNCHES, len(alike))
            replays = [recording(sizes) for recording in record(spans)]
            times = [clock.seconds(*replays) / len(spans) for _ in range(repeats + 1)]
            for at in alike:
                samples[at] = times[1:]
    steps = [x.at(sizes, backend.rates) for x, backend in zip(bound.spans, backends)]
    return Profile(steps, samples, statistics.median(wholes[1:]))


def _alike(spans: Sequence[ScheduledSpan]) -> Iterable[list[int]]:
    """The indices of spans that do the same work on different values, as a model's layers do."""
    groups = defaultdict(list)
    for at, item in enumerate(spans):
        operands = tuple((x.shape, x.dtype) for x in (*item.span.inputs, *item.span.outputs))
        # Computed indices last only until their memory is used again.
        indexed = any(x.dtype == "i32" and x.inputs for x in item.span.inputs)
        groups[at if indexed else (item.backend, item.form, *item.ops, operands)].append(at)
    return groups.values()
