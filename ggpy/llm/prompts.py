"""Turns a prompt into token ids, and finds where the next turn of a chat will part from them."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

import ggpy as gg
from ggpy.llm.arguments import check_tokens
from ggpy.llm.cache.prefix import common_length
from ggpy.llm.engine.reply import ReplySettings
from ggpy.llm.tokenizer import Tokenizer
from ggpy.llm.tokenizer.chat.messages import check_variables

Prompt = str | Iterable[int] | list[dict[str, Any]]

TEMPLATE_OPTIONS = ("tools", "documents", "enable_thinking", "chat_template_kwargs")

_SAMPLED_CHARACTERS = 8  # for each token of the context
_CUT_TOKENS = 256  # a text that is cut inside a token may have a few more than the whole
_OTHER = "\N{SECTION SIGN}"
_ANSWER, _QUESTION = ({"role": x, "content": _OTHER} for x in ("assistant", "user"))


class Encoded(NamedTuple):
    ids: list[int]
    before: list[int]  # those whose text the reply continues
    branches: list[int]


def take_variables(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the chat template's options, and return its variables."""
    given = {name: options.pop(name, None) for name in TEMPLATE_OPTIONS}
    variables = check_variables(given.pop("chat_template_kwargs"))
    return variables | {name: value for name, value in given.items() if value is not None}


def encode(
    model: ReplySettings,
    vocabulary: int,
    prompt: Any,
    variables: dict[str, Any],
    branches: bool,
    prefill: str = "",
) -> Encoded:
    """`prefill` is the start of a chat's reply."""
    if _is_chat(prompt):
        ids = check_tokens(model.tokenizer.encode_chat(prompt, prefill, **variables), vocabulary)
        places = _branches(model.tokenizer, list(prompt), variables, ids) if branches else []
        return Encoded(ids, ids if prefill else [], places)
    if variables:
        raise gg.Error(f"generate: {', '.join(variables)} needs chat messages as the prompt")
    ids = model.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    return Encoded(ids := check_tokens(ids, vocabulary), ids, [])


def refuse_huge(model: ReplySettings, prompt: Any, variables: dict[str, Any], context: int) -> None:
    """Megabytes take seconds and gigabytes to tokenise, so see whether their start fits."""
    size = _SAMPLED_CHARACTERS * context
    if _is_chat(prompt) and len(str(prompt)) > 2 * size:
        prompt = model.tokenizer.render_chat(prompt, **variables)
    if isinstance(prompt, str) and len(prompt) > 2 * size:
        count = len(model.tokenizer.encode(prompt[:size]))
        if count > context + _CUT_TOKENS:
            raise gg.Error(
                f"context: 0 tokens and about {count * len(prompt) // size} more do not fit in "
                f"{context}; load the model with a larger context"
            )


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _branches(
    tokenizer: Tokenizer, messages: list[Any], variables: dict[str, Any], ids: list[int]
) -> list[int]:
    """Where the tokens change if the last message is edited, and if the chat goes on.

    The second is seldom their end: a template may drop the header of the reply's reasoning. After
    a tool's result, it may keep that for another result, and drop it only for the user's next
    message. Each place is a token early, as what follows may merge with the last.
    """
    other = {**messages[-1], "content": _OTHER}
    trials = [[*messages[:-1], other], [*messages, _ANSWER, _QUESTION]]
    if other.get("role") == "tool":
        trials.append([*messages, _ANSWER, other])
    places = []
    for trial in trials:
        with contextlib.suppress(gg.Error):  # a template may refuse it
            others = tokenizer.encode_chat(trial, **variables)
            places.append(common_length(np.array(ids), np.array(others)) - 1)
    return places
