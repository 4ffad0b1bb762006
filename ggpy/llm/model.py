"""`Model`, the public interface of a loaded model: logits, sequences and generation."""

import functools
import logging
import os
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

import ggpy as gg
from ggpy.llm.arguments import MOST_TOKENS, check_integer, check_limit, check_options, check_tokens
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.identity import Identity, identify
from ggpy.llm.engine import saving
from ggpy.llm.engine.batching import step_batch
from ggpy.llm.engine.reply import Reply, ReplySettings
from ggpy.llm.engine.runner import Runner
from ggpy.llm.engine.sequence import Sequence
from ggpy.llm.engine.sequence_data import SequenceData
from ggpy.llm.sampling.sampler import Sampler
from ggpy.llm.sampling.vocabulary import ModelVocabulary
from ggpy.llm.tokenizer.chat.messages import check_variables

_log = logging.getLogger("ggpy.generate")

Prompt = str | list[int] | list[dict[str, Any]]


class Model(ReplySettings):
    """Made by `llm.load`. Threads may share one; their steps take turns."""

    def __init__(
        self, checkpoint: Checkpoint, runner: Runner, tokenizer: str | os.PathLike[str] | None
    ) -> None:
        super().__init__(checkpoint, tokenizer)
        self.architecture = checkpoint.architecture
        self.vocabulary = runner.network.vocabulary
        self.context = runner.context
        self._runner = runner

    @functools.cached_property
    def _identity(self) -> Identity:
        return identify(self._checkpoint)

    def sequence(self, history: int = 0) -> Sequence:
        """An empty sequence, of which `rollback` can take back the last `history` tokens."""
        history = check_integer("history", history, least=0)
        return Sequence(SequenceData.empty(self._runner, history), lambda: self._identity)

    def restore(self, path: str | os.PathLike[str]) -> Sequence:
        """The sequence that `Sequence.save` wrote, with this model on any backend."""
        saved = saving.read(path, self._identity, self._runner)
        sequence = self.sequence(saved.history)
        saving.restore_into(sequence._data, saved)
        return sequence

    def logits(self, tokens: Iterable[int]) -> np.ndarray:
        """`(len(tokens), vocabulary)`, from a fresh state."""
        with self.sequence() as sequence:
            return sequence.feed(tokens, logits="all")

    def step(self, tokens: Mapping[Sequence, int | Iterable[int]]) -> dict[Sequence, np.ndarray]:
        """Feed each sequence a token or a list of them, in one batch. Returns its last logits."""
        return step_batch(self._runner, tokens)

    def plan(self, tokens: int = 1, sequences: int = 1) -> gg.Plan:
        """The plan of a step that feeds `tokens` to each sequence; of several, the last."""
        tokens = check_integer("tokens", tokens, least=1, most=MOST_TOKENS)
        sequences = check_integer("sequences", sequences, least=1)
        with self._runner.lock:
            return self._runner.plan(tokens, sequences)

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = 512,
        *,
        tools: list[dict[str, Any]] | None = None,
        documents: list[dict[str, Any]] | None = None,
        enable_thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> Iterator[str]:
        """Stream the text that follows a prompt: text, token ids, or chat messages.

        `sampling` is as for `sampler`. The other keywords are the chat template's variables.
        """
        variables = check_variables(chat_template_kwargs)
        named = {"tools": tools, "documents": documents, "enable_thinking": enable_thinking}
        variables |= {name: value for name, value in named.items() if value is not None}
        tokenizer = self.tokenizer
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            ids, before = tokenizer.encode_chat(prompt, **variables), []
        elif variables:
            raise gg.Error(f"generate: {', '.join(variables)} needs chat messages as the prompt")
        elif isinstance(prompt, str):
            ids = before = tokenizer.encode(prompt)
        else:
            ids = before = check_tokens(prompt, self.vocabulary)  # type: ignore[arg-type]
        tokens = self.generate_tokens(ids, max_tokens, **sampling)
        return tokenizer.stream(tokens, before, self.stop_texts)

    def generate_tokens(
        self, prompt: Iterable[int], max_tokens: int | None = 512, **sampling: Any
    ) -> Iterator[int]:
        """Stream token ids, until an end token, a stop text, `max_tokens` or a full context."""
        ids = check_tokens(prompt, self.vocabulary)
        sampler = self.sampler(ids, **sampling)
        if not ids:
            raise gg.Error("generate: the prompt is empty")
        self._runner.check_room(0, len(ids))
        return self._continue(ids, check_limit("max_tokens", max_tokens), sampler, Reply(self))

    def sampler(self, prompt: Iterable[int], **options: Any) -> Sampler:
        """One for a reply to this prompt. An option that is left out or None has its default."""
        check_options("generate", options, Sampler)
        given = {name: value for name, value in options.items() if value is not None}
        sampler = Sampler(self._sampled_vocabulary, **self.sampling_defaults | given)
        sampler.remember(prompt)
        return sampler

    @functools.cached_property
    def _sampled_vocabulary(self) -> ModelVocabulary:
        model = weakref.proxy(self)  # a cycle would hold the device's memory
        return ModelVocabulary(self.vocabulary, lambda: model.tokenizer, lambda: model.stop_tokens)

    def _continue(
        self, ids: list[int], max_tokens: int | None, sampler: Sampler, reply: Reply
    ) -> Iterator[int]:
        with self.sequence() as sequence:
            for token in self._choices(sequence, ids, sampler, max_tokens):
                if reply.add(token):
                    yield token
                if reply.stopped:
                    return

    def _choices(
        self, sequence: Sequence, ids: list[int], sampler: Sampler, max_tokens: int | None
    ) -> Iterator[int]:
        token = ids[-1]
        # The last token is never fed.
        end = sys.maxsize if max_tokens is None else len(ids) + max_tokens - 1
        stop = min(end, self.context or end)
        while max_tokens != 0 and len(sequence) < stop:
            token = sampler.choose(sequence.feed([token] if len(sequence) else ids))
            yield token
        if stop < end:
            _log.warning("stopped, as the context of %d tokens is full", self.context)
