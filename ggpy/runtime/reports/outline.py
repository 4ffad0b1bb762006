"""What every report of a plan shares: its spans with repeated layers folded, and their colours."""

import colorsys
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ggpy.graph.op import Kind
from ggpy.graph.tensor import Tensor
from ggpy.runtime.scheduled import Refusal, ScheduledSpan

LONGEST_LAYER = 1024
LEAST_FOLDED = 3
"""A fold must hide at least this many spans."""


class Section(NamedTuple):
    """`length` spans from `start`, which run `times` times over, on other tensors each time."""

    start: int
    length: int
    times: int = 1

    @property
    def shown(self) -> range:
        return range(self.start, self.start + self.length)

    @property
    def stop(self) -> int:
        return self.start + self.length * self.times


class Outline:
    """`spans` are in the order of the drawing, and `numbers` has their places in the plan.

    `shown_as[at]` is the span that is drawn for span `at`: itself, or its first repeat.
    """

    def __init__(self, spans: Sequence[ScheduledSpan]) -> None:
        # The stores of several layers share spans, which would hide that layers repeat.
        read = {x for item in spans for x in item.wired.inputs}
        self.numbers = sorted(range(len(spans)), key=lambda at: _only_stores(spans[at], read))
        self.spans = spans = [spans[at] for at in self.numbers]
        kinds: dict[Hashable, int] = {}
        keys = ((item.backend, item.pattern, item.note, item.span.signature) for item in spans)
        self.sections = _sections(np.array([kinds.setdefault(key, len(kinds)) for key in keys]))
        self.shown_as = [at for x in self.sections for _ in range(x.times) for at in x.shown]
        self.writer = {x: at for at, item in enumerate(spans) for x in item.wired.outputs}
        self.fills = _colours((item.pattern for item in spans if item.pattern), 0.58, 0.88)
        self.strokes = _colours((item.backend for item in spans), 0.62, 0.36)
        self._refusals: dict[int, Counter[str]] = {at: Counter() for at in self.shown_as}
        self.losses: set[int] = set()  # the shown spans that a refusal may have made slower
        for item, at in zip(spans, self.shown_as):
            self._refusals[at] |= Counter(map(_said, item.refusals))
            if any(x.is_loss for x in item.refusals):
                self.losses.add(at)

    def caption(self, fold: Section) -> str:
        first, last = self.numbers[fold.start], self.numbers[fold.stop - 1]
        return f"{fold.times} times, from span {first} to {last}"

    def fill(self, item: ScheduledSpan) -> str:
        return self.fills[item.pattern] if item.pattern else "#f1f1f1"

    def refusals(self, at: int) -> list[str]:
        """Those of a shown span, and of the spans folded into it."""
        counted = self._refusals[at].items()
        return [text + (f" ({count} times)" if count > 1 else "") for text, count in counted]

    def edges(self) -> Iterator[tuple[int, int]]:
        """The (writer, reader) pairs among the shown spans. One that does not point forward leads
        to a later repeat."""
        pairs = (
            (self.shown_as[self.writer[x]], shown)
            for item, shown in zip(self.spans, self.shown_as)
            for x in item.wired.inputs
            if x in self.writer
        )
        return iter(dict.fromkeys(pairs))


def _said(refusal: Refusal) -> str:
    ops = " ".join(refusal.ops) if len(refusal.ops) <= 8 else f"{len(refusal.ops)} ops"
    return f"refused {refusal.pattern} ({ops}): {refusal.reason}"


def _only_stores(item: ScheduledSpan, read: set[Tensor]) -> bool:
    return all(x.kind is Kind.SCATTER and x not in read for x in item.wired.nodes)


def _sections(kinds: np.ndarray) -> list[Section]:
    """Fold the run that hides most, and then look on either side of it."""
    sections, ranges = [], [(0, len(kinds))]
    while ranges:
        low, high = ranges.pop()
        if fold := _best_fold(kinds[low:high]):
            sections.append(fold := fold._replace(start=low + fold.start))
            ranges += [(low, fold.start), (fold.stop, high)]
        elif low < high:
            sections.append(Section(low, high - low))
    return sorted(sections)


def _best_fold(kinds: np.ndarray) -> Section | None:
    best, most = None, LEAST_FOLDED - 1
    for length in range(1, min(len(kinds) // 2, LONGEST_LAYER) + 1):
        breaks = np.flatnonzero(np.r_[True, kinds[length:] != kinds[:-length], True])
        longest = int(np.diff(breaks).argmax())
        repeats = int(breaks[longest + 1] - breaks[longest] - 1) // length
        if repeats * length > most:
            best, most = Section(int(breaks[longest]), length, repeats + 1), repeats * length
    return best


def _colours(names: Iterable[str], first_hue: float, lightness: float) -> dict[str, str]:
    """Hues spread evenly round the wheel."""
    distinct = sorted(set(names))
    hues = (first_hue + at / len(distinct) for at in range(len(distinct)))
    colours = (colorsys.hls_to_rgb(hue % 1, lightness, 0.7) for hue in hues)
    return {
        name: "#" + bytes(round(255 * part) for part in colour).hex()
        for name, colour in zip(distinct, colours)
    }
