"""One replica of the model, which runs requests with continuous batching."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import ggpy as gg
from ggpy import llm
from ggpy.llm.arguments import check_tokens
from ggpy.llm.engine.reply import Reply
from ggpy.llm.sampling.sampler import Sampler
from ggpy_tools.batch.fields import SAMPLING, Request
from ggpy_tools.batch.identity import ModelFiles
from ggpy_tools.batch.job import Job, Result, Setup
from ggpy_tools.batch.prompts import Prompts, is_ids
from ggpy_tools.perplexity.scores import predict_after
from ggpy_tools.settings import backends

Finished = tuple[int, Result]  # with its row's line


@dataclass
class _Running:
    request: Request
    prompt: list[int]
    sampler: Sampler
    reply: Reply
    sequence: llm.Sequence


class Replica:
    def __init__(
        self, job: Job, setup: Setup, identity: dict[str, Any], is_remote: bool = False
    ) -> None:
        self._job = job
        self._model = model = llm.load(
            setup.source,
            backends(setup.backend),
            context=job.context or None,
            sequences=setup.parallel,
            kv_dtype=job.cache_type and job.cache_type.value,
            tokenizer=job.tokenizer,
            fuse=not setup.no_fuse,
            precision=job.precision.value,
            threads=setup.threads,
        )
        self._parallel = setup.parallel
        self._prompts = Prompts(job, lambda: model.tokenizer)
        # A worker may start hours into a job, or on a node that has other files under the name.
        ModelFiles(setup.source, job.tokenizer, whole=is_remote).check_is(identity)

    def run(self, requests: Iterable[Request]) -> Iterator[Finished]:
        """A result for every request, as each finishes."""
        if self._job.score:
            for request in requests:
                yield request.line, _or_error(self._score, request)
        else:
            yield from self._generate(iter(requests))

    def _generate(self, requests: Iterator[Request]) -> Iterator[Finished]:
        """A row joins the batch as soon as another leaves it."""
        running: list[_Running] = []
        while True:
            joining = list(itertools.islice(requests, self._parallel - len(running)))
            if not joining and not running:
                return
            tokens = {row.sequence: row.reply.tokens[-1:] for row in running}
            for request in joining:
                if isinstance(row := _or_error(self._begin, request), dict):
                    yield request.line, row
                else:
                    tokens[row.sequence] = row.prompt
                    running.append(row)
            logits = self._step(tokens)
            for row in list(running):
                result = logits[row.sequence]
                if isinstance(result, dict) or (result := _or_error(self._extend, row, result)):
                    row.sequence.close()
                    running.remove(row)
                    yield row.request.line, result

    def _step(self, tokens: dict[llm.Sequence, list[int]]) -> dict[llm.Sequence, Any]:
        """Each row's logits, or its error. One row's fault fails a step, which changes nothing."""
        if "error" not in (logits := _or_error(self._model.step, tokens)):
            return logits
        return {sequence: _or_error(sequence.feed, ids) for sequence, ids in tokens.items()}

    def _begin(self, request: Request) -> _Running:
        prompt = self._checked(self._prompts.encode(request))
        self._check_length(len(prompt))
        own = {name: request.settings[name] for name in SAMPLING if name in request.settings}
        # Each row draws its own numbers, whichever worker takes it and whenever.
        seed = None if self._job.seed == -1 else self._job.seed << 64 | request.line
        options: dict[str, Any] = self._job.sampling | {"seed": seed} | own
        sampler = Sampler(**options)
        sampler.remember(prompt)
        stop = request.settings.get("stop", ())
        if stop and is_ids(request.prompt):
            raise gg.Error("'stop' needs a prompt of text, and this one is token ids")
        reply = Reply(self._model, [] if self._prompts.conversation(request) else prompt, stop)
        return _Running(request, prompt, sampler, reply, self._model.sequence())

    def _extend(self, row: _Running, logits: np.ndarray) -> Result | None:
        """Choose the next token. Returns the result, if that ends the reply."""
        reply = row.reply
        reply.add(row.sampler.choose(logits))
        if reply.stopped:
            reason = "stop"
        elif len(reply.tokens) == row.request.settings.get("max_tokens", self._job.predict):
            reason = "length"
        elif len(row.sequence) == self._model.context:
            reason = "context"
        else:
            return None
        is_text = not is_ids(row.request.prompt)
        output: Result = {"output": reply.text()} if is_text else {"output_ids": reply.tokens}
        return output | {"tokens": len(reply.tokens), "finish": reason}

    def _score(self, request: Request) -> Result:
        ids, first = self._checked(self._prompts.encode(request)), 1
        if request.completion is not None:
            prompt, ids = ids, self._checked(self._prompts.encode(request, request.completion))
            # A token that spans the join belongs to the completion.
            first = next((n for n, (a, b) in enumerate(zip(prompt, ids)) if a != b), len(prompt))
        if not 0 < first < len(ids):
            raise gg.Error("there is nothing to score: a token needs another before it")
        self._check_length(len(ids) - 1)
        rows = predict_after(self._model, ids[:-1], first - 1)
        total = sum(float(row[token]) for row, token in zip(rows, ids[first:], strict=True))
        return {"logprob": total, "tokens": len(ids) - first}

    def _checked(self, ids: list[int]) -> list[int]:
        return check_tokens(ids, self._model.vocabulary)

    def _check_length(self, length: int) -> None:
        context = self._model.context
        if not length:
            raise gg.Error("the prompt has no tokens")
        if context is not None and length > context:
            raise gg.Error(f"its {length} tokens do not fit in the context of {context}; see -c")


def _or_error(work: Callable[..., Any], *arguments: Any) -> Any:
    """A row's own fault becomes its result. One of the device or the model's files ends the job."""
    try:
        return work(*arguments)
    except (gg.BackendError, gg.FileError):
        raise
    except gg.Error as error:
        return {"error": str(error)}
