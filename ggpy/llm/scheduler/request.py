"""`Request`: one reply to write or one text to score, and how far it has come."""

import hashlib
import sys
from collections.abc import Iterable

import numpy as np

import ggpy as gg
from ggpy.llm.cache.allocator import SlotHandle
from ggpy.llm.cache.prefix import Prefix
from ggpy.llm.engine.reply import Reply
from ggpy.llm.sampling.picking import Choice, Wanted
from ggpy.llm.sampling.sampler import Sampler

_NO_SALT = np.empty(0, np.int32)
_LONG_SALT = np.full(1, -1, np.int32)


class Request:
    """Any thread may read its results and cancel it. Only the loop changes the rest."""

    def __init__(self, prompt: list[int]) -> None:
        self.prompt = np.array(prompt, np.int32)
        self.tokens = list(prompt)  # and those that were chosen since, with an end token
        self.choices: list[Choice] = []
        self.cached_tokens = 0
        self.drafted_tokens = self.accepted_tokens = 0
        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self.has_ended = False

        self.family = object()  # requests that share one also share their prefill
        self.salt = _NO_SALT  # it stands before the tokens in the prefix cache
        self.is_long = False  # whether it has passed the network's `short_context`
        self.most_fed = sys.maxsize  # until then, that context
        self.branches: list[int] = []  # where later prompts are likely to part from this one
        self.handle: SlotHandle | None = None
        self.slot = 0
        self.start = 0  # the tokens that its slot came with
        self.fed = 0  # the tokens of the steps that were launched
        self.sampled_row: int | None = None  # where the token that it waits for will be
        self.checkpoints: dict[int, list[Request]] = {}  # those to take, with who waits for each
        self.leader: Request | None = None  # the one whose checkpoint it waits for
        self.source: Prefix | None = None  # that checkpoint
        self.was_claimed = self.was_admitted = False

    @property
    def first_row(self) -> int:
        """The first token whose logits it still needs. Those before may come from a cache."""
        raise NotImplementedError

    @property
    def unfed(self) -> int:
        """The known tokens that it has yet to feed."""
        raise NotImplementedError

    @property
    def is_paused(self) -> bool:
        """Whether it waits for its reader."""
        return False

    def wanted(self, start: int, end: int) -> Wanted:
        """What to pick from the logits of these tokens."""
        raise NotImplementedError

    def take(self, choices: list[Choice]) -> None:
        """It sets `finish_reason` if it needs no more."""
        raise NotImplementedError

    def share_prompt_with(self, other: "Request") -> None:
        self.family = other.family

    def use_salt(self, salt: str | None) -> None:
        """Share prefixes only with requests of the same salt. No token's id is negative."""
        if not isinstance(salt, str | None):
            raise gg.Error(f"cache_salt: expected text, got a {type(salt).__name__}")
        if salt is not None:
            digest = hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
            self.salt = np.frombuffer(digest, np.int32) | np.int32(-(2**31))

    def choose_side(self, short_context: int) -> None:
        """For one without a slot. Long ones share no prefix with short ones, whose keys differ."""
        self.is_long = self.unfed > short_context
        self.most_fed = sys.maxsize if self.is_long else short_context
        if self.is_long:
            self.salt = np.concatenate([_LONG_SALT, self.salt])

    def claim(self) -> None:
        """One call runs it, and cancels it in the end."""
        if self.was_claimed:
            raise gg.Error("a request can be run only once")
        self.was_claimed = True

    def cancel(self) -> None:
        """It takes no lock, as the collector closes a generator in any thread, at any time."""
        self.has_ended, self.handle, self.source = True, None, None

    def fail(self, error: Exception) -> None:
        if not self.has_ended:
            self.error = error
            self.cancel()

    def raise_error(self) -> None:
        if self.error:
            raise self.error


class Generation(Request):
    def __init__(
        self,
        prompt: list[int],
        sampler: Sampler,
        reply: Reply,
        max_tokens: int | None,
        context: int | None,
        branches: Iterable[int] = (),
    ) -> None:
        super().__init__(prompt)
        self.sampler, self.reply, self.branches = sampler, reply, list(branches)
        self._wanted = Wanted(sampler)
        self._asked = sys.maxsize if max_tokens is None else len(prompt) + max_tokens
        self.longest = min(self._asked, (context or sys.maxsize) + 1)  # the last is never fed
        self.pause_at = sys.maxsize
        self.end_choice: Choice | None = None  # the end token, which `choices` leaves out
        if max_tokens == 0:
            self.finish_reason, self.has_ended = "length", True

    @property
    def first_row(self) -> int:
        return len(self.tokens) - 1

    @property
    def unfed(self) -> int:
        return len(self.tokens) - self.fed

    @property
    def is_paused(self) -> bool:
        return len(self.tokens) >= self.pause_at

    @property
    def needs_next_step(self) -> bool:
        """Whether its slot will take the token that is being sampled."""
        return self.fed + 1 < self.longest and self.fed < self.most_fed

    def wanted(self, start: int, end: int) -> Wanted:
        return self._wanted

    def take(self, choices: list[Choice]) -> None:
        self.sampled_row = None
        for choice in choices:
            self.tokens.append(choice.token)
            if not self.reply.add(choice.token):
                self.end_choice = choice
            elif choice.logprobs is not None:
                self.choices.append(choice)
            if self.reply.stopped or (choice is choices[-1] and self.sampler.is_done):
                self.finish_reason = "stop"
                return
            if len(self.tokens) == self.longest:
                self.finish_reason = "length" if self.longest == self._asked else "context"
                return


class Scoring(Request):
    """`choices` gets one for each token from `first` on, with so many of the `likeliest`."""

    def __init__(self, tokens: list[int], first: int, likeliest: int = 0) -> None:
        super().__init__(tokens)
        self._first, self._likeliest = first, likeliest

    @property
    def first_row(self) -> int:
        return self._first - 1 + len(self.choices)

    @property
    def unfed(self) -> int:
        return len(self.tokens) - 1 - self.fed

    def wanted(self, start: int, end: int) -> Wanted:
        return Wanted(None, self.tokens[start + 1 : end + 1], self._likeliest)

    def take(self, choices: list[Choice]) -> None:
        self.choices += choices
        if self._first + len(self.choices) == len(self.tokens):
            self.finish_reason = "length"
