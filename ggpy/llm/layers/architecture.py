"""`Architecture`, the record by which a file in `ggpy.llm.models` declares a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ggpy.formats.tensors import StoredTensor, Tensors
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network


class Weight(NamedTuple):
    """A tensor that is about to be exported. Only matrices are quantised."""

    stored: StoredTensor
    is_matrix: bool


Weights = dict[str, Weight]  # by GGUF name
Build = Callable[[Loader], Network]
Translate = Callable[[Checkpoint], Checkpoint]
"""Gives a checkpoint the tensor names, layouts and settings that `build` reads."""
Export = Callable[[Checkpoint, Weights], dict[str, Any]]
"""Edits the weights for llama.cpp, and returns the settings to change. `None` removes one."""


@dataclass(frozen=True)
class Architecture:
    name: str  # GGUF's `general.architecture`
    build: Build

    model_types: tuple[str, ...] = ()  # the values of `model_type` in a config.json
    from_transformers: Translate = lambda checkpoint: checkpoint
    from_gguf: Translate = lambda checkpoint: checkpoint
    pretokenizer: str | None = None  # for a tiktoken.model, which names none

    # These two formats name no architecture, so `recognises` tells it from the tensors.
    recognises: Callable[[Tensors], bool] = lambda tensors: False
    from_pth: Translate | None = None
    from_rwkv_cpp: Translate | None = None

    export: Export | None = None  # None if llama.cpp lacks the architecture
    f32_matrices: tuple[str, ...] = ()  # the name endings of matrices that are exported in F32
