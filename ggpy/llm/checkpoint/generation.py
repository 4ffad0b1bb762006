"""Reads a model's sampling defaults from `general.sampling.` or generation_config.json."""

import logging
import math
import os
from typing import Any

from ggpy.formats.files import read_json
from ggpy.formats.settings import Settings
from ggpy.llm.checkpoint.base import Checkpoint

_log = logging.getLogger("ggpy.generate")

_PREFIX = "general.sampling."
# Our options, which generation_config.json spells as we do, and their keys in GGUF.
_GGUF_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
    # llama.cpp has no keys for these.
    "typical_p": "typical_p",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}
_OFF = {"typical_p": 1, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_GGUF_LAST_N = 64  # llama.cpp's default; transformers penalises every earlier token
# Methods that ggpy lacks, each with the value that turns it off.
_UNSUPPORTED = {
    **dict.fromkeys(["num_beams", "guidance_scale"], 1),
    **dict.fromkeys(["mirostat", "xtc_probability", "epsilon_cutoff", "eta_cutoff", "top_h"], 0),
    **dict.fromkeys(["penalty_alpha", "no_repeat_ngram_size", "min_length", "min_new_tokens"], 0),
    **dict.fromkeys(["suppress_tokens", "begin_suppress_tokens", "bad_words_ids"]),
    **dict.fromkeys(["sequence", "sequence_bias", "exponential_decay_length_penalty"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "watermarking_config"]),
}


def sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """The options of `Sampler` that the model's files set."""
    settings = _settings(checkpoint)
    is_gguf = settings.prefix == _PREFIX
    keys = _GGUF_KEYS if is_gguf else {name: name for name in _GGUF_KEYS}
    found = {name: _option(settings, name, key) for name, key in keys.items() if key in settings}
    if not settings.get("do_sample", bool, True):
        found["temperature"] = 0.0
    found = {name: value for name, value in found.items() if value != _OFF.get(name)}
    if any(name.endswith("_penalty") for name in found):
        found.setdefault("repeat_last_n", _GGUF_LAST_N if is_gguf else -1)
    else:
        found.pop("repeat_last_n", None)
    unsupported = [
        settings.prefix + key
        for key, off in _UNSUPPORTED.items()
        if settings.values.get(settings.prefix + key) not in (None, [], off)
    ]
    if unsupported:
        _log.warning(
            "%s suggests %s, which ggpy cannot apply; its other sampling settings are used",
            settings.path,
            ", ".join(unsupported),
        )
    return found


def metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    """The sampling defaults, as the keys of a GGUF file."""
    return {_PREFIX + _GGUF_KEYS[name]: x for name, x in sampling_defaults(checkpoint).items()}


def stop_texts(checkpoint: Checkpoint) -> tuple[str, ...]:
    settings = _settings(checkpoint)
    value = settings.values.get(f"{settings.prefix}stop_strings") or []
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) and text for text in texts):
        raise settings.error("stop_strings", "expected a string or a list of them")
    return tuple(texts)


def _settings(checkpoint: Checkpoint) -> Settings:
    # Models that are older than generation_config.json have its settings in config.json.
    for name in ("generation_config.json", "config.json"):
        if os.path.exists(path := checkpoint.path / name):
            return Settings(path, read_json(path))
    return Settings(checkpoint.path, checkpoint.settings.values, _PREFIX)


def _option(settings: Settings, name: str, key: str) -> float:
    """Engines take a value beyond an option's range, such as a top-k of -1, as its end."""
    value = settings.get(key, float)
    if not math.isfinite(value):
        raise settings.error(key, "expected a finite number")
    if name in ("top_k", "repeat_last_n"):
        if not value.is_integer():
            raise settings.error(key, "expected an integer")
        return max(int(value), 0 if name == "top_k" else -1)
    if name == "repetition_penalty" and value <= 0:
        raise settings.error(key, "expected a positive number")
    value = float(f"{value:.7g}")  # F32 holds 0.7 as 0.699999988
    if name.endswith("_penalty"):
        return value
    return max(value if name == "temperature" else min(value, 1.0), 0.0)
