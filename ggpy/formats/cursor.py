"""A reader of little-endian headers that never runs past the end of the file."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from ggpy.errors import FileError
from ggpy.formats.files import map_file

LONGEST_TEXT = 1 << 26
LONGEST_NAME = 1 << 16
"""Of a setting, a tensor or a token. A large file has room for any size that damage may give."""
_WINDOW_BYTES = 1 << 16
_FEW_TEXTS = 256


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
        """Strings that each follow their 64-bit size. Vocabularies have hundreds of thousands."""
        texts: list[str] = []
        while left := count - len(texts):
            usual = self._usual_texts(left) if left > _FEW_TEXTS else []
            texts += usual or self._any_texts(min(left, _FEW_TEXTS))
        return texts

    def _usual_texts(self, most: int) -> list[str]:
        """The next strings that have from 1 to 255 bytes and no zero, if there are many."""
        window = self.file[self.position : self.position + _WINDOW_BYTES]
        zeros = window == 0
        # Each such size is one byte and seven zeros, and the next lies that many bytes on.
        starts = np.flatnonzero(zeros[1:] > zeros[:-1])[: most + 1]
        if len(starts) <= _FEW_TEXTS or starts[0]:
            return []
        ends = starts[:-1] + 8 + window[starts[:-1]]
        breaks = np.flatnonzero(ends != starts[1:])
        count = breaks[0] if len(breaks) else len(ends)
        if count < _FEW_TEXTS:
            return []
        size = starts[count]
        kept = np.ones(size, bool)
        sizes = starts[:count, None] + np.arange(8)
        kept[sizes] = False
        if window[sizes[:, 1:]].any() or np.count_nonzero(zeros[:size]) != 7 * count:
            return []
        kept[sizes[1:, 1]] = True  # a zero between each two
        self.position += int(size)
        return str(window[:size][kept].data, "utf-8", "surrogateescape").split("\0")

    def _any_texts(self, count: int) -> list[str]:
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
