"""Reads the value of a row's field, as JSON, CSV or Parquet holds it."""

import contextlib
import json
import math
import re
import reprlib
from typing import Any

INTEGERS = ("max_tokens", "seed", "top_k", "repeat_last_n", "n", "logprobs", "top_logprobs")
_WORDS = {"true": "true", "false": "false", "nan": "null"}


class UnusableError(Exception):
    """Its message follows the field's name."""


def expect(holds: bool, wanted: str, value: Any) -> None:
    if not holds:
        raise UnusableError(f"must hold {wanted}, not {reprlib.repr(value)}")


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # as pandas marks it


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and type(value[0]) is int


def parsed(value: Any) -> Any:
    """CSV holds only text, and data sets keep tools as JSON text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(_WORDS.get(value.strip().lower(), value))
    return value


def number(name: str, value: Any) -> float:
    if name not in INTEGERS and not isinstance(value, int | float):  # text, or a Decimal
        with contextlib.suppress(ValueError):
            value = float(str(value).replace(",", "."))
    if name in INTEGERS and type(value) is float and value.is_integer() and abs(value) <= 2**53:
        value = int(value)  # a column with gaps is one of floats
    if name in INTEGERS:
        expect(type(value) is int, "an integer", value)
        expect(name != "max_tokens" or value > 0 or value == -1, "1 or more, or -1", value)
    expect(type(value) in (int, float), "a number", value)
    return 0 if (name, value) == ("top_k", -1) else value  # vLLM's way to keep all


def stop_texts(value: Any) -> list[str] | None:
    if isinstance(value, str):
        value = texts if isinstance(texts := parsed(value), list) else [value]
    expect(type(value) is list and all(type(x) is str and x for x in value), "texts", value)
    return value or None


def choices(value: Any) -> list[Any] | None:
    value = parsed(value)
    is_list = type(value) is list and all(type(x) is str or is_ids(x) for x in value)
    expect(is_list, "a list of texts, or of lists of token ids", value)
    return value or None


def logit_bias(value: Any) -> dict[int, float]:
    """OpenAI's object or llama.cpp's pairs, in which false bans a token."""
    pairs = [[*x] for x in value.items()] if type(value) is dict else value
    is_pairs = type(pairs) is list and all(type(x) is list and len(x) == 2 for x in pairs)
    has_ids = is_pairs and all(re.fullmatch("[0-9]{1,9}", str(token)) for token, _ in pairs)
    expect(has_ids, 'token ids and their biases, as in {"15043": 1.5}', value)
    return {int(x): -math.inf if bias is False else number("bias", bias) for x, bias in pairs}


def format_schema(value: Any) -> dict[str, Any] | None:
    """The JSON schema that OpenAI's `response_format` asks for."""
    match value:
        case {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_schema" | "json_object", "schema": dict(schema)}:
            return schema
        case {"type": "json_object", **rest} if not rest:
            return {"type": "object"}
    wanted = 'a "type" of "text", "json_object", or "json_schema" with its schema'
    raise UnusableError(f"must hold {wanted}, not {reprlib.repr(value)}")
