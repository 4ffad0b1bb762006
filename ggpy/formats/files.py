"""Bytes, text and JSON from disk, with every failure a `FileError`."""

import codecs
import contextlib
import io
import json
import mmap
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from ggpy.errors import FileError
from ggpy.files import check_name

_HEAD = 512  # bytes that tell a text's encoding
_CONTROL = re.compile("[\x01-\x08\x0e-\x1a]")  # high bytes of most alphabets, in UTF-16
_GARBLED = "\udcff"  # half a surrogate pair, which no valid text decodes to
codecs.register_error("ggpy.garbled", lambda error: (_GARBLED, error.end))


def map_file(path: Path) -> np.ndarray:
    """The file's bytes, read-only and paged in on demand."""
    check_name(path)
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise FileError(f"{path}: not a regular file")
        if status.st_size == 0:
            raise FileError(f"{path}: the file is empty")
        with path.open("rb") as file:
            _check_downloaded(path, file.read(_HEAD).decode("utf-8-sig", "ignore"))
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from error


def _check_downloaded(path: Path, head: str) -> None:
    """Name what a failed download leaves in a file's place."""
    if head.startswith("version https://git-lfs"):
        raise FileError(f"{path}: a Git LFS pointer, and not the file itself; run `git lfs pull`")
    if head.lstrip().lower().startswith(("<!doctype html", "<html", "<?xml")):
        raise FileError(f"{path}: a web page, and not the file itself; download the raw file")


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, -16 or -32, with any line ending read as a newline. See `is_garbled`."""
    check_name(path)
    try:
        with path.open("rb") as file:
            head = file.peek(_HEAD)[:_HEAD]
            encoding = _encoding(head)
            start = head.decode(encoding, "ignore")
            if "\0" in start or 4 * len(_CONTROL.findall(start)) > len(start) + 3:
                raise FileError(
                    f"{path}: not UTF-8 text (it holds control or NUL bytes); "
                    "save it as UTF-8, or as UTF-16 with a byte order mark"
                )
            yield io.TextIOWrapper(file, encoding, "ggpy.garbled")
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from error


def is_garbled(text: str) -> bool:
    """Whether `open_text` met bytes here that are no text. They spoil only their own line."""
    return _GARBLED in text or "\0" in text


def read_text(path: Path) -> str:
    with open_text(path) as file:
        text = file.read()
    if is_garbled(text):
        line = text.count("\n", 0, text.replace("\0", _GARBLED).index(_GARBLED)) + 1
        raise FileError(f"{path}: not UTF-8 text (on line {line}); save it as UTF-8")
    return text


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # UTF-16 without its mark shows by its ASCII characters, whose high bytes are zero.
    for encoding, high, low in [("utf-16-le", 1, 0), ("utf-16-be", 0, 1)]:
        zeros = head[high::2].count(0)
        if 4 * zeros > len(head) and 4 * head[low::2].count(0) < zeros:
            return encoding
    return "utf-8-sig"


def read_json(path: Path) -> dict[str, Any]:
    map_file(path)  # for its checks
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise FileError(f"{path}: expected a JSON object, found a {type(value).__name__}")
    return value
