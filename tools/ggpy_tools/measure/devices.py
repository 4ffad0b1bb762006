"""The benchmarks of `ggpy tune`: a device's rates, its matmul tiles, and each recurrence form."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import ggpy as gg
from ggpy import Tensor
from ggpy.fusion.span import Options, Span
from ggpy.runtime import cost, tuning
from ggpy.runtime.backend import Buffers, Rates, Task
from ggpy.schedule import forms
from ggpy.schedule.place import unit_of
from ggpy_tools.conformance.standins import Forwarder, Planner

SAMPLE_SECONDS = 0.002
"""The length of a sample. It is short, so that other processes leave some samples undisturbed."""
MOST_SPANS = 512
"""The most spans in one recording, which repeats a short plan to amortise its submission."""
ROUNDS = 5
SECONDS = 0.15
"""Forms are timed for at least `ROUNDS` rounds, and for at least this long."""
HOPELESS = 2.5
"""A form that takes this many times the best is timed only twice."""
WIDTH = 2048
"""The width of the matrices for the rates. The largest has 256 MiB, more than a cache holds."""

Results = tuple[Tensor, Tensor]


class Rule(NamedTuple):
    """A recurrence to time: its default head size, and a function that builds it.

    `build` asks for each operand by a kind of value, such as "decay" or "unit", so that `_values`
    can fill it with numbers in the range that a real model has.
    """

    size: int
    build: Callable[..., Results]


def _gdn(vector: Callable[..., Tensor], shape: tuple[int, ...], **pool: Tensor) -> Results:
    keys = (*shape[:2], shape[2] // 2 if shape[2] % 2 == 0 else shape[2], shape[3])
    q, k, v, gate = vector("unit", keys), vector("unit", keys), vector("any"), (*shape[:3], 1)
    return gg.gated_delta_net(q, k, v, vector("log", gate), vector("decay", gate), **pool)


def _kda(vector: Callable[..., Tensor], shape: tuple[int, ...], **pool: Tensor) -> Results:
    vectors = map(vector, ("unit", "unit", "any", "log"))
    return gg.gated_delta_net(*vectors, vector("decay", (*shape[:3], 1)), **pool)


def _wkv7(vector: Callable[..., Tensor], shape: tuple[int, ...], **pool: Tensor) -> Results:
    return gg.rwkv_wkv7(*map(vector, ("any", "decay", "any", "any", "small", "small")), **pool)


def _wkv6(vector: Callable[..., Tensor], shape: tuple[int, ...], **pool: Tensor) -> Results:
    bonus = vector("any", shape[2:])
    return gg.rwkv_wkv6(vector("any"), vector("any"), vector("any"), bonus, vector("decay"), **pool)


RULES = {
    "gdn": Rule(128, _gdn),
    "kda": Rule(128, _kda),
    "wkv7": Rule(64, _wkv7),
    "wkv6": Rule(64, _wkv6),
}


class Shape(NamedTuple):
    rule: str
    sequences: int
    heads: int
    size: int

    def __str__(self) -> str:
        batch = f"{self.sequences} sequences of " if self.sequences > 1 else ""
        return f"{self.rule}, {batch}{self.heads} heads of {self.size}"


class Trial:
    """One recurrence on one device, updating its slots in place as a model's does."""

    def __init__(
        self, device: gg.Backend, shape: Shape, precision: str, threads: int | None
    ) -> None:
        self.shape = shape
        self.spreads: list[float] = []  # how far each measurement's mean lay above its best
        self._device = device
        self._options = Options(precision, threads)
        self._pool = gg.state(np.zeros((*shape[1:], shape.size), np.float32))
        self.workload = tuning.Workload.of(self._span(1).node, precision)

    def _graph(self, tokens: int) -> Results:
        _, sequences, heads, size = self.shape
        shape, names = (sequences, tokens, heads, size), iter("abcdef")

        def vector(kind: str, own: tuple[int, ...] = shape) -> Tensor:
            return gg.input(f"{kind} {next(names)}", own)

        slots = gg.const(np.arange(sequences))
        return RULES[self.shape.rule].build(vector, shape, state=self._pool, slots=slots)

    def _span(self, tokens: int) -> Span:
        return Span.unfused(unit_of(self._graph(tokens)[0]), self._options)

    def _compiled(self, results: Results, backend: gg.Backend, form: str | None) -> gg.Plan:
        out, pool = results
        options: dict[str, Any] = {"threads": self._options.threads, "form": form}
        updates = {self._pool: pool}
        return gg.compile(out, backend, True, updates, False, self._options.precision, **options)

    def estimates(self, tokens: int) -> dict[str, float]:
        """The forms that can run, and what the scheduler expects of them unmeasured."""
        rates = tuning.load(self._device).rates
        ways, _ = forms.estimates(self._span(tokens), self._device, rates)
        if not any(way.form for way in ways):
            raise gg.BackendError(f"tune: {self._device.name} has no form of {self.shape}")
        return {way.form: way.seconds for way in ways if way.form}

    def chosen(self, tokens: int) -> str:
        choices = forms.Forms().choices(self._span(tokens), self._device)
        return choices if isinstance(choices, str) else str(choices[0].variant.form)

    def scheduled(self, tokens: int) -> str:
        """The form in a whole plan."""
        plan = self._compiled(self._graph(tokens), Planner(self._device.name, self._device), None)
        return next(each.form for each in plan.steps if each.form)

    def times(self, tokens: int) -> dict[str, float]:
        results, timers = self._graph(tokens), {}
        for form in self.estimates(tokens):
            timer = _Timer(self._device)
            plan = self._compiled(results, timer, form)
            if any(each.form == form for each in plan.steps):
                timers[form] = timer.started(plan)
        # The forms take turns, so that a busy moment does not fall on one alone.
        samples = {form: [timer.sample(), timer.sample()] for form, timer in timers.items()}
        rounds, end = 2, time.perf_counter() + SECONDS
        while rounds < ROUNDS or time.perf_counter() < end:
            best = min(map(min, samples.values()))
            for form in [form for form in samples if min(samples[form]) < HOPELESS * best]:
                samples[form].append(timers[form].sample())
            rounds += 1
        quickest = min(samples.values(), key=min)
        self.spreads.append(statistics.mean(quickest) / min(quickest) - 1)
        return {form: min(own) for form, own in samples.items()}


class _Timer(Forwarder):
    """Times the plan that is compiled for it. Inputs stay on the device, and so do outputs."""

    def record(
        self, tasks: Sequence[Task], buffers: Buffers, options: Options
    ) -> Callable[[], None]:
        self._repeated = lambda count: self.original.record([*tasks] * count, buffers, options)
        self._replay, self._runs, self._calls = self._repeated(1), 1, 1
        return self._replay

    def started(self, plan: gg.Plan) -> "_Timer":
        self._plan, self._probe = plan, self.allocate(4)
        plan.run({name: _values(name, x.shape) for name, x in plan.inputs.items()})
        runs = min(int(SAMPLE_SECONDS / self.sample()), MOST_SPANS // len(plan.steps))
        if runs > 1:
            self._replay, self._runs = self._repeated(runs), runs
            self._calls = math.ceil(SAMPLE_SECONDS / runs / min(self.sample(), self.sample()))
        return self

    def sample(self) -> float:
        with self.lock:
            start = time.perf_counter()
            for _ in range(self._calls):
                self._replay()
            self.read(self._probe)  # waits for the device
            return (time.perf_counter() - start) / (self._runs * self._calls)


def _values(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Values of the kind that starts the name. They repeat, since only their sizes matter."""
    kind, reach = name.split()[0], shape[-1] ** -0.5
    bounds = {"decay": (0.9, 1), "log": (-0.1, 0), "unit": (-reach, reach), "any": (-1, 1)}
    low, high = bounds.get(kind, (-reach / 4, reach / 4))
    few = np.random.default_rng(list(name.encode())).uniform(low, high, 65521)
    return np.resize(few.astype(np.float32), shape)


def _timed(
    device: gg.Backend, out: Tensor, threads: int | None, fuse: bool = True, form: str | None = None
) -> tuple[float, Span]:
    """The mean time of the plan's spans, and the first of them."""
    timer = _Timer(device)
    plan = gg.compile(out, timer, fuse, fallback=False, threads=threads, form=form)
    timer.started(plan)
    return min(timer.sample() for _ in range(2 * ROUNDS)) / len(plan.steps), plan.steps[0].span


def tile_flops(device: gg.Backend, threads: int | None) -> dict[str, float]:
    """The rate of each shape of tile, on a matmul that is large enough for all of them."""
    if not device.tile_shapes:
        return {}
    weight = gg.const(_values("small", (4 * WIDTH, 4 * WIDTH)), dtype="f16")
    out = gg.mul_mat(weight, gg.input("any", (WIDTH, 4 * WIDTH)))
    times = {shape: _timed(device, out, threads, form=shape) for shape in device.tile_shapes}
    return {shape: cost.flops(span)[1] / seconds for shape, (seconds, span) in times.items()}


def rates(device: gg.Backend, threads: int | None) -> Rates:
    """Each rate is measured on a graph that is bound by that resource alone."""
    timed = functools.partial(_timed, device, threads=threads)

    def polynomial(x: Tensor, degree: int) -> Tensor:
        total = x
        for _ in range(degree):
            total = total * x + 0.5
        return total

    launch, _ = timed(polynomial(gg.input("any", (1, 32)), 32), fuse=False)
    streaming, stream = timed(gg.sum_rows(gg.input("any", (16 * WIDTH, WIDTH))))
    computing, formula = timed(polynomial(gg.input("small", (WIDTH, WIDTH)), 32))
    weight = gg.const(_values("small", (2 * WIDTH, WIDTH)), dtype="f16")
    multiplying, product = timed(gg.mul_mat(weight, gg.input("any", (WIDTH // 4, WIDTH))))
    return Rates(
        launch=launch,
        bandwidth=cost.traffic(stream) / streaming,
        flops=cost.flops(formula)[0] / computing,
        matmul_flops=cost.flops(product)[1] / multiplying,
    )
