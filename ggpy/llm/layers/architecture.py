"""`Architecture`, the record by which a file in `ggpy.llm.models` declares a model."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ggpy.formats.tensors import StoredTensor, Tensors
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.lora import Adapter
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network

_log = logging.getLogger("ggpy.convert")


class Weight(NamedTuple):
    """A tensor that is about to be exported. Only matrices are quantised."""

    stored: StoredTensor
    is_matrix: bool


Weights = dict[str, Weight]  # by GGUF name
Build = Callable[[Loader], Network]
Translate = Callable[[Checkpoint], Checkpoint]
"""Gives a checkpoint the tensor names, layouts and settings that `build` reads."""
Export = Callable[[Checkpoint, Weights], dict[str, Any]]
"""Edits the weights for llama.cpp, and returns the settings to change. `None` removes one.

Those of the tokenizer have their whole key.
"""


@dataclass(frozen=True)
class Architecture:
    name: str  # GGUF's `general.architecture`
    build: Build

    model_types: tuple[str, ...] = ()  # the values of `model_type` in a config.json
    from_transformers: Translate = lambda checkpoint: checkpoint
    from_gguf: Translate = lambda checkpoint: checkpoint
    pretokenizer: str | None = None  # GGUF's name for it, where its tokenizer's files cannot tell
    honoured: tuple[str, ...] = ()  # the keys of config.json that it reads, and that others refuse

    # The block's matrices that keep transformers' layout, by both their names: PEFT may adapt them.
    lora_modules: Mapping[str, str] = field(default_factory=dict)
    # Lays an adapter out as the checkpoint is, where the two formats differ.
    from_adapter: Callable[[Checkpoint, Adapter], Adapter] = lambda checkpoint, adapter: adapter

    # These two formats name no architecture, so `recognises` tells it from the tensors.
    recognises: Callable[[Tensors], bool] = lambda tensors: False
    from_pth: Translate | None = None
    from_rwkv_cpp: Translate | None = None

    export: Export | None = None  # None if llama.cpp lacks the architecture
    f32_matrices: tuple[str, ...] = ()  # the name endings of matrices that are exported in F32


def head_sizes(checkpoint: Checkpoint) -> dict[str, Any]:
    """For `export`: llama.cpp takes each of these from the width, and not from the keys' size."""
    settings = checkpoint.settings
    if "attention.key_length" not in settings:
        return {}
    size = settings.size("attention.key_length")
    return {x: settings.size(x, size) for x in ("attention.value_length", "rope.dimension_count")}


def untie(weights: Weights) -> None:
    """For `export`, where llama.cpp cannot use the embedding as the head."""
    weights.setdefault("output.weight", weights["token_embd.weight"])


def warn_of_ignored(checkpoint: Checkpoint, assumed: dict[str, object]) -> None:
    """For `export`: llama.cpp does not read these settings, and assumes these values."""
    settings = checkpoint.settings
    for key, value in assumed.items():
        if (own := settings.values.get(settings.prefix + key, value)) != value:
            _log.warning("llama.cpp ignores %s = %s, so its logits may differ", key, own)
