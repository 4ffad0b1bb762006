"""`ggpy tune`: measure a device, so that the scheduler chooses by measured times."""

import math
import statistics
import sys
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated

from typer import Option

import ggpy as gg
from ggpy.runtime import discovery, tuning
from ggpy.runtime.tuning import Curves, Point
from ggpy_tools.commands.options import PrecisionOption, ThreadsOption
from ggpy_tools.console.progress import Progress
from ggpy_tools.measure import devices
from ggpy_tools.measure.devices import RULES, Shape, Trial
from ggpy_tools.settings import Precision

TOKENS = "1,4,8,16,32,64,512,4096"
CHECKED_TOKENS = "1,8,64,512,4096"
TOLERANCE = 0.1
BUSY = 0.25


def tune(
    backend: Annotated[
        str | None, Option("-b", "--backend", help="One of `ggpy devices`. By default, the best.")
    ] = None,
    check: Annotated[
        bool, Option("--check", help="Store nothing; hold the scheduler's choices to the best.")
    ] = False,
    rules: Annotated[str, Option("--rules", help="Which recurrences.")] = ",".join(RULES),
    tokens: Annotated[
        str | None, Option("-p", "--tokens", help=f"By default {TOKENS}.", show_default=False)
    ] = None,
    sequences: Annotated[int, Option(min=1, help="Sequences in a step.")] = 1,
    heads: Annotated[int, Option(min=1, help="Heads of state.")] = 32,
    size: Annotated[
        int | None, Option(min=1, help="A head's size. By default 128, or 64 for a wkv rule.")
    ] = None,
    precision: PrecisionOption = Precision.FAST,
    threads: ThreadsOption = None,
    no_fuse: Annotated[bool, Option("--no-fuse", hidden=True)] = False,  # every command takes it
) -> None:
    """Measure a device's rates, matmul tiles and forms of the recurrences, and store them."""
    names = _rules(rules)
    counts = _counts(tokens if tokens is not None else CHECKED_TOKENS if check else TOKENS)
    device = discovery.best_backend() if backend is None else discovery.backend(backend)
    if not device.registry.forms():
        raise gg.BackendError(f"tune: {device.name} has no forms to choose between")
    shapes = [Shape(name, sequences, heads, size or RULES[name].size) for name in names]
    print(f"{device.name}: {device.description}")
    trials, loss = [Trial(device, shape, precision.value, threads) for shape in shapes], 0.0
    with Progress() as progress:
        if check:
            loss = max(_check(trial, counts, progress) for trial in trials)
        else:
            _tune(device, trials, counts, threads, progress)
    spread = statistics.median([x for trial in trials for x in trial.spreads] or [0])
    if spread > BUSY:
        print(f"times varied by {spread:.0%}; measure again on an idle machine", file=sys.stderr)
    if loss > TOLERANCE:
        print(f"\nA choice is over {TOLERANCE:.0%} slower than the best; run `ggpy tune`.")
        sys.exit(1)
    if check:
        print(f"\nEvery choice is within {TOLERANCE:.0%} of the best.")


def _rules(text: str) -> list[str]:
    names = list(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if unknown := [name for name in names if name not in RULES]:
        raise gg.Error(f"tune: unknown rule {unknown[0]!r}; known: {', '.join(RULES)}")
    return names


def _counts(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) < 10 and int(word) for word in words):
        raise gg.Error(f"tune: tokens must be positive integers, as in 1,8,64; got {text!r}")
    return sorted(set(map(int, words)))


def _tune(
    device: gg.Backend, trials: list[Trial], counts: list[int], threads: int | None, shown: Progress
) -> None:
    known = dict(tuning.load(device).curves)
    with shown.doing("measuring the rates"):
        rates = devices.rates(device, threads)
    print(
        f"a launch {rates.launch * 1e6:.2f} us, memory {rates.bandwidth / 1e9:,.0f} GB/s, "
        f"arithmetic {rates.flops / 1e9:,.0f} GFLOP/s, matmuls {rates.matmul_flops / 1e9:,.0f}"
    )
    with shown.doing("measuring the matmul tiles"):
        tiles = devices.tile_flops(device, threads)
    if tiles:
        print(
            "tiles, in GFLOP/s:", ", ".join(f"{x} {rate / 1e9:,.0f}" for x, rate in tiles.items())
        )
    path = tuning.save(device, tuning.Tuning(rates, known, tiles))
    for trial in trials:
        curves: Curves = {}
        with shown.doing(f"measuring {trial.shape}"):
            for count in counts:
                estimates = trial.estimates(count)
                for form, seconds in trial.times(count).items():
                    curves.setdefault(form, []).append(Point(count, seconds, estimates[form]))
        for form, earlier in known.get(trial.workload, {}).items():
            kept = [point for point in earlier if point.tokens not in counts]
            curves[form] = sorted(curves.get(form, []) + kept)
        known[trial.workload] = curves
        tuning.save(device, tuning.Tuning(rates, known, tiles))
        _show(trial, curves)
    print(f"\nstored in {path}")


def _show(trial: Trial, curves: Curves) -> None:
    times = {(form, x.tokens): x.seconds for form, points in curves.items() for x in points}
    counts = sorted({count for _, count in times})
    print(f"\n{trial.shape}, in us\n{_row('tokens', [*curves, 'chosen'])}")
    for count in counts:
        cells = [_microseconds(times.get((form, count))) for form in curves]
        print(_row(count, [*cells, trial.chosen(count)]))
    print(f"crossover: {_crossovers(trial, counts)}", flush=True)


def _crossovers(trial: Trial, counts: Sequence[int]) -> str:
    """The numbers of tokens at which the scheduler now changes its choice."""
    found = []
    for low, high in pairwise(counts):
        before = trial.chosen(low)
        if trial.chosen(high) != before:
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if trial.chosen(middle) == before else (low, middle)
            found.append(f"{trial.chosen(high)} from {high} tokens")
    return ", ".join(found) or f"none, {trial.chosen(counts[0])} throughout"


def _check(trial: Trial, counts: Sequence[int], shown: Progress) -> float:
    """The most that a choice loses to the best form, as a share of that form's time."""
    with shown.doing(f"measuring {trial.shape}"):
        rows = [(count, trial.scheduled(count), trial.times(count)) for count in counts]
    losses, forms = [], list(trial.estimates(counts[0]))
    print(f"\n{trial.shape}, in us\n{_row('tokens', [*forms, 'chosen', 'over best'])}")
    for count, chosen, times in rows:
        losses.append(times.get(chosen, math.inf) / min(times.values()) - 1)
        cells = [_microseconds(times.get(form)) for form in forms]
        print(_row(count, [*cells, chosen, f"{losses[-1]:.0%}"]), flush=True)
    return max(losses)


def _microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:,.1f}"


def _row(first: object, cells: Sequence[str]) -> str:
    return f"{first:>8}" + "".join(f"{cell:>13}" for cell in cells)
