"""`Completion`, the public result of one reply of `Model.generate_batch`."""

import contextlib
import functools
from collections.abc import Generator, Iterator

from ggpy.llm.scheduler.request import Generation


class Completion:
    """`logprobs`, if asked for, has a dict for each token: its own first, then the likeliest."""

    def __init__(self, index: int, request: Generation) -> None:
        self.index = index
        self.tokens = request.reply.tokens
        has_logprobs = request.sampler.logprobs is not None
        self.logprobs = [x.logprobs for x in request.choices] if has_logprobs else None
        self.finish_reason = "stop" if request.finish_reason == "stop" else "length"
        self.prompt_tokens = len(request.prompt)
        self.cached_tokens = request.cached_tokens
        self.drafted_tokens, self.accepted_tokens = request.drafted_tokens, request.accepted_tokens
        self._reply = request.reply

    def __repr__(self) -> str:
        return f"<Completion of prompt {self.index}: {len(self.tokens)} tokens>"

    @functools.cached_property
    def text(self) -> str:
        """Decoded on first use, as a model may have no tokenizer."""
        return self._reply.text()


def in_order(
    requests: list[Generation], ended: Generator[Generation, None, None], samples: int
) -> Iterator[Completion]:
    """Each prompt has `samples` requests in a row. A failed one raises its error in its place."""
    with contextlib.closing(ended):
        for at, request in enumerate(requests):
            while not request.has_ended:
                next(ended)
            request.raise_error()
            yield Completion(at // samples, request)
