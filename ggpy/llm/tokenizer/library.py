"""The `tokenizers` library, before and after its version 1.0."""

import threading
from pathlib import Path
from typing import Any

import ggpy as gg


class Compiled:
    """The text of a tokenizer.json, ready to use. `path` is for errors."""

    def __init__(self, path: Path, description: str) -> None:
        import tokenizers

        self._path = path
        self._lock = threading.Lock()
        self._is_old = not hasattr(tokenizers.Tokenizer, "compile")
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_str(description)
            # Settings left over from training would cut or pad a prompt in silence.
            if self._is_old:
                tokenizer.no_truncation()
                tokenizer.no_padding()
            else:
                tokenizer.truncation = tokenizer.padding = None
                tokenizer = tokenizer.compile()
        except Exception as error:  # before 1.0, the library raises nothing narrower
            raise gg.FileError(f"{path}: not a usable tokenizer: {error}") from error
        self.tokenizer = tokenizer

    def encode(self, text: str, add_special: bool = False, parse_special: bool = True) -> list[int]:
        tokenizer, options = self.tokenizer, {"add_special_tokens": add_special}
        try:
            if not self._is_old:
                options["encode_special_tokens"] = not parse_special
                return list(tokenizer.encode(text, **options).ids)
            with self._lock:
                tokenizer.encode_special_tokens = not parse_special
                return list(tokenizer.encode(text, **options).ids)
        except Exception as error:
            raise gg.FileError(f"{self._path}: cannot encode the text: {error}") from error
