"""OpenAI's /v1/responses, without stored state."""

import itertools
import time
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ggpy.llm.chat.parser import Delta
from ggpy_tools.server import bodies
from ggpy_tools.server.answers import Event, Writer, new_id
from ggpy_tools.server.apis import openai
from ggpy_tools.server.apis.chat import choice_of
from ggpy_tools.server.bodies import Body, Object
from ggpy_tools.server.engine import Engine, Update
from ggpy_tools.server.errors import ApiError, refusal

_PREFIXES = {"content": "msg_", "reasoning": "rs_", "call": "fc_"}
_STREAMS = {
    "content": "output_text",
    "reasoning": "reasoning_text",
    "call": "function_call_arguments",
}


class _Part(Body):
    IGNORED = ("annotations", "logprobs", "parsed")

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class _Item(Body):
    IGNORED = ("type", "id", "status", "phase", "encrypted_content", "parsed_arguments")


class _Message(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]


class _Thought(_Item):
    content: list[_Part] = Field([])
    summary: list[_Part] = Field([])


class _Call(_Item):
    call_id: str
    name: str
    arguments: str


class _Output(_Item):
    call_id: str
    name: str = ""
    output: str | list[_Part]


_ITEMS: dict[str, type[_Item]] = {
    "message": _Message,
    "reasoning": _Thought,
    "function_call": _Call,
    "function_call_output": _Output,
}


class _Reasoning(Body):
    """The reasoning is sent whole, so the best summary that there is, "auto", is none."""

    ONLY: ClassVar = {
        "summary": ("auto", "none"),
        "generate_summary": ("auto",),
        "context": ("auto",),
        "mode": ("standard",),
    }

    effort: str | None = None


class _Text(Body):
    ONLY: ClassVar = {"verbosity": ("medium",)}

    format: Object = Field(default={"type": "text"})


class _Function(Body):
    IGNORED = ("type",)
    ONLY: ClassVar = {
        "defer_loading": (False,),
        "async": (False,),
        "allowed_callers": (["direct"],),
    }

    name: str
    description: str = ""
    parameters: Object = Field({})
    strict: bool = False


class ResponseBody(openai.Labelled, bodies.Chatting):
    # `max_tool_calls` counts only the calls of built-in tools, which are refused.
    IGNORED = (*openai.Labelled.IGNORED, "stream_options", "client_metadata", "max_tool_calls")
    ONLY: ClassVar = {"background": (False,), "truncation": ("disabled",)}

    input: str | list[Object]
    instructions: str | None = None
    max_output_tokens: bodies.Length | None = None
    tools: list[Object] = Field([])
    tool_choice: str | Object = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = _Reasoning()
    text: _Text = _Text()
    include: list[Literal["reasoning.encrypted_content", "message.output_text.logprobs"]] = Field(
        []
    )
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    metadata: dict[str, str] = Field({})


def _joined(content: str | list[_Part]) -> str:
    return content if isinstance(content, str) else "\n".join(x.text for x in content)


def _messages(body: ResponseBody) -> list[Object]:
    """An assistant's reasoning, text and calls are items of their own, which make one message."""
    messages: list[Object] = (
        [{"role": "system", "content": body.instructions}] if body.instructions else []
    )
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input

    def assistant(*unless: str) -> Object:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, unless)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for at, given in enumerate(items):
        if not (kind := _ITEMS.get(str(given.get("type") or "message"))):
            raise refusal(f"input.{at}.type", f"expected one of {', '.join(_ITEMS)}")
        match item := bodies.checked(kind, given, "input"):
            case _Message(role="assistant"):
                assistant("content")["content"] = _joined(item.content)
            case _Message():
                messages.append({"role": item.role, "content": _joined(item.content)})
            case _Thought():
                thought = _joined(item.content or item.summary)
                assistant("content", "tool_calls")["reasoning_content"] = thought
            case _Call():
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                assistant().setdefault("tool_calls", []).append(call)
            case _Output():
                messages.append(
                    {"role": "tool", "tool_call_id": item.call_id, "content": _joined(item.output)}
                )
    return messages


def _nested(tool: Object) -> Object:
    if (kind := tool.get("type")) != "function":
        return {"type": kind}  # the engine refuses it
    return {"type": kind, "function": bodies.checked(_Function, tool, "tools").model_dump()}


class ResponseWriter(Writer):
    def __init__(
        self, engine: Engine, spelling: openai.Spelling, body: ResponseBody, salt: str
    ) -> None:
        has_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
        options = body.options(
            engine.settings,
            salt,
            logprobs=body.top_logprobs if has_logprobs else None,
            json_schema=bodies.schema_of(body.text.format, "text.format"),
            tools=list(map(_nested, body.tools)),
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=body.reasoning.effort,
            **choice_of(body.tool_choice),
        )
        most = bodies.most_tokens(engine.settings, body.max_output_tokens)
        ((self._request, self._reader),) = engine.model.replies(_messages(body), 1, most, **options)
        self.requests, self._spelling, self._top = [self._request], spelling, body.top_logprobs
        echoed = {
            "instructions",
            "max_output_tokens",
            "metadata",
            "parallel_tool_calls",
            "reasoning",
        }
        echoed |= {"temperature", "text", "tool_choice", "tools", "top_p"}
        self._head = body.model_dump(include=echoed) | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": engine.settings.name,
            "store": False,
            "error": None,
            "incomplete_details": None,
        }
        self._numbers = itertools.count()
        self._output: list[Object] = []
        self._first: Delta | None = None  # of the item that is open
        self._id, self._texts = "", list[str]()
        self._logprobs: list[Object] = []
        self._unread: list[Object] = []  # those of tokens whose text is held back

    def opening(self) -> Iterable[Event]:
        response: Object = self._head | {"status": "in_progress", "output": [], "usage": None}
        return [self._event(x, response=response) for x in ("created", "in_progress")]

    def add(self, update: Update) -> Iterable[Event]:
        request = self._request
        for at in range(update.start, update.end):
            self._unread += [
                self._spelling.entry(x, self._top) for x in request.choices[at : at + 1]
            ]
            yield from self._take(self._reader.read([request.reply.tokens[at]]))
        if update.is_last:
            yield from self._take(self._reader.read([], True))
            yield from self._end_item(self._status())

    def closing(self) -> Iterable[Event]:
        return [self._event(self._status(), response=self.whole())]

    def whole(self) -> Object:
        request, status = self._request, self._status()
        prompt, reply = len(request.prompt), openai.written(request)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {
                "cached_tokens": request.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": reply,
            "output_tokens_details": {"reasoning_tokens": self._reader.reasoning_tokens},
            "total_tokens": prompt + reply,
        }
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return self._head | {
            "status": status,
            "incomplete_details": details,
            "output": self._output,
            "usage": usage,
        }

    def failure(self, error: ApiError) -> Event:
        reason = {
            "code": "server_error" if error.status >= 500 else "invalid_prompt",
            "message": str(error),
        }
        return self._event(
            "failed",
            response=self.whole()
            | {"status": "failed", "incomplete_details": None, "error": reason},
        )

    def _status(self) -> str:
        return "completed" if self._request.finish_reason == "stop" else "incomplete"

    def _event(self, name: str, /, **fields: Any) -> Event:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _about_item(self, name: str, kind: str, /, **fields: Any) -> Event:
        place = {} if kind == "call" else {"content_index": 0}
        return self._event(
            name, item_id=self._id, output_index=len(self._output), **place, **fields
        )

    def _take(self, deltas: list[Delta]) -> Iterable[Event]:
        for delta in deltas:
            kind = "call" if delta.kind == "arguments" else delta.kind
            logprobs, self._unread = self._unread, []
            if delta.kind == "call" or not self._first or self._first.kind != kind:
                yield from self._end_item("completed")
                self._first, self._id, self._texts = delta, new_id(_PREFIXES[kind]), []
                item = self._item(delta, "in_progress", [])
                yield self._event("output_item.added", output_index=len(self._output), item=item)
                if kind != "call":
                    yield self._about_item("content_part.added", kind, part=self._part(kind))
            if delta.kind != "call":
                self._texts.append(delta.text)
                more = {"logprobs": logprobs} if kind == "content" else {}
                self._logprobs += more.get("logprobs", [])
                yield self._about_item(f"{_STREAMS[kind]}.delta", kind, delta=delta.text, **more)

    def _end_item(self, status: str) -> Iterable[Event]:
        if not (first := self._first):
            return
        kind, done, text = first.kind, f"{_STREAMS[first.kind]}.done", "".join(self._texts)
        if kind == "call":
            yield self._about_item(done, kind, name=first.text, arguments=text)
        else:
            more = {"logprobs": self._logprobs} if kind == "content" else {}
            yield self._about_item(done, kind, text=text, **more)
            yield self._about_item("content_part.done", kind, part=self._part(kind))
        item = self._item(first, status, [self._part(kind)])
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._first = None

    def _part(self, kind: str) -> Object:
        part: Object = {"type": _STREAMS[kind], "text": "".join(self._texts)}
        return (
            part | {"annotations": [], "logprobs": list(self._logprobs)}
            if kind == "content"
            else part
        )

    def _item(self, first: Delta, status: str, parts: list[Object]) -> Object:
        head = {"id": self._id, "status": status}
        if first.kind == "content":
            return {**head, "type": "message", "role": "assistant", "content": parts}
        if first.kind == "reasoning":
            return {**head, "type": "reasoning", "summary": [], "content": parts}
        call = {"call_id": first.id, "name": first.text, "arguments": "".join(self._texts)}
        return {**head, "type": "function_call", **call}
