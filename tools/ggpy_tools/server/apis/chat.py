"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterable
from typing import Annotated, ClassVar

from pydantic import Field

from ggpy.llm.chat.parser import Delta
from ggpy_tools.server import bodies
from ggpy_tools.server.answers import Event
from ggpy_tools.server.apis import openai
from ggpy_tools.server.bodies import Object
from ggpy_tools.server.engine import Engine, Update
from ggpy_tools.server.errors import refusal

_CHUNK = "chat.completion.chunk"
_UNREAD = ("function_call", "audio", "refusal")  # a message's fields that templates leave out


class ChatBody(openai.Labelled, bodies.Chatting):
    IGNORED = (*openai.Labelled.IGNORED, "prediction")
    ONLY: ClassVar = {"modalities": (["text"],), "verbosity": ("medium",)}

    messages: list[Object]
    max_tokens: bodies.Length | None = None
    max_completion_tokens: bodies.Length | None = None
    n: bodies.Count = 1
    stop: bodies.Stop | bodies.Stops = Field([])
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    response_format: Object | None = None
    tools: list[Object] | None = None
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    stream_options: openai.StreamOptions = openai.StreamOptions()


def choice_of(given: str | Object | None) -> Object:
    """The engine's options for a `tool_choice`, which may list the tools that are allowed."""
    if not isinstance(given, dict) or given.get("type") != "allowed_tools":
        return {"tool_choice": given}
    try:
        inner = given.get("allowed_tools", given)
        names = [x.get("function", x)["name"] for x in inner["tools"]]
        return {"tool_choice": inner["mode"], "allowed_tools": names}
    except (KeyError, TypeError, AttributeError):
        raise refusal("tool_choice", "allowed_tools needs a mode and a list of functions") from None


class ChatWriter(openai.Completing):
    def __init__(
        self, engine: Engine, spelling: openai.Spelling, body: ChatBody, salt: str
    ) -> None:
        if body.top_logprobs and not body.logprobs:
            raise refusal("top_logprobs", "it needs logprobs to be true")
        for at, message in enumerate(body.messages):
            if name := next(filter(message.get, _UNREAD), None):
                raise refusal(f"messages.{at}.{name}", "this server does not support it")
        options = body.options(
            engine.settings,
            salt,
            stop=[x for x in ([body.stop] if isinstance(body.stop, str) else body.stop) if x],
            logprobs=body.top_logprobs if body.logprobs else None,
            json_schema=bodies.schema_of(body.response_format, "response_format"),
            tools=body.tools,
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=body.reasoning_effort,
            **choice_of(body.tool_choice),
        )
        asked = body.either("max_completion_tokens", "max_tokens")
        most = bodies.most_tokens(engine.settings, asked)
        pairs = engine.model.replies(body.messages, body.n, most, **options)
        self.requests, self._readers = [x for x, _ in pairs], [x for _, x in pairs]
        super().__init__(engine, "chatcmpl-", [x for x, _ in pairs], body.n, body.stream_options)
        self._spelling, self._top = spelling, options.get("logprobs")
        self._calls = [0] * body.n

    def opening(self) -> Iterable[Event]:
        return (
            self._chunk(at, {"role": "assistant", "content": ""}) for at in range(len(self.replies))
        )

    def add(self, update: Update) -> Iterable[Event]:
        at, start, end, is_last = update
        deltas = self._readers[at].read(self.replies[at].reply.tokens[start:end], is_last)
        parts = [self._delta(at, x) for x in deltas]
        if logprobs := self._logprobs(at, start, end) if end > start else None:
            yield self._chunk(at, parts.pop(0) if parts else {}, logprobs)
        for part in parts:
            yield self._chunk(at, part)
        if is_last:
            yield self._chunk(at, {}, None, self._reason(at))

    def closing(self) -> Iterable[Event]:
        return self.last_chunks(_CHUNK)

    def whole(self) -> Object:
        choices = [
            {
                "index": at,
                "message": reader.message() | {"refusal": None},
                "logprobs": self._logprobs(at, 0, None),
                "finish_reason": self._reason(at),
            }
            for at, reader in enumerate(self._readers)
        ]
        return self.body("chat.completion", choices, True)

    def usage(self) -> Object:
        details = {"reasoning_tokens": sum(x.reasoning_tokens for x in self._readers)}
        return super().usage() | {"completion_tokens_details": details}

    def _chunk(
        self, at: int, delta: Object, logprobs: Object | None = None, reason: str | None = None
    ) -> Object:
        choice = {"index": at, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
        return self.body(_CHUNK, [choice])

    def _delta(self, at: int, delta: Delta) -> Object:
        if delta.kind in ("content", "reasoning"):
            return {"content" if delta.kind == "content" else "reasoning_content": delta.text}
        call: Object = {"function": {"arguments": delta.text}}
        if delta.kind == "call":
            self._calls[at] += 1
            call = {
                "id": delta.id,
                "type": "function",
                "function": {"name": delta.text, "arguments": ""},
            }
        return {"tool_calls": [{"index": self._calls[at] - 1, **call}]}

    def _logprobs(self, at: int, start: int, end: int | None) -> Object | None:
        if self._top is None:
            return None
        entries = [self._spelling.entry(x, self._top) for x in self.replies[at].choices[start:end]]
        return {"content": entries, "refusal": None}

    def _reason(self, at: int) -> str:
        reason = openai.finish_reason(self.replies[at])
        return "tool_calls" if reason == "stop" and self._readers[at].has_calls else reason
