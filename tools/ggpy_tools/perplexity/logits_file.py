"""llama-perplexity's file of predictions, so that either program can be the other's base."""

import contextlib
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ggpy.errors import FileError
from ggpy.formats.cursor import Cursor
from ggpy.system.files import replacing
from ggpy_tools.perplexity.scores import targets

MAGIC = b"_logits_"
RANGE = 16  # log-probabilities further below the best are not told apart


def _row_type(vocabulary: int) -> np.dtype:
    levels = ("levels", "<u2", (vocabulary + vocabulary % 2,))
    return np.dtype([("scale", "<f4"), ("least", "<f4"), levels])


class Saved:
    def __init__(self, path: Path) -> None:
        cursor = Cursor(path)
        if cursor.take(len(MAGIC)) != MAGIC:
            raise FileError(f"{path}: not a file that --kl-divergence-base wrote")
        context, self.vocabulary, count = cursor.numbers("i", 3)
        if context < 3 or count < 1 or not 0 < self.vocabulary < 2**28:
            raise FileError(f"{path}: the header is damaged")
        cursor.reading = f"{count} chunks of {context} tokens"
        self.chunks = np.frombuffer(cursor.take(4 * count * context), "<i4").reshape(count, context)
        row_type, rows = _row_type(self.vocabulary), len(targets(self.chunks[0]))
        data = cursor.take(count * rows * row_type.itemsize)
        self._rows = np.frombuffer(data, row_type).reshape(count, rows)
        if self.chunks.min() < 0 or self.chunks.max() >= self.vocabulary:
            raise FileError(f"{path}: damaged: it holds tokens outside its vocabulary")

    def predict(self, index: int) -> Iterator[np.ndarray]:
        for row in self._rows[index]:
            yield row["levels"][: self.vocabulary] * np.float64(row["scale"]) + row["least"]


@contextlib.contextmanager
def saving(path: Path, chunks: np.ndarray, size: int) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function to call with each row of `size` log-probabilities."""
    record = np.zeros((), _row_type(size))

    def save(row: np.ndarray) -> None:
        least = max(row.min(), row.max() - RANGE)
        scale = (row.max() - least) / 65535
        record["scale"], record["least"] = scale, least
        record["levels"][:size] = np.rint(np.maximum(row - least, 0) / (scale or 1))
        file.write(record.tobytes())

    try:
        with replacing(path.resolve()) as temporary, temporary.open("wb") as file:
            file.write(MAGIC + struct.pack("<3i", chunks.shape[1], size, len(chunks)))
            file.write(chunks.astype("<i4").tobytes())
            yield save
    except BrokenPipeError:  # stdout's
        raise
    except OSError as error:
        raise FileError(f"{path}: cannot be written: {error.strerror}") from error
