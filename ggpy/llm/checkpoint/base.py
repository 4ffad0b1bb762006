"""`Checkpoint`, the form into which a model is read from any format."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ggpy.formats.settings import Settings
from ggpy.formats.tensors import Tensors


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model's settings and tensors. Models ask for both by their GGUF names."""

    path: Path
    architecture: str
    settings: Settings
    tensors: Tensors
    stored_name: Callable[[str], str] = str  # maps a GGUF name to its key in `tensors`
    stop_tokens: frozenset[int] = frozenset()
    tokenizer_folder: Path | None = None  # the folder that may hold tokenizer.json
    tokens_are_bytes: bool = False
    pretokenizer: str | None = None  # for a vocabulary file that names none

    def translated(self, settings: dict[str, Any], tensors: Tensors, **fields: Any) -> "Checkpoint":
        """A copy with these settings and tensors. Errors still name the settings' own file."""
        values = Settings(self.settings.path, settings)
        return replace(self, settings=values, tensors=tensors, **fields)

    @property
    def is_gguf(self) -> bool:
        return "general.architecture" in self.settings.values
