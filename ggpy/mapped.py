"""Letting go of a mapped file's pages, so that weights which were copied are not held twice."""

import contextlib
import mmap

import numpy as np


def release_pages(array: np.ndarray) -> None:
    """Stop holding a mapped file's pages in memory. They come back if they are read again."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    mapping = owner.obj if isinstance(owner, memoryview) else owner
    if isinstance(mapping, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        whole = np.frombuffer(mapping, np.uint8)
        if not whole.flags.writeable:  # a private copy would lose its changes
            start, excess = divmod(array.ctypes.data - whole.ctypes.data, mmap.PAGESIZE)
            with contextlib.suppress(OSError):
                mapping.madvise(mmap.MADV_DONTNEED, start * mmap.PAGESIZE, excess + array.nbytes)
