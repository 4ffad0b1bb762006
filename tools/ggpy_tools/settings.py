"""The settings of a model that commands and batch jobs share."""

import enum

SAMPLING_FLAGS = {
    "temperature": "--temp",
    "top_k": "--top-k",
    "top_p": "--top-p",
    "min_p": "--min-p",
    "typical_p": "--typical",
    "repetition_penalty": "--repeat-penalty",
    "repeat_last_n": "--repeat-last-n",
    "presence_penalty": "--presence-penalty",
    "frequency_penalty": "--frequency-penalty",
    "logit_bias": "--logit-bias",
    "grammar": "--grammar",
    "json_schema": "--json-schema",
    "regex": "--regex",
}
CONSTRAINTS = ("grammar", "json_schema", "regex")  # a reply has one at most
MOST_LOGPROBS, MOST_SAMPLES = 20, 1024


class Precision(enum.StrEnum):
    FAST = "fast"
    EXACT = "exact"


class CacheType(enum.StrEnum):
    F16 = "f16"
    F32 = "f32"
    Q8_0 = "q8_0"


def backends(flag: str | None) -> list[str] | str | None:
    return flag.split(",") if flag and "," in flag else flag
