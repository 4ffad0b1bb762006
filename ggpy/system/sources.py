"""Digests of Python source, for the keys of what that source builds."""

import functools
import hashlib
import os


@functools.cache
def digest(folder: str, deep: bool = True) -> str:
    """Of the folder's .py files, as they were when first asked for. Empty if there are none."""
    paths = []
    for parent, folders, names in os.walk(folder):
        paths += [os.path.join(parent, name) for name in names if name.endswith(".py")]
        folders[:] = [name for name in folders if deep and name != "__pycache__"]
    found = hashlib.sha256()
    for path in sorted(paths):
        with open(path, "rb", buffering=0) as file:
            found.update(file.read() + b"\0")
    return found.hexdigest() if paths else ""
