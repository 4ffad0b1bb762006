"""Folders of files that can be built again. When one is full, the least recently used go."""

import contextlib
import glob
import hashlib
import logging
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from ggpy.rounding import round_up
from ggpy.system.files import cache_folder, write_atomically

_BLOCK_BYTES = 4096  # the least that a file takes from a disk
_SECONDS_TO_RENEW = 600  # so that a warm start writes nothing

_log = logging.getLogger("ggpy.compile")


@dataclass
class FileCache:
    """Each file holds its content's SHA-256 digest and then the content. Its mtime is its last use.

    `format` names the folder, and holds the version of what is in it.
    """

    format: str
    most_bytes: int
    # What this process may write before it measures the folder again.
    _room: dict[Path, int] = field(default_factory=dict)

    def read(self, group: str, name: str) -> bytes | None:
        """None for a file that is missing or damaged."""
        path, stored = cache_folder() / self.format / group / name, b""
        with contextlib.suppress(OSError), path.open("rb") as file:
            stored = file.read()
            if time.time() - os.fstat(file.fileno()).st_mtime > _SECONDS_TO_RENEW:
                os.utime(path)
        return stored[32:] if hashlib.sha256(stored[32:]).digest() == stored[:32] else None

    def write(self, group: str, name: str, content: bytes) -> None:
        """A folder that cannot be written costs only time."""
        folder = cache_folder() / self.format
        try:
            self._make_room(folder, round_up(32 + len(content), _BLOCK_BYTES))
            (folder / group).mkdir(parents=True, exist_ok=True)
            stored = hashlib.sha256(content).digest() + content
            write_atomically(folder / group / name, stored, durable=False)
        except OSError as error:
            _log.debug("%s was not cached: %s", name, error)

    def _make_room(self, folder: Path, nbytes: int) -> None:
        """Processes need no lock for this: a file that is deleted too soon is built again."""
        if self._room.get(folder, 0) < nbytes:
            self._room[folder] = max(self.most_bytes // 16, nbytes)
            _trim(folder, self.most_bytes - self._room[folder])
        self._room[folder] -= nbytes


def _trim(folder: Path, most: int) -> None:
    files = []
    for name in glob.iglob("*/*", root_dir=folder):  # not hidden ones, which are being written
        with contextlib.suppress(OSError):
            status = os.stat(path := os.path.join(folder, name))
            files.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(files, reverse=True):
        most -= round_up(size, _BLOCK_BYTES)
        if most < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
