"""OpenAI's /v1/completions."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field

from ggpy.llm.sampling.picking import Choice
from ggpy.llm.scheduler.request import Generation, Request
from ggpy_tools.server import bodies
from ggpy_tools.server.answers import Event
from ggpy_tools.server.apis import openai
from ggpy_tools.server.bodies import Object
from ggpy_tools.server.engine import Engine, Update
from ggpy_tools.server.errors import refusal
from ggpy_tools.server.settings import MOST_REPLIES

_KIND = "text_completion"
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class CompletionBody(openai.Labelled):
    ONLY: ClassVar = {"suffix": ("",)}

    prompt: str | list[Any]
    max_tokens: bodies.Length = 16
    n: bodies.Count = 1
    best_of: int | None = None
    stop: bodies.Stop | bodies.Stops = Field([])
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    response_format: Object | None = None
    stream_options: openai.StreamOptions = openai.StreamOptions()


def prompts_of(given: str | list[Any], where: str, most: int) -> list[str | list[int]]:
    """A text or a list of ids, or a list of either."""
    prompts = [given] if isinstance(given, str) or not given or type(given[0]) is int else given
    if len(prompts) > most:
        raise refusal(where, f"expected at most {most} in one request")
    for each in prompts:
        if not isinstance(each, str | list):
            raise refusal(where, "expected text or token ids, or a list of either")
        if isinstance(each, list) and any(type(x) is not int for x in each):
            raise refusal(where, "expected integers as token ids")
    return prompts


class _Text:
    """One choice. Its tokens wait for the scores of the prompt that it echoes."""

    def __init__(self, request: Generation, prompt: str, echo: bool) -> None:
        self.request, self.stream = request, request.reply.text_stream()
        self.echo = prompt if echo else None
        self.scoring: Request | None = None
        self.is_scored, self.has_ended = True, False
        self.sent = self.known = 0
        self.offset = 0 if echo else len(prompt)
        self.parts: list[Object] = []


class CompletionWriter(openai.Completing):
    def __init__(
        self, engine: Engine, spelling: openai.Spelling, body: CompletionBody, salt: str
    ) -> None:
        model, prompts = engine.model, prompts_of(body.prompt, "prompt", MOST_REPLIES)
        if body.best_of not in (None, body.n):
            raise refusal("best_of", "this server supports it only where it equals n")
        if len(prompts) * body.n > MOST_REPLIES:
            raise refusal("n", f"the prompts times n may be at most {MOST_REPLIES}")
        options = body.options(
            engine.settings,
            salt,
            stop=[x for x in ([body.stop] if isinstance(body.stop, str) else body.stop) if x],
            logprobs=body.logprobs,
            json_schema=bodies.schema_of(body.response_format, "response_format"),
        )
        most = bodies.most_tokens(engine.settings, body.max_tokens)
        self._spelling, self._top = spelling, body.logprobs
        self._texts: list[_Text] = []
        self._owners: list[list[_Text]] = []  # those that each request serves
        self.requests = requests = list[Request]()
        for prompt in prompts:
            samples = model.samples(prompt, body.n, most, **options)
            ids = samples[0].tokens
            if not isinstance(prompt, str):
                is_needed = body.echo or body.logprobs is not None
                prompt = model.tokenizer.decode(ids) if is_needed else ""
            texts = [_Text(x, prompt, body.echo) for x in samples]
            if body.echo and body.logprobs is not None and len(ids) > 1:
                scoring = model.scoring(
                    ids, logprobs=body.logprobs, cache_salt=options["cache_salt"]
                )
                requests.append(scoring)
                self._owners.append(texts)
                for text in texts:
                    text.scoring, text.is_scored = scoring, False
            requests += samples
            self._texts += texts
            self._owners += [[x] for x in texts]
        replies = [x.request for x in self._texts]
        super().__init__(engine, "cmpl-", replies, body.n, body.stream_options)

    def add(self, update: Update) -> Iterable[Event]:
        for text in self._owners[update.at]:
            if self.requests[update.at] is text.request:
                text.known, text.has_ended = update.end, update.is_last
            else:
                text.is_scored = update.is_last
            if text.is_scored and (part := self._next_part(text)):
                text.parts.append(part)
                yield self.body(_KIND, [part])

    def closing(self) -> Iterable[Event]:
        return self.last_chunks(_KIND)

    def whole(self) -> Object:
        choices = []
        for parts in (x.parts for x in self._texts):
            choices.append(parts[-1] | {"text": "".join(x["text"] for x in parts)})
            if self._top is not None:
                columns = {x: [y for part in parts for y in part["logprobs"][x]] for x in _COLUMNS}
                choices[-1]["logprobs"] = columns
        return self.body(_KIND, choices, True)

    def _next_part(self, text: _Text) -> Object | None:
        request, new = text.request, slice(text.sent, text.known)
        pieces, choices = (
            [text.stream.add(x) for x in request.reply.tokens[new]],
            request.choices[new],
        )
        if text.echo is not None:
            pieces.insert(0, text.echo)
            choices = [
                Choice(request.tokens[0]),
                *(text.scoring.choices if text.scoring else ()),
                *choices,
            ]
        text.sent, text.echo = text.known, None
        if text.has_ended:
            pieces.append(text.stream.finish())
            if request.end_choice:  # scorers cut off as many entries as they asked for
                choices.append(request.end_choice)
        logprobs = None if self._top is None else self._logprobs(text, choices, self._top)
        if not (any(pieces) or text.has_ended or (logprobs and choices)):
            return None
        return {
            "index": self._texts.index(text),
            "text": "".join(pieces),
            "logprobs": logprobs,
            "finish_reason": openai.finish_reason(request) if text.has_ended else None,
        }

    def _logprobs(self, text: _Text, choices: Sequence[Choice], count: int) -> Object:
        rows = []
        for choice in choices:
            token, logprob, top = choice.token, None, None
            if choice.logprobs:
                (token, logprob), likeliest = openai.ranked(choice)
                top = dict[str, float]()
                for other, value in (*likeliest[:count], (token, logprob)):
                    top.setdefault(self._spelling.text(other), value)
            rows.append((self._spelling.text(token), logprob, top, text.offset))
            text.offset += sum(x & 0xC0 != 0x80 for x in self._spelling.bytes(token))
        return {name: [row[at] for row in rows] for at, name in enumerate(_COLUMNS)}
