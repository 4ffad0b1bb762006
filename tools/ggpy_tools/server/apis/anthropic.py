"""Anthropic's /v1/messages, and its count of tokens."""

import base64
import contextlib
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

import pydantic_core
from pydantic import Field

from ggpy.llm.chat.parser import Delta
from ggpy_tools.server import bodies
from ggpy_tools.server.answers import Event, Writer, new_id
from ggpy_tools.server.apis.openai import written
from ggpy_tools.server.bodies import Body, Object
from ggpy_tools.server.engine import Engine, Update
from ggpy_tools.server.errors import ApiError, refusal

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}
_KEEPS_ALL = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
_USUAL_EFFORT = "high"  # in this API it means the same as none given
_SIGNATURE = "ggpy:"  # and then in base64 any reasoning that was omitted, for the next turn


class _Block(Body):
    IGNORED = ("cache_control", "citations", "parsed_output", "caller")


class _Text(_Block):
    type: Literal["text"]
    text: str


class _Thinking(_Block):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""

    def text(self) -> str:
        if self.thinking or not self.signature.startswith(_SIGNATURE):
            return self.thinking
        try:
            return base64.b64decode(self.signature.removeprefix(_SIGNATURE), validate=True).decode()
        except ValueError:
            raise refusal("messages", "the signature of a thinking block is damaged") from None


class _ToolUse(_Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Object


class _ToolResult(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[_Text] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class _Message(Body):
    role: Literal["user", "assistant", "system"]
    content: (
        str
        | list[Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]]
    )


class _Tool(Body):
    IGNORED = ("cache_control", "eager_input_streaming")
    ONLY: ClassVar = {"defer_loading": (False,), "allowed_callers": (["direct"],)}

    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Object
    strict: bool = False


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Body):
    type: Literal["enabled", "disabled", "adaptive"] | None = None
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class _Output(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: Object | None = None


class CountBody(bodies.Chatting):
    IGNORED = ("metadata", "service_tier", "cache_control", "inference_geo", "speed")
    ONLY: ClassVar = {"context_management": ({}, {"edits": []}, _KEEPS_ALL), "mcp_servers": ([],)}

    messages: Annotated[list[_Message], Field(min_length=1)]
    system: str | list[_Text] = ""
    tools: list[_Tool] = Field([])
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingConfig = _ThinkingConfig()
    output_config: _Output = _Output()


class MessagesBody(CountBody):
    max_tokens: Annotated[int, Field(ge=0, lt=2**31)]
    stop_sequences: bodies.Stops = Field([])


def _joined(content: str | list[Any]) -> str:
    return (
        content
        if isinstance(content, str)
        else "\n\n".join(x.text for x in content if isinstance(x, _Text))
    )


def _chat_messages(given: _Message) -> Iterable[Object]:
    blocks = [] if isinstance(given.content, str) else given.content
    results = [x for x in blocks if isinstance(x, _ToolResult)]
    for result in results:
        content = "Error: " * (result.is_error or result.status == "failed") + _joined(
            result.content
        )
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
    message: Object = {"role": given.role, "content": _joined(given.content)}
    if thoughts := [x.text() for x in blocks if isinstance(x, _Thinking)]:
        message["reasoning_content"] = "\n\n".join(thoughts)
    if uses := [x for x in blocks if isinstance(x, _ToolUse)]:
        message["tool_calls"] = [
            {"id": x.id, "type": "function", "function": {"name": x.name, "arguments": x.input}}
            for x in uses
        ]
    if len(results) < len(blocks) or not results:
        yield message


def _effort(body: CountBody, can_reason: bool) -> str | None:
    """The engine's. Of the kinds of thinking, only "enabled" insists on reasoning."""
    kind, effort = body.thinking.type, body.output_config.effort
    if kind == "enabled" and not can_reason:
        raise refusal("thinking", "this model does not reason, or its reply has been begun")
    if kind != "disabled" and can_reason:
        return effort or (kind and _USUAL_EFFORT)
    if effort not in (None, _USUAL_EFFORT):
        reason = "it sets the length of the reasoning, and this reply has none"
        raise refusal("output_config.effort", f'{reason}; leave it out, or give "{_USUAL_EFFORT}"')
    return "none" if kind == "disabled" else None


def _chat(engine: Engine, body: CountBody, salt: str, **more: Any) -> tuple[list[Object], Object]:
    """The engine's messages and options. A last message of the assistant is to be continued."""
    messages = [{"role": "system", "content": _joined(body.system)}] if body.system else []
    messages += [x for given in body.messages for x in _chat_messages(given)]
    if messages[-1]["role"] == "assistant":
        if "tool_calls" in messages[-1]:
            raise refusal("messages", "a tool_use needs a tool_result after it")
        more["prefill"] = messages.pop()["content"]
    choice, tools = body.tool_choice, []
    for tool in body.tools:
        function = {
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.input_schema,
        }
        tools.append({"type": "function", "function": function | {"strict": tool.strict}})
    return messages, body.options(
        engine.settings,
        salt,
        tools=tools,
        tool_choice=_CHOICES.get(choice.type, {"type": "function", "name": choice.name}),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort=_effort(body, engine.model.has_reasoning and not more.get("prefill")),
        reasoning_budget=body.thinking.budget_tokens,
        json_schema=bodies.schema_of(body.output_config.format, "output_config.format"),
        **more,
    )


def count_tokens(engine: Engine, body: CountBody) -> Object:
    _, encoded = engine.model.encode_turn(*_chat(engine, body, ""))
    return {"input_tokens": len(encoded.ids)}


class MessagesWriter(Writer):
    PING = 'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self, engine: Engine, body: MessagesBody, salt: str) -> None:
        messages, options = _chat(engine, body, salt, stop=body.stop_sequences)
        most = bodies.most_tokens(engine.settings, body.max_tokens)
        ((self._request, self._reader),) = engine.model.replies(messages, 1, most, **options)
        self.requests, self._stops = [self._request], body.stop_sequences
        self._head = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": engine.settings.name,
        }
        self._blocks: list[tuple[Delta, list[str]]] = []
        self._has_begun, self._is_omitted = False, body.thinking.display == "omitted"

    def add(self, update: Update) -> Iterable[Event]:
        if not self._has_begun:  # only now is it known how much was cached
            self._has_begun = True
            empty: Object = {"content": [], "stop_reason": None, "stop_sequence": None}
            usage = self._usage() | {"output_tokens": 0}
            yield {"type": "message_start", "message": self._head | empty | {"usage": usage}}
        tokens = self._request.reply.tokens[update.start : update.end]
        for delta in self._reader.read(tokens, update.is_last):
            is_more = (
                delta.kind != "call" and self._blocks and self._blocks[-1][0].kind == delta.kind
            )
            if not is_more and delta.kind != "arguments":
                yield from self._end_block()
                self._blocks.append((delta, []))
                yield self._event("start", content_block=_block(delta, ""))
            if delta.kind != "call":
                self._blocks[-1][1].append(delta.text)
                kind, field = _DELTAS[delta.kind]
                if not (delta.kind == "reasoning" and self._is_omitted):
                    yield self._event("delta", delta={"type": kind, field: delta.text})

    def closing(self) -> Iterable[Event]:
        yield from self._end_block()
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def whole(self) -> Object:
        content = [self._finished(*x) for x in self._blocks]
        return self._head | {"content": content, **self._ending(), "usage": self._usage()}

    def failure(self, error: ApiError) -> Event:
        return error.anthropic()

    def _event(self, name: str, **fields: Any) -> Event:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}

    def _finished(self, first: Delta, parts: list[str]) -> Object:
        text = "".join(parts)
        if first.kind != "reasoning":
            return _block(first, text)
        shown, hidden = ("", text) if self._is_omitted else (text, "")
        signature = _SIGNATURE + base64.b64encode(hidden.encode()).decode()
        return _block(first, shown) | {"signature": signature}

    def _end_block(self) -> Iterable[Event]:
        for first, parts in self._blocks[-1:]:
            if first.kind == "reasoning":
                signature = self._finished(first, parts)["signature"]
                yield self._event(
                    "delta", delta={"type": "signature_delta", "signature": signature}
                )
            yield self._event("stop")

    def _ending(self) -> Object:
        request, stop = self._request, self._request.reply.stop_text
        if stop in self._stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        reasons = {"length": "max_tokens", "context": "model_context_window_exceeded"}
        usual = "tool_use" if self._reader.has_calls else "end_turn"
        return {
            "stop_reason": reasons.get(request.finish_reason or "", usual),
            "stop_sequence": None,
        }

    def _usage(self) -> Object:
        request = self._request
        return {
            "input_tokens": len(request.prompt) - request.cached_tokens,
            "cache_read_input_tokens": request.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": written(request),
        }


def _block(first: Delta, text: str) -> Object:
    if first.kind == "content":
        return {"type": "text", "text": text}
    if first.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    arguments = {}
    with contextlib.suppress(ValueError):  # `max_tokens` may have cut it anywhere
        arguments = pydantic_core.from_json(text, allow_partial=True)
    return {"type": "tool_use", "id": first.id, "name": first.text, "input": arguments}
