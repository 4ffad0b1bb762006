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
    # Adds a multi-token prediction head that the file keeps apart from its blocks. It is left out
    # until then, so that it is no part of the model's identity, and a damaged one does no harm.
    add_mtp: Callable[["Checkpoint"], "Checkpoint"] | None = None

    def translated(self, settings: dict[str, Any], tensors: Tensors, **fields: Any) -> "Checkpoint":
        """A copy with these settings and tensors. Errors still name the settings' own file."""
        values = Settings(self.settings.path, settings)
        return replace(self, settings=values, tensors=tensors, **fields)

    def with_settings(self, changed: dict[str, Any], **fields: Any) -> "Checkpoint":
        own = {self.settings.prefix + key: value for key, value in changed.items()}
        settings = replace(self.settings, values={**self.settings.values, **own})
        return replace(self, settings=settings, **fields)

    def with_mtp(self) -> "Checkpoint":
        """With its MTP head, if it has one, as the last blocks, where llama.cpp has it."""
        return self.add_mtp(replace(self, add_mtp=None)) if self.add_mtp else self

    @property
    def is_gguf(self) -> bool:
        return "general.architecture" in self.settings.values
