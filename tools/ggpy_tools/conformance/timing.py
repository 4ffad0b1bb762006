"""How long a case's spans take on the device, and the most that the device can do."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import ggpy as gg
from ggpy.fusion.span import Options
from ggpy.runtime import cost
from ggpy.runtime.backend import Buffers, Task
from ggpy_tools.conformance.case import Case, call
from ggpy_tools.conformance.operands import Data, weights
from ggpy_tools.conformance.standins import Forwarder
from ggpy_tools.conformance.support import compiled
from ggpy_tools.conformance.values import Values

SAMPLE_SECONDS = 0.02
SAMPLES = 5
MOST_REPEATS = 256

_STREAM = (16384, 4096)  # 256 MiB of f32, which is more than a cache holds
_SQUARE = (2048, 2048)


class Measure(NamedTuple):
    seconds: float
    nbytes: float
    flops: float
    runs: int
    fused: bool


class Limits(NamedTuple):
    bandwidth: float
    flops: float

    def share(self, measure: Measure) -> float:
        ideal = max(measure.nbytes / self.bandwidth, measure.flops / self.flops)
        return ideal / measure.seconds


class _Repeater(Forwarder):
    """Keeps what it is asked to record, to record it again many times over."""

    def record(
        self, tasks: Sequence[Task], buffers: Buffers, options: Options
    ) -> Callable[[], None]:
        self.repeated = lambda count: self.original.record(list(tasks) * count, buffers, options)
        return self.repeated(1)


def measure(case: Case, backend: gg.Backend, fuse: bool, threads: int | None) -> Measure:
    """The best of a few samples. Inputs stay on the device, and outputs are not fetched."""
    rng, repeater = case.generator(0), _Repeater(backend)
    plan = compiled(case, case.build(rng), repeater, fuse, threads=threads)
    plan.run(case.inputs(plan, rng))
    probe = backend.allocate(4)

    def sample(replay: Callable[[], None], calls: int = 1) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            replay()
        backend.read(probe)  # waits for the device
        return time.perf_counter() - start

    once = repeater.repeated(1)
    repeats = min(int(SAMPLE_SECONDS / min(sample(once), sample(once))) + 1, MOST_REPEATS)
    replay = repeater.repeated(repeats)
    calls = int(SAMPLE_SECONDS / sample(replay)) + 1
    seconds = min(sample(replay, calls) for _ in range(SAMPLES)) / (repeats * calls)
    return Measure(
        seconds,
        sum(cost.traffic(each.span) for each in plan.steps),
        sum(sum(cost.flops(each.span)) for each in plan.steps),
        SAMPLES * repeats * calls,
        any(each.pattern for each in plan.steps),
    )


def limits(backend: gg.Backend, threads: int | None) -> Limits:
    """The best rates that the backend reaches on a few large ops, of those that it can run."""
    ramp = Values("ramp", lambda rng, shape: np.linspace(-1, 1, shape[-1], dtype=np.float32))
    stream = weights(_STREAM, values=ramp)  # random values would take seconds to draw
    probes = [
        call(gg.sum_rows, x=stream),
        call(gg.add, a=stream, b=1.0),
        call(gg.mul_mat, w=stream, x=Data(_STREAM[1:])),
        *(call(gg.mul_mat, w=weights(_SQUARE, t), x=Data(_SQUARE)) for t in ("f16", "q8_0")),
    ]
    measures = []
    for probe in probes:
        with contextlib.suppress(gg.BackendError):
            measures.append(measure(probe, backend, True, threads))
    return Limits(
        max((x.nbytes / x.seconds for x in measures), default=backend.rates.bandwidth),
        max((x.flops / x.seconds for x in measures), default=backend.rates.matmul_flops),
    )
