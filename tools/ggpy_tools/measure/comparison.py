"""Compares two runs of `ggpy bench`: what became slower, and whether that is only noise."""

import json
import math
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import ggpy as gg
from ggpy.formats.files import read_text
from ggpy_tools.console.quoting import for_terminal

FORMAT = "ggpy-bench-1"
STANDARD_ERRORS = 3
LEAST_NOISE = 0.02
"""Runs drift by this much even where the samples within each agree."""

Times = dict[str, list[float]]
"""Samples in microseconds, by kind of span."""
WHOLE = "the whole test, for each token"


def span_times(plan: gg.Plan, repeats: int) -> list[dict[str, Any]]:
    """Each kind of span, such as that of every layer's first matmul, with its total time."""
    measured = plan.profile(repeats=repeats)
    kinds = defaultdict(list)
    for each, samples in zip(measured.steps, measured.samples):
        shapes = sorted({x.shape for x in each.span.outputs})
        largest = max(each.span.inputs, key=lambda x: (x.nbytes, x.shape, x.dtype), default=None)
        source = f" from {largest.dtype}{list(largest.shape)}" if largest is not None else ""
        name = f"{' '.join(each.ops)}{source} to {' '.join(str(list(x)) for x in shapes)}"
        kinds[name].append(samples)
    return [
        {"name": name, "count": len(alike), "samples_us": [1e6 * sum(x) for x in zip(*alike)]}
        for name, alike in kinds.items()
    ]


class Change(NamedTuple):
    name: str
    before: list[float] | None
    after: list[float] | None

    @property
    def growth(self) -> float:
        return statistics.median(self.after or [0]) - statistics.median(self.before or [0])

    @property
    def noise(self) -> float | None:
        """How far two medians may differ by chance. One sample says nothing of that."""
        both = [self.before or [], self.after or []]
        if min(map(len, both)) < 2:
            return None
        # The median's variance is pi / 2 times the mean's.
        error = math.sqrt(sum(math.pi / 2 * statistics.variance(x) / len(x) for x in both))
        return max(STANDARD_ERRORS * error, LEAST_NOISE * statistics.median(both[0]))

    @property
    def verdict(self) -> str:
        if not (self.before and self.after):
            return "gone" if self.before else "new"
        if self.noise is None:
            return "unknown"
        if abs(self.growth) <= self.noise:
            return "same"
        return "slower" if self.growth > 0 else "faster"

    def cells(self) -> list[str]:
        times = [f"{statistics.median(x):.1f}" if x else "" for x in (self.before, self.after)]
        base = statistics.median(self.before or [0])
        change = f"{self.growth / base:+.1%}" if base and self.after else ""
        noise = f"± {self.noise / base:.1%}" if base and self.noise is not None else ""
        return [self.verdict, *times, change, noise, for_terminal(self.name)]


def compare(first: Path, second: Path) -> list[list[str]]:
    """A table with each test that both runs have, and under it the spans that changed."""
    before, after = _read(first), _read(second)
    if not before.keys() & after.keys():
        raise gg.FileError(f"{first} and {second} have no test in common")
    table = [["test", "verdict", "before, us", "after, us", "change", "noise", "what"]]
    for test in before | after:
        old, new = before.get(test, {}), after.get(test, {})
        changes = [Change(WHOLE, old.get(WHOLE), new.get(WHOLE))]
        if len(old) > 1 and len(new) > 1:
            spans = (Change(x, old.get(x), new.get(x)) for x in old | new if x != WHOLE)
            changes += sorted((x for x in spans if x.verdict != "same"), key=lambda x: -x.growth)
        table += ([for_terminal(test), *change.cells()] for change in changes)
    return table


def _read(path: Path) -> dict[str, Times]:
    text, tests = read_text(path), {}
    try:
        for result in json.loads(text):
            if result["format"] != FORMAT:
                raise gg.FileError(f"{path}: has the format {result['format']!r}, not {FORMAT!r}")
            times = {str(x["name"]): _samples(x["samples_us"]) for x in result.get("steps", [])}
            times[WHOLE] = _samples([1e6 / speed for speed in result["samples_ts"]])
            batch = f", {result['sequences']} sequences" if result["sequences"] != 1 else ""
            tests[f"{result['test']}{batch}"] = times
    except (ArithmeticError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise gg.FileError(f"{path}: not the output of `ggpy bench -o json` ({error!r})") from None
    return tests


def _samples(values: Any) -> list[float]:
    if not values or not all(0 <= value < 1e15 for value in values):
        raise ValueError("the samples are not times")
    return [float(value) for value in values]
