"""Bytes, text and JSON from disk, with every failure a `FileError`."""

import codecs
import json
import mmap
import stat
from pathlib import Path
from typing import Any

import numpy as np

from ggpy.errors import FileError


def map_file(path: Path) -> np.ndarray:
    """The file's bytes, read-only and paged in on demand."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise FileError(f"{path}: not a regular file")
        if status.st_size == 0:
            raise FileError(f"{path}: the file is empty")
        with path.open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from error


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte order mark, with any line ending turned into a newline."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from error
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise FileError(f"{path}: not UTF-8 text (at byte {error.start})") from error
    if "\0" in text:  # binary, or UTF-16 without its mark
        raise FileError(f"{path}: not UTF-8 text (it holds NUL bytes)")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise FileError(f"{path}: expected a JSON object, found a {type(value).__name__}")
    return value
