"""What OpenAI's endpoints share: usage, logprobs, and the chunks of a completion."""

import functools
import time
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from pydantic import Field

from ggpy import llm
from ggpy.llm.sampling.picking import Choice
from ggpy.llm.scheduler.request import Generation
from ggpy_tools.server.answers import Event, Writer, new_id
from ggpy_tools.server.bodies import Body, Object, Sampling
from ggpy_tools.server.engine import Engine

_LEAST_LOGPROB = -9999.0  # OpenAI's, as JSON has no infinity


class _CacheOptions(Body):
    IGNORED = ("mode", "ttl", "comparison_response_id")
    ONLY: ClassVar = {"prewarm": (False,)}


class Labelled(Sampling):
    IGNORED: ClassVar[tuple[str, ...]] = (
        *("user", "safety_identifier", "store", "service_tier"),
        *("prompt_cache_key", "prompt_cache_retention"),
    )

    metadata: Object = Field({})
    prompt_cache_options: _CacheOptions = _CacheOptions()


class StreamOptions(Body):
    IGNORED = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Spelling:
    """A token's bytes, or for a special one its name."""

    def __init__(self, model: llm.Model) -> None:
        self._model = model

    @functools.cached_property
    def _pieces(self) -> dict[int, bytes]:
        tokenizer = self._model.tokenizer
        names = {token: name.encode() for name, token in tokenizer.special_tokens.items()}
        return dict(enumerate(tokenizer.token_bytes())) | names

    def bytes(self, token: int) -> bytes:
        return self._pieces.get(token, b"")

    def text(self, token: int) -> str:
        try:
            return self.bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{x:02x}" for x in self.bytes(token))

    def entry(self, choice: Choice, count: int) -> Object:
        """The logprobs of one token of a chat."""

        def one(token: int, logprob: float) -> Object:
            return {"token": self.text(token), "logprob": logprob, "bytes": list(self.bytes(token))}

        own, likeliest = ranked(choice)
        return one(*own) | {"top_logprobs": [one(*x) for x in likeliest[:count]]}


def ranked(choice: Choice) -> tuple[tuple[int, float], list[tuple[int, float]]]:
    """The token itself, and all that are known, the likeliest first."""
    pairs = [(x, max(y, _LEAST_LOGPROB)) for x, y in (choice.logprobs or {}).items()]
    return pairs[0], sorted(pairs, key=lambda x: -x[1])


def written(request: Generation) -> int:
    """Its tokens, with the one that ended it."""
    return len(request.tokens) - len(request.prompt)


class Completing(Writer):
    """Each prompt has `n` of the `replies` in a row."""

    def __init__(
        self,
        engine: Engine,
        prefix: str,
        replies: Sequence[Generation],
        n: int,
        options: StreamOptions,
    ) -> None:
        self.replies, self._n, self._has_usage = replies, n, options.include_usage
        self._is_continuous = options.continuous_usage_stats
        self._head = {
            "id": new_id(prefix),
            "created": int(time.time()),
            "model": engine.settings.name,
        }

    def body(self, kind: str, choices: list[Object], has_usage: bool = False) -> Object:
        body: dict[str, Any] = {**self._head, "object": kind, "choices": choices}
        has_usage |= self._is_continuous
        if has_usage or self._has_usage:
            body["usage"] = self.usage() if has_usage else None
        return body

    def last_chunks(self, kind: str) -> Iterable[Event]:
        return [self.body(kind, [], True), "[DONE]"] if self._has_usage else ["[DONE]"]

    def usage(self) -> Object:
        firsts = self.replies[:: self._n]
        prompt, reply = sum(len(x.prompt) for x in firsts), sum(map(written, self.replies))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": reply,
            "total_tokens": prompt + reply,
            "prompt_tokens_details": {"cached_tokens": sum(x.cached_tokens for x in firsts)},
        }


def finish_reason(request: Generation) -> str:
    return "stop" if request.finish_reason == "stop" else "length"
