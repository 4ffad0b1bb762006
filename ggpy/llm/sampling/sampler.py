"""`Sampler`: one request's settings, random numbers, penalties and grammar."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

import ggpy as gg
from ggpy.llm.arguments import check_integer, check_limit
from ggpy.llm.sampling import ranking
from ggpy.llm.sampling.grammar import Grammar, grammar_source
from ggpy.llm.sampling.penalties import Penalties, check_biases
from ggpy.llm.sampling.vocabulary import BYTES, ModelVocabulary

DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
MOST_LOGPROBS = 20
_DRAWN_AT_ONCE = 64
_LARGEST_PENALTY = 1e6


class Sampler:
    """With llama.cpp's defaults and order: the bias, the penalties, the grammar, top-k, typical-p,
    top-p, min-p, then temperature.

    `Model.sampler` makes one that has the model's own defaults, and has seen the prompt.
    """

    def __init__(
        self,
        vocabulary: ModelVocabulary | None = None,
        /,
        *,
        temperature: float = DEFAULTS["temperature"],
        top_k: int = int(DEFAULTS["top_k"]),
        top_p: float = DEFAULTS["top_p"],
        min_p: float = DEFAULTS["min_p"],
        typical_p: float = 1.0,
        seed: int | None = None,
        repetition_penalty: float = 1.0,
        repeat_last_n: int = -1,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: int | None = None,
        json_schema: Mapping[str, Any] | str | None = None,
        regex: str | None = None,
        grammar: str | None = None,
    ) -> None:
        """Without a `vocabulary`, a grammar takes the tokens to be bytes."""
        self.settings = ranking.Settings(
            _check_range("temperature", temperature, 0, math.inf),
            check_integer("top_k", top_k, least=0),
            _check_range("typical_p", typical_p, 0, 1),
            _check_range("top_p", top_p, 0, 1),
            _check_range("min_p", min_p, 0, 1),
        )
        if logprobs is not None:
            logprobs = check_integer("logprobs", logprobs, 0, MOST_LOGPROBS)
        self.logprobs = logprobs

        ratio = _check_range("repetition_penalty", repetition_penalty, 0, math.inf)
        if not ratio:
            raise gg.Error("repetition_penalty: expected more than 0; 1 turns it off")
        most = _LARGEST_PENALTY
        presence = _check_range("presence_penalty", presence_penalty, -most, most)
        frequency = _check_range("frequency_penalty", frequency_penalty, -most, most)
        window = check_limit("repeat_last_n", repeat_last_n)
        biases = check_biases(logit_bias, vocabulary.size if vocabulary else None)
        self.penalties: Penalties | None = None
        if biases or (window != 0 and (ratio != 1 or presence or frequency)):
            self.penalties = Penalties(biases, ratio, presence, frequency, window)

        source = grammar_source(json_schema, regex, grammar)
        self.grammar = Grammar(source, vocabulary or BYTES) if source else None
        self.is_constrained = source is not None
        """If so, the model's own stop texts must not end the reply."""
        self.is_done = False
        """Whether the grammar is complete, so that no token can follow."""

        self._random = np.random.default_rng(check_limit("seed", seed))
        self.draws: list[float] = []
        """The coming tokens' random numbers, the next one last. It is never empty."""
        self._draw_more()

    def remember(self, tokens: Iterable[int]) -> None:
        """Count a prompt's tokens for the penalties."""
        if self.penalties:
            self.penalties.add_prompt(tokens)

    def draw(self, ahead: int = 0) -> float:
        """The random number of the next token, or of one so many places after it."""
        while ahead >= len(self.draws):
            self._draw_more()
        return self.draws[~ahead]

    def _draw_more(self) -> None:
        self.draws[:0] = self._random.random(_DRAWN_AT_ONCE)[::-1].tolist()

    def choose(self, logits: np.ndarray) -> int:
        """Sample the next token on the host, and `accept` it."""
        if self.penalties:
            logits = self.penalties.applied(logits)
        if self.grammar:
            logits = self.grammar.applied(logits)
        token = int(logits.argmax())  # a NaN wins this
        self.check_best(logits[token])
        if self.settings.temperature:
            token = ranking.sample(logits, logits[token], self.settings, self.draws[-1])
        self.accept(token)
        return token

    def accept(self, token: int) -> None:
        """Move past a token of the reply."""
        self.draws.pop()
        if not self.draws:
            self._draw_more()
        if self.penalties:
            self.penalties.add(token)
        if self.grammar:
            self.grammar.accept(token)
            self.is_done = self.grammar.is_done

    def check_best(self, logit: float) -> None:
        if logit == -math.inf and (self.penalties or self.grammar):
            raise gg.Error("sampling: logit_bias and the grammar leave no token to choose")
        check_best(logit)


def check_best(logit: float) -> None:
    if not math.isfinite(logit):
        raise gg.Error("sampling: the best logit is nan or infinite; the weights may be damaged")


def _check_range(name: str, value: float, least: float, most: float) -> float:
    if not isinstance(value, numbers.Real) or not least <= value <= most or value == math.inf:
        wanted = "of 0 or more" if most == math.inf else f"from {least:,.0f} to {most:,.0f}"
        raise gg.Error(f"{name}: expected a finite number {wanted}, got {value!r}")
    return float(value)
