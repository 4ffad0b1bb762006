"""Chat templates. They come with downloaded models, so they run in Jinja's sandbox."""

import functools
import json
import re
import reprlib
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import ggpy as gg
from ggpy.formats.token_lists import WORLD_TEMPLATE

if TYPE_CHECKING:
    import jinja2

# A GGUF file may name one of llama.cpp's built-in templates in place of its text.
_NAMED = {
    "rwkv-world": WORLD_TEMPLATE,
    "chatml": (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
        "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\\n' }}"
    ),
}


@dataclass(frozen=True)
class ChatTemplate:
    path: Path
    source: str
    special_tokens: Mapping[str, str]  # bos_token and the like, which templates refer to

    def render(self, messages: Any) -> str:
        """The conversation as text, ending where the assistant's reply begins."""
        is_list = isinstance(messages, list | tuple) and len(messages) > 0
        if not is_list or not all(map(_is_message, messages)):
            raise gg.Error(
                'chat: expected a list of {"role": ..., "content": ...}, '
                f"got {reprlib.repr(messages)}"
            )
        try:
            text = self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, **self.special_tokens
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise gg.Error(f"{self.path}: the chat template failed: {error}") from error
        if not text:
            raise gg.Error(f"{self.path}: the chat template gave no text")
        return text

    @functools.cached_property
    def _template(self) -> "jinja2.Template":
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        source = _NAMED.get(self.source, self.source)
        if re.fullmatch(r"[\w.-]+", source):
            raise ValueError(f"{source!r} is a name, and ggpy knows only {', '.join(_NAMED)}")

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
        # transformers' {% generation %} only marks text for training.
        source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
        return environment.from_string(source)


def _is_message(message: object) -> bool:
    return (
        isinstance(message, Mapping)
        and isinstance(message.get("role"), str)
        and ("content" in message or "tool_calls" in message)
    )


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
