"""Chat templates. They come with downloaded models, so they run in a sandbox: `worker.py`."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ggpy as gg
from ggpy.llm.tokenizer.chat.messages import (
    Message,
    as_json,
    check_messages,
    check_objects,
    has_parts,
)
from ggpy.llm.tokenizer.chat.process import worker
from ggpy.llm.tokenizer.chat.prompt import ROLES, MarkedText
from ggpy.llm.tokenizer.readers.token_lists import WORLD_TEMPLATE
from ggpy.llm.tokenizer.readers.tokenizer_config import SURROGATE

MOST_SECONDS = 5

# A GGUF file may name one of llama.cpp's built-in templates in place of its text.
_BUILT_IN = {
    "rwkv-world": WORLD_TEMPLATE,
    "chatml": (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
        "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
}


@dataclass(frozen=True)
class ChatTemplate:
    path: Path
    source: str  # the default, which is empty if a model has only named templates
    special_tokens: Mapping[str, str]  # bos_token and the like, which templates refer to
    named: Mapping[str, str] = field(default_factory=dict)  # such as "tool_use"

    @property
    def sources(self) -> list[str]:
        return [_BUILT_IN.get(each, each) for each in (self.source, *self.named.values()) if each]

    def render(self, messages: Any, **variables: Any) -> str:
        """The conversation as text, by default ending where the assistant's reply begins."""
        return self.render_marked(messages, variables).text

    def render_marked(
        self, messages: Any, variables: Mapping[str, Any], reply_tags: Sequence[str] = ()
    ) -> MarkedText:
        """`reply_tags` count as the template's own text in an assistant's content."""
        given = {name: as_json(name, value) for name, value in variables.items()}
        source = self._source(given.pop("chat_template", None), given.get("tools"))
        values = {"add_generation_prompt": True, "tools": None, "documents": None, **given}
        for name in ("tools", "documents"):
            check_objects(name, values[name])
        values["messages"] = check_messages(messages)
        reply = self._ask(source, values, reply_tags)
        printed = MarkedText(reply["text"], reply["marks"]).callers() if "text" in reply else None
        doubtful = _doubtful(values["messages"], printed)
        if doubtful and (adapted := self._adapted(source, values, doubtful)) != values["messages"]:
            reply = self._ask(source, values | {"messages": adapted}, reply_tags)
        if not reply.get("text"):
            raise self._failure(reply.get("error", "it gave no text"))
        if SURROGATE.search(reply["text"]):
            raise self._failure("its text is not valid Unicode")
        if unread := _unread(source, reply, values):
            raise gg.Error(
                f"chat: the template of {self.path} has no use for {', '.join(unread)}, "
                "so the model would not see it; leave it out"
            )
        return MarkedText(reply["text"], reply["marks"])

    def _source(self, name: Any, tools: Any) -> str:
        if name is None:
            name = "tool_use" if tools is not None and "tool_use" in self.named else "default"
        choices = {**self.named, **({"default": self.source} if self.source else {})}
        if not isinstance(name, str) or name not in choices:
            raise gg.Error(
                f"chat: {self.path} has no template named {name!r}; "
                f"chat_template= chooses one of {', '.join(choices)}"
            )
        source = _BUILT_IN.get(choices[name], choices[name])
        if re.fullmatch(r"[\w.-]+", source):
            raise self._failure(f"{source!r} is a name, and ggpy knows only {', '.join(_BUILT_IN)}")
        return source

    def _adapted(self, source: str, values: dict[str, Any], doubtful: list[int]) -> list[Message]:
        """The messages, with these in the form that the template reads: one text, or parts.

        A template that is given the other form may fail, print it as Python, or print nothing.
        """
        messages = list(values["messages"])
        as_parts = self._shown(source, values, doubtful, as_parts=True) or set()
        as_text = self._shown(source, values, doubtful, as_parts=False)
        for at in doubtful:
            content = messages[at]["content"]
            if not isinstance(content, str) and at not in as_parts:
                content = "\n".join(part["text"] for part in content)  # as llama.cpp joins them
            elif isinstance(content, str) and at in as_parts - (as_text or set()):
                content = [{"type": "text", "text": content}]
            messages[at] = messages[at] | {"content": content}
        # A template may drop old messages, but one that drops a whole role does not know it.
        lost = set() if as_text is None else set(doubtful) - as_parts - as_text
        shown = {each["role"] for at, each in enumerate(messages) if at not in lost}
        unknown = sorted({messages[at]["role"] for at in lost} - shown - {"user", "assistant"})
        if unknown and shown:
            raise gg.Error(
                f"chat: the template of {self.path} leaves out messages of the role {unknown[0]!r}"
            )
        return messages

    def _shown(
        self, source: str, values: dict[str, Any], places: list[int], as_parts: bool
    ) -> set[int] | None:
        """Which of these messages are printed, on a trial with other content; None if it fails."""
        trial, secret = list(values["messages"]), secrets.token_hex(8)
        for at in places:
            part = {"type": "text", "text": f"{secret}:{at}.", "other": f"{secret}-{at}."}
            trial[at] = trial[at] | {"content": [part] if as_parts else part["text"]}
        reply = self._ask(source, values | {"messages": trial}, ())
        if "error" in reply:
            return None
        text = reply["text"].lower()
        return {x for x in places if f"{secret}:{x}." in text and f"{secret}-{x}." not in text}

    def _ask(
        self, source: str, values: dict[str, Any], reply_tags: Sequence[str]
    ) -> dict[str, Any]:
        arguments = [source, dict(self.special_tokens), values, ROLES, reply_tags]
        return worker.ask(arguments, MOST_SECONDS)

    def _failure(self, cause: str) -> gg.Error:
        return gg.Error(f"{self.path}: the chat template failed: {cause}")


def _doubtful(messages: list[Message], text: str | None) -> list[int]:
    """The places of the messages that have parts, or whose content is not in the rendered text."""

    def is_missing(message: Message) -> bool:
        content = message.get("content")
        return text is not None and isinstance(content, str) and content.strip() not in text

    # Templates rewrite what an assistant said, but one that reads only parts does so for all.
    places = [at for at, each in enumerate(messages) if has_parts(each) or is_missing(each)]
    are_replies = (
        messages[at]["role"] == "assistant" and not has_parts(messages[at]) for at in places
    )
    return [] if all(are_replies) else places


def _unread(source: str, reply: dict[str, Any], values: dict[str, Any]) -> list[str]:
    """What the caller gave that cannot reach the model, as the template never asks for it."""
    needless = {"messages", "add_generation_prompt", *reply["names"]}
    # A model without the switch may already do as it is asked.
    opens_thought = re.search(r"[<\[]think\w*[>\]]\s*\Z", reply["text"], re.IGNORECASE)
    if "think" in source if values.get("enable_thinking") else not opens_thought:
        needless.add("enable_thinking")
    unread = [name for name in values if name not in needless and values[name] not in (None, [])]
    has_calls = any(message.get("tool_calls") for message in values["messages"])
    if has_calls and not re.search("tool_calls|tojson", source):
        unread.append("tool_calls")
    return unread
