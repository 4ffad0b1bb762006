"""Checks an output path before a command starts its work."""

import os
from collections.abc import Iterable
from pathlib import Path

from ggpy.errors import FileError
from ggpy.system.files import Start, check_replaceable, user_path


def check_output(path: Path, kind: str, start: Start, sources: Iterable[str | Path | None]) -> None:
    """Refuse now what would fail, or do harm, after hours of work."""
    check_replaceable(path, kind, start, [user_path(each) for each in sources if each])
    folder = Path(os.path.realpath(path)).parent
    if not folder.is_dir():
        raise FileError(f"{path}: cannot be written: its folder does not exist")
    if not os.access(folder, os.W_OK):
        raise FileError(f"{path}: cannot be written: its folder is read-only")
