"""`Model`, the public interface of a loaded model: logits, sequences and generation."""

import functools
import logging
import os
import reprlib
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

import ggpy as gg
from ggpy.llm.arguments import (
    MOST_TOKENS,
    check_integer,
    check_limit,
    check_options,
    check_tokens,
    keywords,
)
from ggpy.llm.chat import formats
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.identity import Identity, identify
from ggpy.llm.engine import saving
from ggpy.llm.engine.batching import step_batch
from ggpy.llm.engine.reply import Reply, ReplySettings, check_stops
from ggpy.llm.engine.runner import Runner
from ggpy.llm.engine.sequence import Sequence
from ggpy.llm.engine.sequence_data import SequenceData
from ggpy.llm.prompts import TEMPLATE_OPTIONS, Encoded, Prompt, encode, refuse_huge, take_variables
from ggpy.llm.sampling.sampler import MOST_LOGPROBS, Sampler
from ggpy.llm.sampling.vocabulary import ModelVocabulary
from ggpy.llm.scheduler.completion import Completion, in_order
from ggpy.llm.scheduler.loop import AnyRequest, Loop
from ggpy.llm.scheduler.request import Generation, Scoring

if TYPE_CHECKING:
    from ggpy.llm.chat.parser import Reader
    from ggpy.llm.chat.turn import Turn

_log = logging.getLogger("ggpy.generate")

MOST_SAMPLES = 1024
_GPU_BATCH, _HOST_BATCH = 256, 32
_SEED_BITS = 192  # those of a seed that a sample's number leaves alone


class Model(ReplySettings):
    """Made by `llm.load`. Threads may share one, and their replies share its steps."""

    def __init__(
        self, checkpoint: Checkpoint, runner: Runner, tokenizer: str | os.PathLike[str] | None
    ) -> None:
        super().__init__(checkpoint, tokenizer)
        self.architecture = checkpoint.architecture
        self.vocabulary = runner.network.vocabulary
        self.context = runner.context
        self._runner = runner
        self._loop = Loop(runner)

    @functools.cached_property
    def _identity(self) -> Identity:
        return identify(self._checkpoint)

    @property
    def usual_parallel(self) -> int:
        """How many replies are written at once, unless a caller says."""
        return _GPU_BATCH if self._runner.uses_a_gpu else _HOST_BATCH

    @functools.cached_property
    def has_reasoning(self) -> bool:
        """Whether its chat template knows of reasoning."""
        return formats.reasoning_of(formats.source_of(self.tokenizer)) is not None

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

    def embed(
        self, texts: Iterable[str], *, truncate: bool = False, normalize: bool | None = None
    ) -> np.ndarray:
        """`(len(texts), width)`. Without `truncate`, a text beyond the context is an error.

        The rows have length 1 if `normalize` says so, or by default if the model's files do.
        """
        raise gg.Error(
            "embed: this model's files name no pooling, so it writes text; "
            'to embed with it, load it with pooling="mean" or "last"'
        )

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> np.ndarray:
        """A cross-encoder's score for each document, in their order. Higher is more relevant."""
        raise gg.Error("rerank: this model writes text, and is no cross-encoder")

    def generate(
        self, prompt: Prompt, max_tokens: int | None = 512, **sampling: Any
    ) -> Iterator[str]:
        """Stream the text that follows a prompt: text, token ids, or chat messages.

        The keywords are those of `sampler`, `stop`, `cache_salt`, and for the chat template
        `tools`, `documents`, `enable_thinking` and `chat_template_kwargs`.
        """
        request = self.request(prompt, max_tokens, **sampling)
        return request.reply.texts(self.stream(request))

    def generate_tokens(
        self, prompt: Iterable[int], max_tokens: int | None = 512, **sampling: Any
    ) -> Iterator[int]:
        """Stream token ids, until an end token, a stop text, `max_tokens` or a full context."""
        ids = check_tokens(prompt, self.vocabulary)
        return self.stream(self.request(ids, max_tokens, **sampling))

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int | None = 512,
        *,
        n: int = 1,
        parallel: int | None = None,
        **options: Any,
    ) -> Iterator[Completion]:
        """`n` replies to each prompt, in order, of which `parallel` are written at once.

        The options are those of `generate`. Every prompt is checked before any runs.
        """
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise gg.Error(
                f"generate_batch: expected a list of prompts, got {reprlib.repr(prompts)}"
            )
        n = check_integer("n", n, least=1, most=MOST_SAMPLES)
        parallel = self.usual_parallel if parallel is None else parallel
        parallel = check_integer("parallel", parallel, least=1)
        options["stop"] = check_stops(options.get("stop"))  # an iterator can be read only once
        self.request([0], max_tokens, **{x: options[x] for x in options.keys() - TEMPLATE_OPTIONS})
        requests = []
        for index, prompt in enumerate(prompts):
            try:
                requests += self.samples(prompt, n, max_tokens, **options)
            except gg.Error as error:
                raise type(error)(f"prompt {index}: {error}") from None
        return in_order(requests, self.run(requests, parallel), n)

    def request(self, prompt: Prompt, max_tokens: int | None = 512, **options: Any) -> Generation:
        """What `generate` would run, for `run`."""
        return self.samples(prompt, 1, max_tokens, **options)[0]

    def samples(
        self, prompt: Prompt, count: int, max_tokens: int | None = 512, **options: Any
    ) -> list[Generation]:
        """So many requests that share one prefill. The first has the given seed."""
        variables = take_variables(options)
        check_options("generate", options, Sampler, Model._requests)
        return self._requests(self._encode(prompt, variables), count, max_tokens, **options)

    def chat(
        self, messages: list[dict[str, Any]], max_tokens: int | None = 512, **options: Any
    ) -> dict[str, Any]:
        """The assistant's next message, with its `reasoning_content` and `tool_calls` apart.

        It takes the keywords of `generate`, and `tool_choice`, `allowed_tools`,
        `parallel_tool_calls`, `reasoning_effort`, `reasoning_budget` and `prefill`.
        """
        ((request, reader),) = self.replies(messages, 1, max_tokens, **options)
        reader.read(self.stream(request), is_last=True)
        return reader.message()

    def replies(
        self, messages: list[dict[str, Any]], count: int, max_tokens: int | None, **options: Any
    ) -> list[tuple[Generation, "Reader"]]:
        """So many of the requests that `chat` would run, each with the reader of its tokens."""
        turn, encoded = self.encode_turn(messages, options)
        options = turn.constrain(encoded.ids, options)
        if turn.has_free_text:
            options["stop"] = [*check_stops(options.get("stop")), *self.stop_texts]
        requests = self._requests(encoded, count, max_tokens, **options)
        for request in requests:
            turn.limit_reasoning(request.sampler, self._sampled_vocabulary)
        return [(x, turn.reader(x.reply)) for x in requests]

    def encode_turn(
        self, messages: list[dict[str, Any]], options: dict[str, Any]
    ) -> tuple["Turn", Encoded]:
        """The prompt of `chat`. It removes the options that it uses."""
        from ggpy.llm.chat.turn import Turn  # `generate` starts sooner without it

        variables = take_variables(options)
        check_options("chat", options, Sampler, Model._requests, Turn)
        own = {x: options.pop(x) for x in keywords(Turn) if x in options}
        turn = Turn(self.tokenizer, messages, variables, **own)
        try:
            return turn, self._encode(turn.messages, turn.variables, turn.prefill)
        except gg.Error:
            if not turn.demote_system():  # agents send them, and many templates refuse them
                raise
        return turn, self._encode(turn.messages, turn.variables, turn.prefill)

    def _encode(self, prompt: Prompt, variables: dict[str, Any], prefill: str = "") -> Encoded:
        wants_branches = (
            self._runner.cache.needs_checkpoints and self._runner.cache.prefix_bytes > 0
        )
        if self.context:
            refuse_huge(self, prompt, variables, self.context)
        return encode(self, self.vocabulary, prompt, variables, wants_branches, prefill)

    def _requests(
        self,
        encoded: Encoded,
        count: int,
        max_tokens: int | None,
        stop: str | Iterable[str] | None = None,
        cache_salt: str | None = None,
        **options: Any,
    ) -> list[Generation]:
        runner, (ids, before, branches) = self._runner, encoded
        seed, stop = check_limit("seed", options.pop("seed", None)), check_stops(stop)
        max_tokens, requests = check_limit("max_tokens", max_tokens), list[Generation]()
        if not ids:
            raise gg.Error("generate: the prompt is empty")
        runner.check_room(0, len(ids))
        for sample in range(count):
            own_seed = seed if seed is None or not sample else sample << _SEED_BITS ^ seed
            sampler = self.sampler(ids, seed=own_seed, **options)
            reply = Reply(self, before, stop, sampler.is_constrained)
            requests.append(Generation(ids, sampler, reply, max_tokens, self.context, branches))
            requests[-1].share_prompt_with(requests[0])
            requests[-1].use_salt(cache_salt)
        return requests

    def scoring(
        self,
        tokens: Iterable[int],
        first: int = 1,
        *,
        logprobs: int = 0,
        cache_salt: str | None = None,
    ) -> Scoring:
        """A request for the log-probability of each token from `first` on, for `run`."""
        ids = check_tokens(tokens, self.vocabulary)
        if not 0 < first < len(ids):
            raise gg.Error("there is nothing to score: a token needs another before it")
        self._runner.check_room(0, len(ids) - 1)
        request = Scoring(ids, first, check_integer("logprobs", logprobs, 0, MOST_LOGPROBS))
        request.use_salt(cache_salt)
        return request

    def run(
        self, requests: Iterable[AnyRequest], parallel: int
    ) -> Generator[AnyRequest, None, None]:
        """Each request as it ends, or fails. They are taken as there is room among `parallel`."""
        return self._loop.run(requests, check_integer("parallel", parallel, least=1))

    def submit(self, requests: list[AnyRequest]) -> None:
        """Start these without waiting. They get on as `advance` is called."""
        self._loop.submit(requests)

    def advance(self) -> bool:
        """Run one step of whatever is under way. Returns whether more are needed."""
        return self._loop.advance()

    def prepare(self, request: Generation) -> None:
        """Build the plans of its first step now, so that it can be timed without them."""
        self._loop.prepare(request)

    def stream(self, request: Generation) -> Iterator[int]:
        """Run one request, and yield its tokens as they come."""
        yield from self._loop.stream(request)
        if request.finish_reason == "context":
            _log.warning("stopped, as the context of %d tokens is full", self.context)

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
