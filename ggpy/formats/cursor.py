"""A reader of little-endian headers that never runs past the end of the file."""

import struct
from pathlib import Path
from typing import Any

from ggpy.errors import FileError
from ggpy.formats.files import map_file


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

    def text(self, size: int) -> str:
        # Vocabularies may hold bytes that are not UTF-8; this keeps them recoverable.
        return str(self.take(size), "utf-8", "surrogateescape")
