"""Detects changes to a folder's tokenizer and config files, which are read only on first use."""

import contextlib
import zlib
from pathlib import Path

import ggpy as gg
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.hub import SIDE_FILES

_MOST_BYTES = 64 << 20  # of each; the largest tokenizers take half of that


class SideFiles:
    """Prevents loaded weights from being paired with the tokenizer of a model saved over them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        folder = checkpoint.tokenizer_folder
        paths = [path for glob in SIDE_FILES for path in folder.glob(glob)] if folder else []
        self._checksums = {path: _checksum(path) for path in paths}

    def check(self) -> None:
        """An added or removed file passes. Whatever needs a missing file reports it."""
        for path, then in self._checksums.items():
            if then is not None and _checksum(path) not in (then, None):
                raise gg.FileError(f"{path}: the file changed after the load; load the model again")


def _checksum(path: Path) -> int | None:
    with contextlib.suppress(OSError):
        if path.is_file():  # a pipe would wait for ever
            with path.open("rb") as file:
                return zlib.crc32(file.read(_MOST_BYTES))
    return None
