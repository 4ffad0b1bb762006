"""`Checkpoint`, the form into which a model is read from any format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ggpy.formats.settings import Settings
from ggpy.formats.tensors import StoredTensor


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model's settings and tensors. Models ask for both by their GGUF names."""

    path: Path
    architecture: str
    settings: Settings
    tensors: Mapping[str, StoredTensor]
    stored_name: Callable[[str], str] = str  # maps a GGUF name to its key in `tensors`
    stop_tokens: frozenset[int] = frozenset()
    tokenizer_folder: Path | None = None  # the folder that may hold tokenizer.json
    tokens_are_bytes: bool = False
    pretokenizer: str | None = None  # for a vocabulary file that names none

    @property
    def is_gguf(self) -> bool:
        return "general.architecture" in self.settings.values
