"""One interface to `tokenizers` 1 and to the 0.23 that transformers still requires."""

from pathlib import Path
from typing import Any

import ggpy as gg

_LONG_TEXT = 2048
"""In characters. 0.23 takes a microsecond for each, and releases the GIL only for a batch."""


class Compiled:
    """The text of a tokenizer.json, ready to use. `path` is for errors."""

    def __init__(self, path: Path, description: str) -> None:
        import tokenizers

        self._path = path
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_str(description)
            self.is_byte_level = "ByteLevel" in repr([tokenizer.pre_tokenizer, tokenizer.decoder])
            # Settings left over from training would cut or pad a prompt in silence.
            if hasattr(tokenizer, "compile"):
                tokenizer.truncation = tokenizer.padding = None
                tokenizer = tokenizer.compile()
            else:
                tokenizer.no_truncation()
                tokenizer.no_padding()
        except Exception as error:  # before 1.0, the library raises nothing narrower
            raise gg.FileError(f"{path}: not a usable tokenizer: {error}") from error
        self.tokenizer = tokenizer

    def encode(self, text: str, add_special: bool = False, parse_special: bool = True) -> list[int]:
        options = {"add_special_tokens": add_special}
        if not hasattr(self.tokenizer, "encode_special_tokens"):
            options["encode_special_tokens"] = not parse_special
        elif self.tokenizer.encode_special_tokens == parse_special:  # threads share the tokenizer
            self.tokenizer.encode_special_tokens = not parse_special
        try:
            if len(text) > _LONG_TEXT and hasattr(self.tokenizer, "encode_batch_fast"):
                return self.tokenizer.encode_batch_fast([text], **options)[0].ids
            return list(self.tokenizer.encode(text, **options).ids)
        except Exception as error:
            raise gg.FileError(f"{self._path}: cannot encode the text: {error}") from error
