"""`Drafter`, the interface of whatever guesses a reply's next tokens."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class DraftRequest(NamedTuple):
    tokens: list[int]  # the prompt and the reply; the model has been fed all but the last
    slot: int  # the request's, in the model's pools
    most: int  # at least 1


class Draft(NamedTuple):
    tokens: list[int]
    confidence: int = 0  # of the first token; each later one has one more


class Drafter(Protocol):
    """A slot's tokens only grow, until `forget` is called. Only `propose` has the model's lock.

    It is not asked in every step, so it may have many tokens to catch up on.
    """

    is_free: bool
    """Whether a draft takes so little time that it is made before deciding to verify it."""

    @property
    def priors(self) -> Sequence[float]:
        """By confidence, the chance that a token is right if those before it are, until that has
        been measured. The last entry stands for all higher confidences."""

    def propose(self, requests: list[DraftRequest]) -> list[Draft]:
        """One for each request. It may be shorter than `most`, or empty if memory is short."""

    def forget(self, slot: int) -> None:
        """The request has ended or was preempted. The slot may never have been proposed for."""
