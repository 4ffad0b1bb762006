"""The guard on a file that a command is about to write."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from ggpy.errors import FileError
from ggpy.files import check_replaceable, user_path


def check_output(
    path: Path,
    kind: str,
    start: bytes | tuple[bytes, ...],
    sources: Iterable[str | Path | None],
    is_ours: Callable[[Path], bool] = lambda path: True,
) -> None:
    """Refuse now what would fail, or do harm, after hours of work.

    `is_ours` tells an earlier output from a user's own file that has the same `start`.
    """
    check_replaceable(path, kind, start, [user_path(each) for each in sources if each])
    if path.exists() and path.stat().st_size and not is_ours(path):
        raise FileError(f"{path}: this exists and is not {kind}; name another output")
    folder = path.resolve().parent
    if not folder.is_dir():
        raise FileError(f"{path}: cannot be written: its folder does not exist")
    if not os.access(folder, os.W_OK):
        raise FileError(f"{path}: cannot be written: its folder is read-only")
