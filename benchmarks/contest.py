"""Timing several ways to compute one result on a device, and checking each."""

import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import ggpy as gg

SAMPLE_SECONDS = 0.03
ROUNDS = 7
clock = time.perf_counter


class Entrant(NamedTuple):
    call: Callable[[], Any]  # may return before the device has finished
    wait: Callable[[], Any]
    results: Callable[[], list[np.ndarray]]


def in_place(outputs: list[gg.Tensor], backend: str, **options: Any) -> Entrant:
    """A plan from states to states, so that a call copies nothing and waits for nothing."""
    states = [gg.state(np.broadcast_to(0.0, x.shape), x.dtype) for x in outputs]
    plan = gg.compile([], backend, updates=dict(zip(states, outputs)), fallback=False, **options)
    corner = (0,) * states[0].ndim
    return Entrant(plan, lambda: states[0].read(corner), lambda: [x.read() for x in states])


def run(
    title: str,
    makers: dict[str, Callable[[], Entrant]],
    expected: list[np.ndarray],
    rest: float = 0.0,
) -> bool:
    """Print a table with the first as its base. Returns whether all ran, and agreed.

    Each turn begins after `rest` seconds, so that the previous one's threads have stopped spinning.
    """
    entrants, errors, calls = {}, {}, {}
    for name, make in makers.items():
        try:
            entrant = make()
            _seconds(entrant, 3)
            errors[name] = np.max(list(map(nmse, entrant.results(), expected)))
            calls[name] = _calls(entrant)
            entrants[name] = entrant
        except Exception:  # a peer that is missing or broken must not lose the others' figures
            print(f"{name} failed:\n{traceback.format_exc(-4)}", file=sys.stderr)

    def turn(name: str) -> float:
        if rest:
            time.sleep(rest)
            entrants[name].call()
        return _seconds(entrants[name], calls[name])

    rounds = [list(map(turn, entrants)) for _ in range(ROUNDS)]
    print(f"\n| {title} | Median, us | Range | Against the first | NMSE |\n|---|--:|--:|--:|--:|")
    times = [[1e6 * x for x in own] for own in zip(*rounds)]
    for name, own in zip(entrants, times):
        median, spread = statistics.median(own), f"{min(own):,.1f} to {max(own):,.1f}"
        ratio = median / statistics.median(times[0])
        print(f"| {name} | {median:,.1f} | {spread} | {ratio:.2f} | {errors[name]:.0e} |")
    print(flush=True)
    return len(entrants) == len(makers) and all(error < 1e-3 for error in errors.values())


def median_seconds(entrants: Sequence[Entrant]) -> list[float]:
    """They take turns, since a GPU lowers its clock as it warms."""
    for entrant in entrants:
        _seconds(entrant, 3)
    calls = list(map(_calls, entrants))
    rounds = [list(map(_seconds, entrants, calls)) for _ in range(3)]
    return list(map(statistics.median, zip(*rounds)))


def _calls(entrant: Entrant) -> int:
    """How many make a sample."""
    return int(SAMPLE_SECONDS / _seconds(entrant, 3)) + 1


def _seconds(entrant: Entrant, calls: int) -> float:
    entrant.wait()
    start = clock()
    for _ in range(calls):
        entrant.call()
    entrant.wait()
    return (clock() - start) / calls


def nmse(actual: np.ndarray, expected: np.ndarray) -> float:
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return np.square(actual - expected).sum() / np.square(expected).sum()
