"""Checks a chat's messages, tools and variables, and puts them in transformers' form."""

import dataclasses
import json
import reprlib
from collections.abc import Mapping
from typing import Any

import ggpy as gg
from ggpy.llm.tokenizer.readers.tokenizer_config import SURROGATE

Message = dict[str, Any]

_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA = ("image", "audio", "video", "file", "document")
_REASONING = ("reasoning_content", "thinking", "reasoning")


def as_json(what: str, value: Any) -> Any:
    """A copy that has only JSON's types."""
    try:
        text = json.dumps(value, default=_as_dict, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise gg.Error(f"chat: {what} may hold only what JSON can: {error}") from None
    if SURROGATE.search(text):
        raise gg.Error(f"chat: {what} is not valid Unicode")
    return json.loads(text)


def check_messages(messages: Any) -> list[Message]:
    copies = as_json("a message", messages) if isinstance(messages, list | tuple) else None
    if not copies or not all(map(_is_message, copies)):
        raise gg.Error(
            'chat: expected a list of {"role": ..., "content": ...}, '
            f"got {reprlib.repr(messages)}"
        )
    return list(map(_normalised, copies))


def check_objects(name: str, values: Any) -> None:
    """For `tools` and `documents`."""
    is_list = isinstance(values, list) and all(isinstance(each, dict) for each in values)
    if values is not None and not is_list:
        raise gg.Error(f"chat: expected a list of dicts as {name}, got {reprlib.repr(values)}")


def check_variables(variables: Any) -> dict[str, Any]:
    """For `chat_template_kwargs`, which become keywords of `encode_chat`."""
    if not isinstance(variables, Mapping | None):
        raise gg.Error(f"chat_template_kwargs: expected a dict, got {reprlib.repr(variables)}")
    for name in variables or {}:
        if not isinstance(name, str) or name in ("self", "messages", "reply"):
            raise gg.Error(f"chat_template_kwargs: {name!r} cannot name a template's variable")
    return dict(variables or {})


def has_parts(message: Message) -> bool:
    """Whether its content is a list of parts. A tool's result may also be a list of data."""
    content = message.get("content")
    if not isinstance(content, list):
        return False
    kinds = [str(part.get("type")) for part in content if isinstance(part, dict)]
    is_typed = any(kind in _TEXT_PARTS or any(x in kind for x in _MEDIA) for kind in kinds)
    return is_typed or message["role"] in ("system", "developer", "user", "assistant")


def _is_message(message: object) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and ("content" in message or "tool_calls" in message)
    )


def _normalised(message: Message) -> Message:
    # APIs write null for what a message lacks, and a template would print that as "None".
    message = {key: value for key, value in message.items() if value is not None}
    if reasoning := [message[key] for key in _REASONING if key in message]:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    content = message.get("content")
    if isinstance(content, dict) and "type" in content and message["role"] in ("system", "user"):
        message["content"] = [content]
    if has_parts(message):
        message["content"] = list(map(_text_part, message["content"]))
    return message


def _text_part(part: Any) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = part.get("type", "text") if isinstance(part, dict) else "text"
    if kind not in _TEXT_PARTS:
        raise gg.Error(f"chat: a message has a part of the type {kind!r}; ggpy reads only text")
    if not isinstance(part, dict) or not isinstance(part.get("text"), str):
        raise gg.Error(
            f'chat: expected {{"type": "text", "text": ...}} as a part, got {reprlib.repr(part)}'
        )
    return part | {"type": "text"}


def _as_dict(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "model_dump"):  # Pydantic's, as the OpenAI client returns
        return value.model_dump()
    raise TypeError(f"found a {type(value).__name__}")
