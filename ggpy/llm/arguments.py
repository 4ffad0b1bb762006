"""Checks of the numbers and token ids that callers pass."""

import operator
import reprlib
from collections.abc import Iterable
from typing import Any

import ggpy as gg


def check_integer(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise gg.Error(f"{name}: expected an integer of {least} or more, got {value!r}")
    return operator.index(value)


def check_tokens(tokens: Iterable[int], vocabulary: int) -> list[int]:
    """The ids as a list, which may be empty."""
    try:
        ids = list(map(operator.index, tokens))
    except TypeError:
        hint = "; model.tokenizer.encode turns text into ids" if isinstance(tokens, str) else ""
        raise gg.Error(
            f"tokens: expected a flat list of integers, got {reprlib.repr(tokens)}{hint}"
        ) from None
    for token in ids:
        if not 0 <= token < vocabulary:
            raise gg.Error(f"tokens: {token} is outside the vocabulary, 0 to {vocabulary - 1}")
    return ids
