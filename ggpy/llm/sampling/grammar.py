"""JSON schemas, regexes and GBNF grammars, which llguidance turns into a mask for each token."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

import ggpy as gg
from ggpy.llm.sampling.vocabulary import ModelVocabulary

JSON_OPTIONS: Any = {"whitespace_pattern": r"[ \t]|\n{1,2}[ \t]{0,20}"}
"""As in llama.cpp, white space is bounded, so that a model cannot write it for ever."""
_LONGEST_REASON = 600


class Source(NamedTuple):
    option: str
    text: str  # in llguidance's own form


def grammar_source(json_schema: Any, regex: Any, grammar: Any) -> Source | None:
    options = {"json_schema": json_schema, "regex": regex, "grammar": grammar}
    given = {name: value for name, value in options.items() if value is not None}
    if not given:
        return None
    if len(given) > 1:
        raise gg.Error(f"sampling: give only one of {' and '.join(given)}")
    ((option, value),) = given.items()
    if option != "json_schema" and not isinstance(value, str):
        raise gg.Error(f"{option}: expected text, got {reprlib.repr(value)}")
    import llguidance

    try:
        if option != "json_schema":
            return Source(option, llguidance.grammar_from(option, value))  # type: ignore[arg-type]
        text = json.dumps(check_schema(value), allow_nan=False)
        return Source(option, llguidance.LLMatcher.grammar_from_json_schema(text, JSON_OPTIONS))
    except gg.Error:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise _refusal(option, str(error)) from None


def check_schema(value: Any) -> dict[str, Any]:
    if not isinstance(value, str | Mapping):
        raise gg.Error(f"json_schema: expected a dict or JSON text, got {reprlib.repr(value)}")
    try:
        schema = json.loads(value) if isinstance(value, str) else dict(value)
    except (ValueError, RecursionError) as error:
        raise _refusal("json_schema", str(error)) from None
    if not isinstance(schema, dict):
        raise gg.Error(f"json_schema: expected a JSON object, got {reprlib.repr(schema)}")
    return schema


class Steering(Protocol):
    """It can narrow a grammar's choice to one token. It never changes, so drafts can look ahead."""

    def forced(self) -> Sequence[int]:
        """The first of these that the grammar allows, if any, is the next token."""

    def after(self, token: int) -> Self | None:
        """None if it will force no more."""


class Grammar:
    """One reply's place in a grammar. A mask has a bit for each token, the lowest first."""

    def __init__(self, source: Source, vocabulary: ModelVocabulary) -> None:
        self._option, self._matcher = source.option, vocabulary.matcher(source.text)
        self._end, self._stop_tokens = vocabulary.size, vocabulary.stop_tokens
        self.steering: Steering | None = None
        self.is_done = False
        self._check()

    def masks(self, drafts: Sequence[int] = ()) -> list[bytearray]:
        """The next token's, and one after each draft, for as long as the grammar goes on."""
        matcher, steering, taken = self._matcher, self.steering, 0
        masks = [self._mask(steering)]
        for token in drafts:
            if not _has(masks[-1], token) or token in self._stop_tokens:
                break
            matcher.consume_token(token)
            taken += 1
            if matcher.is_stopped():
                break
            steering = steering and steering.after(token)
            masks.append(self._mask(steering))
        if taken:
            matcher.rollback(taken)
        self._check()
        return masks

    def applied(self, logits: np.ndarray) -> np.ndarray:
        bits = np.frombuffer(self.masks()[0], np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        return np.where(allowed, logits, -np.inf)

    def accept(self, token: int) -> None:
        if token in self._stop_tokens:
            self.is_done = True
        elif not self.is_done:
            self._matcher.consume_token(token)
            self._check()
            self.is_done = self._matcher.is_stopped()
            self.steering = self.steering and self.steering.after(token)

    def _mask(self, steering: Steering | None) -> bytearray:
        mask = bytearray(self._matcher.compute_bitmask())
        for token in steering.forced() if steering else ():
            if _has(mask, token):
                return bytearray((1 << token).to_bytes(len(mask), "little"))
        if _has(mask, self._end):
            for token in self._stop_tokens:
                mask[token >> 3] |= 1 << (token & 7)
        return mask

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._option, self._matcher.get_error())


def _has(mask: bytearray, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


def _refusal(option: str, reason: str) -> gg.Error:
    return gg.Error(f"{option}: {reason.strip()[:_LONGEST_REASON]}")
