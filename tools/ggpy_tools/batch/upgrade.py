"""Resumes progress of versions 1 and 2, and finds the rows whose results would differ today."""

import functools
import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ggpy as gg
from ggpy.llm.tokenizer.readers import search, tokenizer_json
from ggpy.llm.tokenizer.runtime.library import Compiled
from ggpy.llm.tokenizer.vocabulary import Vocabulary
from ggpy_tools.batch.fields import Request
from ggpy_tools.batch.identity import AnotherJobError, ModelFiles, check_same
from ggpy_tools.batch.job import Job, Result, sampling_flags
from ggpy_tools.batch.journal import Journal
from ggpy_tools.batch.prompts import Conversation, Prompts
from ggpy_tools.batch.rows import Rows
from ggpy_tools.batch.values import is_ids

# What version 1 stored for a flag that was not given, whatever the model's files said.
_DEFAULTS = {"--temp": 0.8, "--top-k": 40, "--top-p": 0.95, "--min-p": 0.05}
# Earlier versions left these off, whatever the model's files said.
_UNUSED = {"--typical": 1.0, "--presence-penalty": 0.0, "--frequency-penalty": 0.0}
# The flags that earlier progress may lack, each with the value that asks for nothing.
_ADDED_FLAGS: dict[str, Any] = {
    **_UNUSED,
    **dict.fromkeys(["--logit-bias", "--grammar", "--json-schema", "--regex"]),
    **dict.fromkeys(["--cache-type-k", "--logprobs"]),
    "--reverse-prompt": [],
    "--n-cmpl": 1,
}
# Likewise, a row's settings that version 2 did not read.
_ADDED_SETTINGS = {
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "top_logprobs"], 0),
    **dict.fromkeys(["logit_bias", "grammar", "json_schema", "regex", "choices", "logprobs"]),
    **dict.fromkeys(["typical_p", "n"], 1),
}
_BLANK_LINE = re.compile(r"(^|\n)\s*\n|\n$")  # in a message, it could end the turn early


class Upgrade:
    def __init__(self, rows: Rows, files: ModelFiles, job: Job, given: dict[str, Any]) -> None:
        """`given` holds the sampling flags of the command line."""
        self._rows, self._files, self._job = rows, files, job
        self._given = sampling_flags(given)
        self._prompts = Prompts(job, lambda: files.tokenizer)

    def changed_lines(
        self, version: int, stored: dict[str, Any], ours: dict[str, Any], journal: Journal
    ) -> Iterable[int]:
        stored = {x: value for x, value in _ADDED_FLAGS.items() if x in ours} | stored
        since = self._since_version_1 if version == 1 else self._since_version_2
        lines = list(since(stored, ours | _UNUSED | self._given, journal))
        all_changed = any(ours.get(flag, off) != off for flag, off in _UNUSED.items())
        return [line for line, _ in journal] if all_changed else lines

    def _since_version_2(
        self, stored: dict[str, Any], ours: dict[str, Any], journal: Journal
    ) -> Iterator[int]:
        digest = hashlib.sha256()
        for request, _ in self._rows.requests():
            read = {x: value for x, value in request.settings.items() if x not in _ADDED_SETTINGS}
            digest.update(json.dumps((*request[:3], read), default=str).encode())
            if (request.problem or _asks_for_more(request)) and request.line in journal:
                yield request.line
        check_same(stored, ours | {"input": digest.hexdigest()})

    def _since_version_1(
        self, stored: dict[str, Any], ours: dict[str, Any], journal: Journal
    ) -> Iterator[int]:
        self._check_same_job(stored, ours)
        all_changed = not self._job.score and self._sampling_changed(stored, ours)
        text_changed = self._tokenizer_changed(stored["tokenizer"], ours["tokenizer"])
        records = self._rows.records()
        for line, result in journal:
            row = next((row for at, row in records if at == line), "it is gone")
            request = self._rows.request(line, row)
            if (
                all_changed
                or "error" in result
                or request.problem
                or request.settings
                or (request.prompt, request.completion) != self._asked(row)
                or (text_changed and not is_ids(request.prompt))
                or self._reads_otherwise(request, result)
            ):
                yield line

    def _check_same_job(self, stored: dict[str, Any], ours: dict[str, Any]) -> None:
        digest = hashlib.sha256()
        for line, row in self._rows.records():
            digest.update(json.dumps((line, *self._asked(row)), default=str).encode())
        then = ours | _DEFAULTS | self._given | {"input": digest.hexdigest()}
        unused = (*_DEFAULTS, "--n-predict", "--seed") if self._job.score else ()
        check_same({x: stored[x] for x in stored if x not in (*unused, "tokenizer")}, then)
        # More of a tokenizer's files is read now, so only its tokens tell whether it is another.
        # The files beside a vocabulary in a text file may even name more tokens.
        is_same = stored["tokenizer"].get("tokens") in (None, ours["tokenizer"].get("tokens"))
        if not is_same:
            found = search.find(self._files.checkpoint, self._job.tokenizer)
            if not isinstance(found, Vocabulary) or found.path.suffix.lower() != ".txt":
                raise AnotherJobError("another tokenizer")

    def _asked(self, row: dict[str, Any] | str) -> tuple[Any, Any]:
        """The prompt and the completion, as version 1 found them."""
        if not isinstance(row, str):
            for name in self._rows.fields.prompts:
                if row.get(name) is not None:
                    return row[name], row.get("completion")
        return None, None

    def _sampling_changed(self, stored: dict[str, Any], ours: dict[str, Any]) -> bool:
        flags = ["--temp"] if stored["--temp"] == 0 else _DEFAULTS
        return ours["--repeat-penalty"] != 1 or any(stored[x] != ours[x] for x in flags)

    def _tokenizer_changed(self, stored: dict[str, str], ours: dict[str, str]) -> bool:
        if not stored or any(ours.get(name, digest) != digest for name, digest in stored.items()):
            return True
        return self._files.checkpoint.settings.values.get("tokenizer.ggml.pre") == "pixtral"

    def _reads_otherwise(self, request: Request, result: Result) -> bool:
        """Whether the prompt has other tokens now, or the reply another end."""
        stop_texts = () if self._job.score else self._files.stop_texts
        try:
            chat = self._prompts.conversation(request)
            if is_ids(request.prompt):
                ids = result.get("output_ids", [])
                text = self._files.tokenizer.decode(ids) if stop_texts else ""
                ends = self._files.stop_tokens.intersection(ids)
                return bool(ends) or any(stop in text for stop in stop_texts)
            if any(stop in result.get("output", "") for stop in stop_texts):
                return True
            now = self._prompts.encode(request, request.completion)
            completion = request.completion or ""
            if chat:
                text = self._files.tokenizer.render_chat(chat.messages) + completion
                return self._chat_changed(chat, completion) or now != self._old_ids(text, False)
            is_corpus = self._job.score and request.completion is None
            return now != self._old_ids(request.prompt + completion, True, not is_corpus)
        except (gg.Error, TypeError):  # it is a bad row now
            return True

    def _chat_changed(self, chat: Conversation, completion: str) -> bool:
        """Whether the template is given something else now."""
        tokenizer = self._files.tokenizer
        sources = tokenizer.chat_template.sources if tokenizer.chat_template else []
        texts = [completion, *(x.get("content") for x in chat.messages)]
        return (
            any(x.keys() != {"role", "content"} for x in chat.messages)
            or not all(isinstance(x, str) for x in texts)
            or bool(tokenizer.stop_texts and any(map(_BLANK_LINE.search, texts)))
            or "documents" in "".join(sources)  # it was undefined, and is now None
        )

    def _old_ids(
        self, text: str, add_special: bool, parse_special: bool = True
    ) -> list[int] | None:
        """The tokens that version 1 gave a text, or None if that cannot be told."""
        if bare := self._bare_tokenizer:
            return bare.encode(text, add_special, parse_special)
        tokenizer = self._files.tokenizer
        starts = tokenizer.encode(text[:100], False, parse_special)[:1] == [tokenizer.start_token]
        if (add_special and starts) or not unicodedata.is_normalized("NFC", text):
            return None
        return tokenizer.encode(text, add_special, parse_special)

    @functools.cached_property
    def _bare_tokenizer(self) -> Compiled | None:
        """The model's tokenizer.json if it has one, without what the files beside it add."""
        found = search.find(self._files.checkpoint, self._job.tokenizer)
        if not isinstance(found, Path):
            return None
        return Compiled(found, tokenizer_json.checked_text(found))


def _asks_for_more(request: Request) -> bool:
    settings = request.settings
    return any(
        settings[x] != nothing and settings[x] is not False
        for x, nothing in _ADDED_SETTINGS.items()
        if x in settings
    )
