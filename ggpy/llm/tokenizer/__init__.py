"""Text to token ids and back."""

from pathlib import Path

import ggpy as gg
from ggpy.formats.checkpoint import Checkpoint
from ggpy.llm.tokenizer import source as tokenizer_source
from ggpy.llm.tokenizer.base import Tokenizer
from ggpy.llm.tokenizer.from_gguf import GgufTokenizer
from ggpy.llm.tokenizer.from_json import JsonTokenizer


def open_tokenizer(checkpoint: Checkpoint, source: tokenizer_source.Source) -> Tokenizer:
    """The tokenizer that `source` names, or else the checkpoint's own."""
    found = tokenizer_source.find(checkpoint, source)
    if found is None:
        raise gg.FileError(
            f"{checkpoint.path}: no tokenizer that ggpy reads, so the model takes only token ids; "
            "for text, name its tokenizer.json or vocabulary with --tokenizer or tokenizer="
        )
    return JsonTokenizer(found) if isinstance(found, Path) else GgufTokenizer(found)
