"""A row's result, from the requests that the model has finished for it."""

import math
from collections.abc import Callable
from typing import Any

from ggpy.llm.sampling.picking import Choice
from ggpy.llm.scheduler.request import Generation, Scoring
from ggpy_tools.batch.job import Result

Decoder = Callable[[int], str] | None
"""A token's text. It is None for a row of token ids, whose model may have no tokenizer."""


def of_reply(request: Generation, decode: Decoder, with_logprobs: int | None) -> Result:
    tokens = request.reply.tokens
    result: Result = {"output": request.reply.text()} if decode else {"output_ids": tokens}
    result |= {"tokens": len(tokens), "finish": request.finish_reason}
    if with_logprobs is not None:
        pairs = zip(tokens, request.choices, strict=True)
        result["logprobs"] = [_entry(*pair, decode, with_logprobs) for pair in pairs]
    return result


def of_score(
    request: Scoring, scored: list[int], decode: Decoder, with_logprobs: bool, is_choice: bool
) -> Result:
    pairs = list(zip(scored, request.choices, strict=True))
    total = math.fsum((choice.logprobs or {})[token] for token, choice in pairs)
    result: Result = {"logprob": total, "tokens": len(scored)}
    if with_logprobs or is_choice:
        result["is_greedy"] = all(token == choice.token for token, choice in pairs)
    if with_logprobs:
        result["logprobs"] = [_entry(*pair, decode, 0) for pair in pairs]
    return result


def joined(name: str, parts: list[Result]) -> Result:
    return {name: parts, "tokens": sum(part["tokens"] for part in parts)}


def _entry(token: int, choice: Choice, decode: Decoder, top: int) -> dict[str, Any]:
    logprobs = choice.logprobs or {}

    def about(token: int) -> dict[str, Any]:
        text = {"token": decode(token)} if decode else {}
        return {"id": token, **text, "logprob": logprobs[token]}

    likeliest = sorted(logprobs, key=logprobs.__getitem__, reverse=True)[:top]
    return about(token) | ({"top_logprobs": list(map(about, likeliest))} if top else {})
