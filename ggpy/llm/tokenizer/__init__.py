"""Text to token ids and back: `readers` parse tokenizer files, and `runtime` runs the result.

This package may import `ggpy.llm.checkpoint`, and nothing that runs a model.
"""

from pathlib import Path

import ggpy as gg
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.tokenizer.readers import search
from ggpy.llm.tokenizer.runtime.base import Tokenizer
from ggpy.llm.tokenizer.runtime.gguf_tokenizer import GgufTokenizer
from ggpy.llm.tokenizer.runtime.json_tokenizer import JsonTokenizer


def open_tokenizer(checkpoint: Checkpoint, source: search.Source) -> Tokenizer:
    """The tokenizer that `source` names, or else the checkpoint's own."""
    found = search.find(checkpoint, source)
    if found is None:
        raise gg.FileError(
            f"{checkpoint.path}: no tokenizer that ggpy reads, so the model takes only token ids; "
            "for text, name its tokenizer.json or vocabulary with --tokenizer or tokenizer="
        )
    return JsonTokenizer(found) if isinstance(found, Path) else GgufTokenizer(found)
