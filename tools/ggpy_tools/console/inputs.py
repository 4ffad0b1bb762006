"""What `-f` names: a file, a pipe, or `-` for stdin, and any of them compressed."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import shutil
import stat
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple, TextIO

from ggpy.errors import FileError
from ggpy.formats.files import open_text, read_text
from ggpy.system.files import user_path

STDIN = Path("-")


class Compression(NamedTuple):
    magic: tuple[bytes, ...]
    module: Any


COMPRESSIONS = {
    ".gz": Compression((b"\x1f\x8b",), gzip),
    ".bz2": Compression(tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)), bz2),
    ".xz": Compression((b"\xfd7zXZ\0",), lzma),
}


def format_suffix(path: Path) -> str:
    """`.csv` for both `a.CSV` and `a.csv.gz`."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


class Input(contextlib.AbstractContextManager["Input"]):
    """Can be read many times: a pipe is first copied to a temporary file that has no name."""

    def __init__(self, path: Path) -> None:
        self.path = user_path(path)
        self._copy: IO[bytes] | None = None
        with self._reading():
            if path == STDIN:
                self._keep(sys.stdin.buffer if sys.stdin else io.BytesIO())
            elif not stat.S_ISREG(self.path.stat().st_mode):
                with self.path.open("rb") as pipe:
                    self._keep(pipe)
        self._stamp = self._read_stamp()

    def __exit__(self, *exception: object) -> None:
        if self._copy:
            self._copy.close()

    def __str__(self) -> str:
        return "stdin" if self.path == STDIN else str(self.path)

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The bytes from their start, decompressed."""
        with self._reading(), contextlib.ExitStack() as stack:
            source = os.dup(self._copy.fileno()) if self._copy else self.path
            file: BinaryIO = stack.enter_context(open(source, "rb"))
            file.seek(0)
            head = file.read(16)
            file.seek(0)
            for compression in COMPRESSIONS.values():
                if head.startswith(compression.magic):
                    file = stack.enter_context(io.BufferedReader(compression.module.open(file)))
            yield file

    @contextlib.contextmanager
    def open_text(self) -> Iterator[TextIO]:
        with self.open() as file, open_text(file, self) as text:
            yield text

    def read_text(self) -> str:
        with self.open() as file:
            return read_text(file, self)

    def check_unchanged(self) -> None:
        if self._read_stamp() != self._stamp:
            raise FileError(f"{self}: the file changed while the job was running")

    def _keep(self, pipe: IO[bytes]) -> None:
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        shutil.copyfileobj(pipe, self._copy)
        self._copy.flush()

    def _read_stamp(self) -> tuple[int, ...]:
        if self._copy:
            return ()
        with self._reading():
            status = self.path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ino

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise FileError(f"{self}: {getattr(error, 'strerror', None) or error}") from error


def read_prompt(path: Path) -> str:
    """A text without the final newline that editors and `echo` add, as llama.cpp reads it."""
    with Input(path) as source:
        if text := source.read_text().removesuffix("\n"):
            return text
    raise FileError(f"{source}: the file is empty")
