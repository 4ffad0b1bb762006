"""Turns a row's request into token ids, through the chat template if one applies."""

import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import ggpy as gg
from ggpy.llm.tokenizer import Tokenizer
from ggpy.llm.tokenizer.chat.messages import check_variables
from ggpy_tools.batch.fields import VARIABLES, Request
from ggpy_tools.batch.job import Job
from ggpy_tools.batch.values import is_ids


class Conversation(NamedTuple):
    messages: list[Any]
    variables: dict[str, Any]


class Prompts:
    def __init__(self, job: Job, tokenizer: Callable[[], Tokenizer]) -> None:
        """Rows of token ids never ask for the tokenizer, as a model may have none."""
        self._job, self._tokenizer = job, tokenizer

    def check(self, request: Request) -> None:
        prompt = request.prompt
        if request.problem:
            raise gg.Error(request.problem)
        if type(prompt) not in (str, list) or not prompt:
            raise gg.Error(f"expected text, chat messages or token ids, got {reprlib.repr(prompt)}")

    def encode(self, request: Request, completion: Any = None) -> list[int]:
        self.check(request)
        prompt = request.prompt
        kind: type = list if is_ids(prompt) else str
        if completion is not None and type(completion) is not kind:
            wanted = "token ids" if is_ids(prompt) else "text"
            raise gg.Error(f"completion: expected {wanted}, got {reprlib.repr(completion)}")
        if chat := self.conversation(request):
            reply = str(completion or "")
            return self._tokenizer().encode_chat(chat.messages, reply, **chat.variables)
        if is_ids(prompt):
            return prompt + (completion or [])
        # A corpus may quote a control token, as `ggpy perplexity` assumes too.
        is_corpus = self._is_scored_whole(request)
        return self._tokenizer().encode(prompt + (completion or ""), parse_special=not is_corpus)

    def conversation(self, request: Request) -> Conversation | None:
        """What to put through the template, if it is to be used."""
        messages, settings = request.prompt, request.settings
        own = {name: settings[name] for name in VARIABLES if name in settings}
        documents = own.pop("documents", None)
        variables = self._job.variables | settings.get("chat_template_kwargs", {}) | own
        system = settings.get("system_prompt", self._job.system)
        if not self._uses_template(request):
            if unused := [*variables, *["system_prompt"] * (system is not None)]:
                raise gg.Error(f"{unused[0]!r} needs a chat template, and this row uses none")
            return None
        check_variables(variables)
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        template = self._tokenizer().chat_template
        if documents and template and "documents" in "".join(template.sources):  # else, data
            variables["documents"] = documents
        if self._is_scored_whole(request):
            variables.setdefault("add_generation_prompt", False)
        if isinstance(messages[0], dict) and messages[0].get("role") == "system":
            if "system_prompt" in settings and system != messages[0].get("content"):
                raise gg.Error("it has both a 'system_prompt' and a system message")
        elif system is not None:
            messages = [{"role": "system", "content": system}, *messages]
        return Conversation(messages, variables)

    def _uses_template(self, request: Request) -> bool:
        if isinstance(request.prompt, list):
            return not is_ids(request.prompt)
        is_plain = self._job.raw or self._is_scored_whole(request)
        return not is_plain and self._tokenizer().chat_template is not None

    def _is_scored_whole(self, request: Request) -> bool:
        is_split = request.completion is not None or "choices" in request.settings
        return self._job.score and not is_split
