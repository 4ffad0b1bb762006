"""Decides how many drafts to verify, from the measured acceptance and the measured cost of steps.

Both measurements fade, and leave hopeful guesses behind. So drafts that did not pay are tried again
now and then.
"""

import bisect
import collections
from collections.abc import Sequence

_PRIOR_WEIGHT = 3.0  # in observations
_FADE, _FREE_FADE = 0.995, 0.96
"""For each step. Where guesses are free to check, their record can follow the text closely."""
_LEAST_CHANCE = 0.1
_LEAST_GAIN = 1.05

_SAMPLES, _PLAIN_SAMPLES = 4, 16
"""The least of the last few times counts, as the first calls at a size and a busy host are slow.

Plain steps have the longer memory, so that noise does not speak for drafts.
"""
_LIFETIME = 1024  # in steps


class Acceptance:
    """By a drafter's confidence, how often a token was right when those before it were."""

    def __init__(self, priors: Sequence[float], is_free: bool) -> None:
        self._priors, self._fade = priors, _FREE_FADE if is_free else _FADE
        self._hits, self._trials = [0.0] * len(priors), [0.0] * len(priors)

    def observe(self, confidence: int, drafted: Sequence[int], chosen: Sequence[int]) -> None:
        for place, (guess, token) in enumerate(zip(drafted, chosen), confidence):
            at = min(place, len(self._priors) - 1)
            self._trials[at] += 1
            if guess != token:
                return
            self._hits[at] += 1

    def fade(self) -> None:
        self._hits = [x * self._fade for x in self._hits]
        self._trials = [x * self._fade for x in self._trials]

    def chances(self, confidence: int, count: int) -> list[float]:
        """For each token of a draft, that it is accepted; as far as that is worth a thought."""
        chances, chance = [], 1.0
        for place in range(confidence, confidence + count):
            at = min(place, len(self._priors) - 1)
            hits = self._hits[at] + _PRIOR_WEIGHT * self._priors[at]
            chance *= hits / (self._trials[at] + _PRIOR_WEIGHT)
            if chance < _LEAST_CHANCE:
                break
            chances.append(chance)
        return chances


class StepTimes:
    """The seconds of a step, drafting included, by its sequences and its drafts.

    `row_cost` is the share of a plain step that a draft is hoped to take, until it is timed.
    """

    def __init__(self, row_cost: float) -> None:
        self._row_cost = row_cost
        self._samples: dict[int, dict[int, collections.deque[float]]] = {}
        self._last_seen: dict[tuple[int, int], int] = {}
        self._steps = 0

    def record(self, sequences: int, drafts: int, seconds: float) -> None:
        key = sequences, drafts = _rounded(sequences, 3), _rounded(drafts, 4)
        own = self._samples.setdefault(sequences, {})
        if drafts not in own:
            own[drafts] = collections.deque(maxlen=_SAMPLES if drafts else _PLAIN_SAMPLES)
        own[drafts].append(seconds)
        self._steps += 1
        self._last_seen[key] = self._steps
        if not self._steps % _LIFETIME:
            for key in [
                x for x, seen in self._last_seen.items() if seen <= self._steps - _LIFETIME
            ]:
                del self._samples[key[0]][key[1]], self._last_seen[key]

    def estimates(self, sequences: int, most: int) -> list[float]:
        """For 0 to `most` drafts; or nothing, until plain steps have been timed."""
        own = self._samples.get(_rounded(sequences, 3), {})
        known = {x: min(times) for x, times in own.items() if len(times) >= _SAMPLES}
        if 0 not in known:
            return []
        sizes, row, estimates = sorted(known), known[0] * self._row_cost / sequences**0.5, []
        for drafts in range(most + 1):
            at = bisect.bisect_right(sizes, drafts)
            low = sizes[at - 1]
            more = row * (drafts - low)
            if at < len(sizes):  # the guess sags below the line, as the rise may be a cliff
                share, rise = (drafts - low) / (sizes[at] - low), known[sizes[at]] - known[low]
                sag = 4 if drafts - low <= 2 else 2  # so the next sizes up are always tried
                more = min(max(more, rise * share**sag), rise * share)
            estimates.append(known[low] + more)
        return estimates


def draft_lengths(chances: list[list[float]], times: StepTimes, most: int) -> list[int]:
    """For each sequence, those that promise the most tokens a second; `most` in all."""
    lengths = [0] * len(chances)
    ranked = sorted(((x, at) for at, own in enumerate(chances) for x in own), reverse=True)[:most]
    if not ranked or not (seconds := times.estimates(len(chances), len(ranked))):
        return lengths
    tokens, count = float(len(chances)), 0
    best = _LEAST_GAIN * tokens / max(seconds[0], 1e-9)
    for drafts, (chance, _) in enumerate(ranked, 1):
        tokens += chance
        if tokens > best * seconds[drafts]:
            best, count = tokens / max(seconds[drafts], 1e-9), drafts
    for _, at in ranked[:count]:
        lengths[at] += 1
    return lengths


def _rounded(count: int, bits: int) -> int:
    """To so many leading bits, so that steps of about one size share their times."""
    dropped = max(count.bit_length() - bits, 0)
    return (count + (1 << dropped >> 1)) >> dropped << dropped
