"""`EmbeddingModel`: what `llm.load` gives for an embedding model or a cross-encoder."""

import dataclasses
import functools
import itertools
import os
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

import ggpy as gg
from ggpy.llm.arguments import check_integer, check_tokens
from ggpy.llm.cache.pools import pages_for
from ggpy.llm.checkpoint import pooling
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.identity import mapped_files
from ggpy.llm.engine.reply import ReplySettings
from ggpy.llm.layers.network import Network
from ggpy.llm.layers.whole_texts import Text, WholeTexts, inputs_of
from ggpy.llm.model import Model
from ggpy.system.mapped import unchanged

_USUAL_LENGTH = 8192  # a text is one step, whose memory is planned for the longest
_STEP_TOKENS, STEP_TEXTS = 2048, 256


class EmbeddingModel(Model):
    """It has one plan, for any number of texts of any lengths, and no engine."""

    context: int

    def __init__(
        self,
        checkpoint: Checkpoint,
        network: Network,
        context: int | None,
        tokenizer: str | os.PathLike[str] | None,
        options: dict[str, Any],
    ) -> None:
        ReplySettings.__init__(self, checkpoint, tokenizer)
        settings = checkpoint.settings
        settings.allow_only(pooling.TYPE, *pooling.BY_NAME.values(), pooling.RANK)
        assert network.hidden
        self.architecture, self.vocabulary = checkpoint.architecture, network.vocabulary
        usual = min(network.context or _USUAL_LENGTH, _USUAL_LENGTH)
        self.context = context or min(settings.size(pooling.MOST_TOKENS, usual), usual)
        self._pooling = settings.get(pooling.TYPE, int)
        self.is_cross_encoder = self._pooling == pooling.RANK
        self._step_tokens = max(self.context, _STEP_TOKENS)
        self._files, self._options = mapped_files(checkpoint), options
        (self._output,) = dataclasses.replace(network, head=network.hidden).outputs(
            WholeTexts(STEP_TEXTS, self._step_tokens),
            "all" if self._pooling == pooling.MEAN else "last",
        )
        self.width = int(self._output.shape[-1])

    @property
    def usual_parallel(self) -> int:
        return STEP_TEXTS

    def _refuse(self) -> NoReturn:
        kind, method = "an embedding model", "embed"
        if self.is_cross_encoder:
            kind, method = "a cross-encoder", "rerank"
        raise gg.Error(f"{self._checkpoint.path}: this is {kind}, which has only model.{method}")

    _runner = _loop = property(_refuse)

    @functools.cached_property
    def _plan(self) -> gg.Plan:
        with unchanged(self._files):
            return gg.compile([self._output], **self._options)

    def plan(self, tokens: int = 1, sequences: int = 1) -> gg.Plan:
        pages = pages_for(check_integer("tokens", tokens, least=1, most=self.context))
        named = {"texts": sequences, "tokens": tokens * sequences, "table_width": pages}
        return self._plan.at(**named, pages=pages * sequences)

    def embed(
        self, texts: Iterable[str], *, truncate: bool = False, normalize: bool | None = None
    ) -> np.ndarray:
        if self.is_cross_encoder:
            self._refuse()
        rows = self._run(list(self.encode_texts(_listed("embed", texts), truncate)))
        return self.normalized(rows, normalize)

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> np.ndarray:
        if not self.is_cross_encoder:
            self._refuse()
        scores = self._run(list(self.encode_pairs(query, _listed("rerank", documents), truncate)))
        return scores[:, 0] if self.width == 1 else scores

    def encode_texts(
        self, texts: Iterable[str | list[int]], truncate: bool = False
    ) -> Iterator[Text]:
        """What `embed` runs. A list of ids is taken as it is, and never cut."""
        (start, end), prompt = self._marks, self._checkpoint.settings.get(pooling.PROMPT, str, "")
        room = self._room(len(start + end))
        for index, text in enumerate(texts):
            who = f"embed: text {index}"
            if isinstance(text, str):
                own = self._tokens(prompt + text)
                self._check_length(who, len(start + own + end), truncate)
                tokens = start + own[:room] + end
            else:
                self._check_length(who, len(text), truncate=False)
                tokens = check_tokens(text, self.vocabulary)
            if not tokens:
                raise gg.Error(f"{who} has no tokens")
            yield tokens, len(tokens)

    def encode_pairs(
        self, query: str, documents: Iterable[str], truncate: bool = False
    ) -> Iterator[Text]:
        """What `rerank` runs."""
        start, end = self._marks
        asked, marks = self._tokens(query), len(start + end + end)
        for index, document in enumerate(documents):
            own = self._tokens(document)
            who = f"rerank: document {index} with the query"
            self._check_length(who, len(asked + own) + marks, truncate)
            of_query, of_document = _shares(len(asked), len(own), self._room(marks))
            first = start + asked[:of_query] + end
            yield first + own[:of_document] + end, len(first)

    def normalized(self, rows: np.ndarray, normalize: bool | None = None) -> np.ndarray:
        """The rows, scaled in place if `normalize` says so, or by default the model's files."""
        if normalize is None:
            normalize = self._checkpoint.settings.get(pooling.NORMALIZE, bool, True)
        if normalize:
            rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        return rows

    def _tokens(self, text: str) -> list[int]:
        lowers = self._lowers and isinstance(text, str)
        return self.tokenizer.encode(
            "".join(map(str.lower, text)) if lowers else text, add_special=False
        )

    @functools.cached_property
    def _lowers(self) -> bool:
        """A tokenizer that does so itself spares the names of its special tokens."""
        is_asked = self._checkpoint.settings.get(pooling.LOWERCASE, bool, False)
        return is_asked and self.tokenizer.encode("A") != self.tokenizer.encode("a")

    @functools.cached_property
    def _marks(self) -> tuple[list[int], list[int]]:
        """The tokens before and after every text, such as [CLS] and [SEP]."""
        marked, plain = (self.tokenizer.encode("a", add_special=x) for x in (True, False))
        at = marked.index(plain[0])
        return marked[:at], marked[at + len(plain) :]

    def _room(self, marks: int) -> int:
        if self.context <= marks:
            raise gg.Error(f"context: {self.context} tokens leave no room for a text")
        return self.context - marks

    def _check_length(self, who: str, length: int, truncate: bool) -> None:
        if length > self.context and not truncate:
            raise gg.Error(
                f"{who} has {length} tokens, and the context is {self.context}; "
                "split it, or pass truncate=True"
            )

    def _run(self, texts: list[Text]) -> np.ndarray:
        empty = np.empty((0, self.width), np.float32)
        return np.concatenate([empty, *map(self.run_step, self.steps(texts))])

    def run_step(self, texts: list[Text]) -> np.ndarray:
        """The pooled row of each text in one of the `steps`."""
        inputs = inputs_of(texts)
        starts, ends = inputs["offsets"][:-1], inputs["offsets"][1:]
        inputs["logit_rows"] = ends - 1 if self._pooling == pooling.LAST else starts
        with unchanged(self._files):
            (out,) = self._plan.run({name: inputs[name] for name in self._plan.inputs})
        if self._pooling == pooling.MEAN:
            return np.stack([out[0, start:end].mean(0) for start, end in zip(starts, ends)])
        return out

    def steps(self, texts: list[Text]) -> Iterator[list[Text]]:
        """The texts in order, in groups that each fit one run of the plan."""
        start = 0
        while window := texts[start : start + STEP_TEXTS]:
            totals = itertools.accumulate(len(tokens) for tokens, _ in window)
            count = sum(total <= self._step_tokens for total in totals)
            yield window[:count]
            start += count


def _listed(who: str, texts: Any) -> list[str]:
    listed: list[Any] = (
        list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [None]
    )
    if not all(isinstance(text, str) for text in listed):
        raise gg.Error(f"{who}: expected a list of texts, got {reprlib.repr(texts)}")
    return listed


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text of a pair may keep. The longer gives way, down to half the room."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
