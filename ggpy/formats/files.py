"""Reads bytes, text and JSON from disk. Every failure is a `FileError`."""

import codecs
import contextlib
import io
import json
import re
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np

from ggpy.errors import FileError
from ggpy.system.files import check_name
from ggpy.system.mapped import MappedFile

_HEAD = 512  # enough bytes to recognise a failed download
_GARBLED = "\udcff"  # half a surrogate pair, which no valid text decodes to
codecs.register_error("ggpy.garbled", lambda error: (_GARBLED, error.end))
# Unmarked UTF-16 of an alphabet such as Cyrillic is valid UTF-8, with every other byte a control.
_MISREAD_UTF16 = re.compile("(?s)(?:.{0})++|(?:{0}.)++".format(r"[\x01-\x08\x0e-\x1a\x1c-\x1f]"))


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
            return np.frombuffer(MappedFile(path, file.fileno()), np.uint8)
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from error


def _check_downloaded(path: Path, head: str) -> None:
    """Refuse what a failed download leaves in a file's place."""
    if head.startswith("version https://git-lfs"):
        raise FileError(f"{path}: a Git LFS pointer, and not the file itself; run `git lfs pull`")
    if head.lstrip().lower().startswith(("<!doctype html", "<html", "<?xml")):
        raise FileError(f"{path}: a web page, and not the file itself; download the raw file")


@contextlib.contextmanager
def open_text(source: Path | BinaryIO, name: object = None) -> Iterator[TextIO]:
    """A file, or a stream such as stdin or a `gzip.open`, in UTF-8, -16 or -32. See `is_garbled`.

    Errors call it `name`. Any line ending is read as a newline. A stream is left open.
    """
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(source, Path):
                check_name(source)
                stream: Any = stack.enter_context(source.open("rb"))
            else:
                stream = io.BufferedReader(source)
                stack.callback(stream.detach)
            encoding = json.detect_encoding(stream.peek(4)[:4])
            text = io.TextIOWrapper(stream, encoding, "ggpy.garbled")
            stack.callback(text.detach)
            yield text
    except (OSError, EOFError, zlib.error) as error:  # the last two are a damaged gzip file's
        problem = getattr(error, "strerror", None) or error
        raise FileError(f"{name or source}: {problem}") from error


def is_garbled(text: str) -> bool:
    """Whether `open_text` met bytes here that it could not decode. Other lines are unharmed."""
    return _GARBLED in text or "\0" in text or bool(_MISREAD_UTF16.fullmatch(text))


def read_text(source: Path | BinaryIO, name: object = None) -> str:
    with open_text(source, name) as file:
        text = file.read()
    if is_garbled(text):
        line = text.count("\n", 0, max(text.replace("\0", _GARBLED).find(_GARBLED), 0)) + 1
        raise FileError(
            f"{name or source}: not UTF-8 text (on line {line}); "
            "save it as UTF-8, or as UTF-16 with a byte order mark"
        )
    return text


def read_json_text(path: Path) -> str:
    map_file(path)  # refuses a pipe, an empty file and a failed download
    return read_text(path)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_json_text(path))
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise FileError(f"{path}: expected a JSON object, found a {type(value).__name__}")
    return value
