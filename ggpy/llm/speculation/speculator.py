"""`Speculator`: a model's drafter with its policy, as the loop uses them."""

import time
from collections.abc import Callable
from typing import NamedTuple

from ggpy.llm.speculation.drafter import Draft, Drafter, DraftRequest
from ggpy.llm.speculation.policy import Acceptance, StepTimes, draft_lengths

LONGEST_DRAFT = 15
_GPU_ROW_COST, _HOST_ROW_COST = 0.05, 0.15


class _Guess(NamedTuple):
    start: int  # the place of the draft's first token
    draft: Draft


class Speculator:
    """Every guess is held against the tokens that come, whether or not a step verified it."""

    def __init__(
        self,
        drafter: Drafter,
        on_a_gpu: bool = True,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.drafter, self.clock = drafter, clock
        self._acceptance = Acceptance(drafter.priors, drafter.is_free)
        self._times = StepTimes(_GPU_ROW_COST if on_a_gpu else _HOST_ROW_COST)
        self._guesses: dict[int, _Guess] = {}  # by slot

    def drafts(self, requests: list[DraftRequest], most: int) -> list[list[int]]:
        """Those that are worth a step's time, `most` in all. A request's own `most` may be 0."""
        self._observe(requests)
        if not self.drafter.is_free:
            lengths = self._blind_lengths(requests, most)
            requests = [x._replace(most=length) for x, length in zip(requests, lengths)]
            return [x.tokens for x in self._propose(requests)]
        drafts = self._propose(requests)
        lengths = self._lengths(drafts, most)
        return [x.tokens[:length] for x, length in zip(drafts, lengths)]

    def is_promising(self, requests: list[DraftRequest], most: int) -> bool:
        """Whether to wait for the next token of each, which is still on the device, and draft."""
        self._observe(requests)
        if not self.drafter.is_free:
            return any(self._blind_lengths(requests, most))
        return any(self._lengths(self._propose(requests), most, skipped=1))

    def record(self, sequences: int, drafts: int, seconds: float) -> None:
        """A step of decoding sequences has ended."""
        self._times.record(sequences, drafts, seconds)
        self._acceptance.fade()

    def forget(self, slot: int) -> None:
        self._guesses.pop(slot, None)
        self.drafter.forget(slot)

    def _observe(self, requests: list[DraftRequest]) -> None:
        for tokens, slot, _ in requests:
            if slot in self._guesses:
                start, draft = self._guesses.pop(slot)
                self._acceptance.observe(draft.confidence, draft.tokens, tokens[start:])

    def _propose(self, requests: list[DraftRequest]) -> list[Draft]:
        drafts = [Draft([])] * len(requests)
        if places := [at for at, x in enumerate(requests) if x.most]:
            for at, draft in zip(places, self.drafter.propose([requests[at] for at in places])):
                drafts[at] = draft
                self._guesses[requests[at].slot] = _Guess(len(requests[at].tokens), draft)
        return drafts

    def _lengths(self, drafts: list[Draft], most: int, skipped: int = 0) -> list[int]:
        chances = [self._acceptance.chances(x.confidence, len(x.tokens))[skipped:] for x in drafts]
        return draft_lengths(chances, self._times, most)

    def _blind_lengths(self, requests: list[DraftRequest], most: int) -> list[int]:
        chances = self._acceptance.chances(0, LONGEST_DRAFT)
        return draft_lengths([chances[: x.most] for x in requests], self._times, most)
