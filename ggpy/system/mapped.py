"""Memory-mapped files: detecting that one has changed, and releasing its pages."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from ggpy.errors import FileError

_MOST_DESCRIPTORS = 32  # each map has one of its own too, and macOS allows a process 256

_live: "weakref.WeakValueDictionary[int, MappedFile]" = weakref.WeakValueDictionary()


class MappedFile(mmap.mmap):
    """A whole file, read-only. Writing into the file changes the map; a rename over it does not."""

    def __new__(cls, path: Path, descriptor: int) -> Self:
        return super().__new__(cls, descriptor, 0, access=mmap.ACCESS_READ)

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self.status = os.fstat(descriptor)
        self._is_changed = False
        # A descriptor follows the file when it is moved. The many shards of one model go by name.
        self._handle: int | str = os.path.realpath(path)
        if len(_live) < _MOST_DESCRIPTORS:
            self._handle = os.dup(descriptor)
            weakref.finalize(self, os.close, self._handle).atexit = False
        _live[id(self)] = self

    def check(self) -> None:
        """Call this before a read, since a truncated file raises SIGBUS, and again after it."""
        if self._is_changed or self._differs():
            self._is_changed = True
            raise FileError(
                f"{self.path}: the file changed while it was loaded; load it again. "
                "To update a file that is in use, write a new one and rename it over the old"
            )

    def _differs(self) -> bool:
        then = self.status
        try:
            now = os.stat(self._handle)
            if now.st_ino == then.st_ino:
                return now.st_mtime_ns != then.st_mtime_ns or now.st_size != len(self)
        except OSError:
            if isinstance(self._handle, int):  # as when a network file system has lost it
                return True
        return self.size() != len(self)


@contextlib.contextmanager
def unchanged(files: Sequence[MappedFile]) -> Iterator[None]:
    """What this block reads of the files is what was mapped, or it raises a `FileError`."""
    for file in files:
        file.check()
    try:
        yield
    finally:  # a change also explains any other error
        for file in files:
            file.check()


def is_mapped(status: os.stat_result) -> bool:
    """Whether this process holds a map of the file, under any of its names."""
    maps = (reference() for reference in _live.valuerefs())
    return any(each is not None and os.path.samestat(each.status, status) for each in maps)


def mapping_of(array: np.ndarray) -> mmap.mmap | None:
    """The map that an array lies in."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    mapping = owner.obj if isinstance(owner, memoryview) else owner
    return mapping if isinstance(mapping, mmap.mmap) else None


def release_pages(array: np.ndarray) -> None:
    """Stop holding a mapped file's pages in memory. They come back if they are read again."""
    mapping = mapping_of(array)
    if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
        whole = np.frombuffer(mapping, np.uint8)
        if not whole.flags.writeable:  # a private copy would lose its changes
            start, excess = divmod(array.ctypes.data - whole.ctypes.data, mmap.PAGESIZE)
            with contextlib.suppress(OSError):
                mapping.madvise(mmap.MADV_DONTNEED, start * mmap.PAGESIZE, excess + array.nbytes)
