"""One copy of the model, working through requests."""

import itertools
import reprlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import ggpy as gg
from ggpy import llm
from ggpy.llm.arguments import check_tokens
from ggpy.llm.sampling import Sampler
from ggpy_tools.batch.job import Job, Result, Setup
from ggpy_tools.batch.rows import Request
from ggpy_tools.perplexity.scores import predict_after

Finished = tuple[int, Result]  # with its row's line


@dataclass
class _Reply:
    request: Request
    prompt: list[int]
    sampler: Sampler
    sequence: llm.Sequence
    tokens: list[int] = field(default_factory=list)


class Replica:
    def __init__(self, job: Job, setup: Setup) -> None:
        self._job = job
        self._model = setup.load(job)
        self._parallel = setup.parallel

    def run(self, requests: Iterable[Request]) -> Iterator[Finished]:
        """A result for every request, as each finishes."""
        if self._job.score:
            for request in requests:
                yield request.line, _or_error(self._score, request)
        else:
            yield from self._generate(iter(requests))

    def _generate(self, requests: Iterator[Request]) -> Iterator[Finished]:
        """A row joins the batch as soon as another leaves it."""
        replies: list[_Reply] = []
        while True:
            joining = list(itertools.islice(requests, self._parallel - len(replies)))
            if not joining and not replies:
                return
            # All slots are taken before any feed, as a pool that grows builds its plans again.
            begun = [_or_error(self._begin, request) for request in joining]
            logits = self._model.step({reply.sequence: reply.tokens[-1] for reply in replies})
            for request, reply in zip(joining, begun):
                if isinstance(reply, dict):
                    yield request.line, reply
                else:
                    logits[reply.sequence] = reply.sequence.feed(reply.prompt)
                    replies.append(reply)
            for reply in list(replies):
                if result := _or_error(self._extend, reply, logits[reply.sequence]):
                    reply.sequence.close()
                    replies.remove(reply)
                    yield reply.request.line, result

    def _begin(self, request: Request) -> _Reply:
        prompt = self._encode(request, chat=not self._job.raw)
        self._check_length(len(prompt))
        return _Reply(request, prompt, self._job.sampler(request.line), self._model.sequence())

    def _extend(self, reply: _Reply, logits: np.ndarray) -> Result | None:
        """Choose the next token. Returns the result, if that ends the reply."""
        token = reply.sampler.choose(logits)
        if token in self._model.stop_tokens:
            return self._finish(reply, "stop")
        reply.tokens.append(token)
        if len(reply.tokens) == self._job.predict:
            return self._finish(reply, "length")
        if len(reply.sequence) == self._model.context:
            return self._finish(reply, "context")
        return None

    def _finish(self, reply: _Reply, reason: str) -> Result:
        prompt = reply.request.prompt
        if _is_ids(prompt):
            output: Result = {"output_ids": reply.tokens}
        else:
            before = [] if self._as_chat(prompt, not self._job.raw) else reply.prompt
            output = {"output": "".join(self._model.tokenizer.stream(reply.tokens, before))}
        return output | {"tokens": len(reply.tokens), "finish": reason}

    def _score(self, request: Request) -> Result:
        if request.completion is None:
            ids, first = self._encode(request, chat=False), 1
        else:
            prompt = self._encode(request, not self._job.raw)
            ids = self._encode(request, not self._job.raw, request.completion)
            # A token that spans the join belongs to the completion.
            first = next((n for n, (a, b) in enumerate(zip(prompt, ids)) if a != b), len(prompt))
        if not 0 < first < len(ids):
            raise gg.Error("there is nothing to score: a token needs another before it")
        self._check_length(len(ids) - 1)
        rows = predict_after(self._model, ids[:-1], first - 1)
        total = sum(float(row[token]) for row, token in zip(rows, ids[first:], strict=True))
        return {"logprob": total, "tokens": len(ids) - first}

    def _encode(self, request: Request, chat: bool, completion: Any = None) -> list[int]:
        prompt, model = request.prompt, self._model
        if request.problem:
            raise gg.Error(request.problem)
        if type(prompt) not in (str, list) or not prompt:
            raise gg.Error(f"expected text, chat messages or token ids, got {reprlib.repr(prompt)}")
        if _is_ids(prompt):
            more = [] if completion is None else check_tokens(completion, model.vocabulary)
            return check_tokens(prompt, model.vocabulary) + more
        if not isinstance(completion, str | None):
            raise gg.Error(f"completion: expected text, got {reprlib.repr(completion)}")
        if messages := self._as_chat(prompt, chat):
            ids = model.tokenizer.encode_chat(messages, completion or "")
        else:
            # A corpus may quote a control token, as `ggpy perplexity` assumes too.
            is_corpus = self._job.score and request.completion is None
            ids = model.tokenizer.encode(prompt + (completion or ""), parse_special=not is_corpus)
        return check_tokens(ids, model.vocabulary)

    def _as_chat(self, prompt: Any, chat: bool) -> list[Any] | None:
        """The messages to put through the template, if it is to be used."""
        if not isinstance(prompt, list):
            if not chat or self._model.tokenizer.chat_template is None:
                return None
            prompt = [{"role": "user", "content": prompt}]
        has_own = isinstance(prompt[0], dict) and prompt[0].get("role") == "system"
        if self._job.system is None or has_own:
            return prompt
        return [{"role": "system", "content": self._job.system}, *prompt]

    def _check_length(self, length: int) -> None:
        context = self._model.context
        if not length:
            raise gg.Error("the prompt has no tokens")
        if context is not None and length > context:
            raise gg.Error(f"its {length} tokens do not fit in the context of {context}; see -c")


def _is_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and type(prompt[0]) is int


def _or_error(work: Callable[..., Any], *arguments: Any) -> Any:
    """A row's own fault becomes its result. One of the device or the model's files ends the job."""
    try:
        return work(*arguments)
    except (gg.BackendError, gg.FileError):
        raise
    except gg.Error as error:
        return {"error": str(error)}
