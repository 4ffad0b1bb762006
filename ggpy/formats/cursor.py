"""A reader of little-endian headers that never runs past the end of the file."""

import struct
from pathlib import Path
from typing import Any

from ggpy.errors import FileError
from ggpy.formats.files import map_file

LONGEST_TEXT = 1 << 26
LONGEST_NAME = 1 << 16
"""Of a setting, a tensor or a token. A large file has room for any size that damage may give."""


class Cursor:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = map_file(path)
        self.position = 0
        self.reading = "the header"  # for errors
        self._bytes = self.file.data

    @property
    def remaining(self) -> int:
        return len(self._bytes) - self.position

    def expect(self, size: int) -> None:
        """Check a size that the file claims, before anything loops or allocates by it."""
        if not 0 <= size <= self.remaining:
            raise FileError(
                f"{self.path}: truncated or damaged: {self.reading} needs {size} bytes "
                f"at byte {self.position}, and {self.remaining} are left"
            )

    def at_most(self, count: int, most: int, unit: str) -> None:
        if count > most:
            raise FileError(
                f"{self.path}: damaged, or too large: {self.reading} has {count:,} {unit}, "
                f"and ggpy reads up to {most:,}"
            )

    def take(self, size: int) -> memoryview:
        self.expect(size)
        self.position += size
        return self._bytes[self.position - size : self.position]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        """`count` values of a `struct` type code."""
        data = self.take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def text(self, size: int, most: int = LONGEST_NAME) -> str:
        self.expect(size)
        self.at_most(size, most, "bytes")
        # Vocabularies may hold bytes that are not UTF-8; this keeps them recoverable.
        return str(self.take(size), "utf-8", "surrogateescape")

    def texts(self, count: int) -> list[str]:
        """Strings that each follow their 64-bit size. One tight loop, as vocabularies are long."""
        data, end, read_size = self._bytes, self.position, struct.Struct("<Q").unpack_from
        last, texts = len(data) - 8, []
        for _ in range(count):
            if end > last:
                break
            start = end + 8
            end = start + read_size(data, end)[0]
            if end - start > LONGEST_NAME:
                self.at_most(end - start, LONGEST_NAME, "bytes in one string")
            if end - 8 <= last:
                texts.append(str(data[start:end], "utf-8", "surrogateescape"))
        self.take(end - self.position + 8 * (count - len(texts)))
        return texts
