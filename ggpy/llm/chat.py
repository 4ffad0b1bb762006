"""Chat templates. They come with downloaded models, so they run in a sandbox: `chat_worker`."""

import atexit
import contextlib
import functools
import json
import os
import re
import reprlib
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ggpy as gg
from ggpy.formats.token_lists import WORLD_TEMPLATE
from ggpy.formats.tokenizer_json import SURROGATE

MOST_SECONDS = 5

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

    def render(self, messages: Any, **variables: Any) -> str:
        """The conversation as text, ending where the assistant's reply begins."""
        is_list = isinstance(messages, list | tuple) and len(messages) > 0
        if not is_list or not all(map(_is_message, messages)):
            raise gg.Error(
                'chat: expected a list of {"role": ..., "content": ...}, '
                f"got {reprlib.repr(messages)}"
            )
        source = _NAMED.get(self.source, self.source)
        if re.fullmatch(r"[\w.-]+", source):
            raise self._failure(f"{source!r} is a name, and ggpy knows only {', '.join(_NAMED)}")
        values = {"messages": messages, "add_generation_prompt": True, "tools": None}
        values |= {"documents": None, **variables}
        try:
            request = [source, {**self.special_tokens, **values}, MOST_SECONDS]
            line = json.dumps(request, default=_as_dict)
        except (TypeError, ValueError, RecursionError) as error:
            raise gg.Error(f"chat: messages hold only what JSON can: {error}") from None
        reply = _worker(os.getpid()).ask(line)
        if not reply.get("text"):
            raise self._failure(reply.get("error", "it gave no text"))
        if SURROGATE.search(reply["text"]):
            if SURROGATE.search(json.dumps(messages, default=_as_dict, ensure_ascii=False)):
                raise gg.Error("chat: a message is not valid Unicode")
            raise self._failure("its text is not valid Unicode")
        return reply["text"]

    def _failure(self, cause: str) -> gg.Error:
        return gg.Error(f"{self.path}: the chat template failed: {cause}")


class _Worker:
    """Starts on first use, and again after a template has ended it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def ask(self, request: str) -> dict[str, str]:
        with self._lock:
            reply, start = "", time.monotonic()
            try:
                reply = self._exchange(request)
            except OSError as error:
                return {"error": f"its process could not be used: {error}"}
            finally:
                if not reply:  # after Ctrl-C too, or the next caller would get this reply
                    self.close()
        if reply:
            return json.loads(reply)
        is_late = time.monotonic() - start >= MOST_SECONDS
        return {"error": f"it did not end in {MOST_SECONDS} s" if is_late else "its process died"}

    def _exchange(self, request: str) -> str:
        if self._process is None or self._process.poll() is not None:
            self.close()
            script = Path(__file__).with_name("chat_worker.py")
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                encoding="ascii",
            )
        assert self._process.stdout
        print(request, file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        return reply if reply.endswith("\n") else ""

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()


@functools.cache
def _worker(owner: int) -> _Worker:
    """By process id, as a forked child must not share its parent's."""
    worker = _Worker()
    atexit.register(lambda: worker.close() if os.getpid() == owner else None)
    return worker


def _is_message(message: object) -> bool:
    return (
        isinstance(message, Mapping)
        and isinstance(message.get("role"), str)
        and ("content" in message or "tool_calls" in message)
    )


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"found a {type(value).__name__}")
    return dict(value)
