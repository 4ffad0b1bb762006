"""The settings of a model that commands and batch jobs share."""

import enum

SAMPLING_FLAGS = {
    "temperature": "--temp",
    "top_k": "--top-k",
    "top_p": "--top-p",
    "min_p": "--min-p",
    "repetition_penalty": "--repeat-penalty",
    "repeat_last_n": "--repeat-last-n",
}


class Precision(enum.StrEnum):
    FAST = "fast"
    EXACT = "exact"


class CacheType(enum.StrEnum):
    F16 = "f16"
    F32 = "f32"
    Q8_0 = "q8_0"


def backends(flag: str | None) -> list[str] | str | None:
    return flag.split(",") if flag and "," in flag else flag
