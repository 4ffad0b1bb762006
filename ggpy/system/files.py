"""ggpy's cache folder, and atomic writes that never replace a file of another kind."""

import contextlib
import errno
import gc
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from ggpy.errors import FileError
from ggpy.system.mapped import is_mapped
from ggpy.system.temporaries import remove_abandoned, temporary_in

Start = bytes | tuple[bytes, ...] | Callable[[BinaryIO], bool]
"""How a kind of file begins: with these bytes, with any of several, or so that a test passes."""


def cache_folder() -> Path:
    if folder := os.environ.get("GGPY_CACHE_DIR"):
        return user_path(folder)
    import platformdirs

    return platformdirs.user_cache_path("ggpy")


def check_name(path: str | os.PathLike[str]) -> None:
    """Refuse what the system cannot be asked for, which Python does with a `ValueError`."""
    with contextlib.suppress(UnicodeError):
        if b"\0" not in os.fsencode(path):
            return
    raise FileError(f"{os.fspath(path)!a}: no file can have this name")


def user_path(path: str | os.PathLike[str]) -> Path:
    """A path that a user gave, with its `~` expanded."""
    check_name(path)
    return Path(os.path.expanduser(path))


def check_replaceable(path: Path, kind: str, start: Start, sources: Iterable[Path] = ()) -> None:
    """An output may take the place of an earlier one, which has this `start`, and of no other.

    What killed writers left in its folder goes now, as callers go on to ask for the free space.
    """
    check_name(path)
    remove_abandoned(Path(os.path.realpath(path)).parent)
    _check_kind(path, kind, start, sources)


def check_output(path: Path, kind: str, start: Start, sources: Iterable[str | Path | None]) -> None:
    """Refuse now what would fail, or do harm, after hours of work."""
    check_replaceable(path, kind, start, [user_path(each) for each in sources if each])
    folder = Path(os.path.realpath(path)).parent
    if not folder.is_dir():
        raise FileError(f"{path}: cannot be written: its folder does not exist")
    if not os.access(folder, os.W_OK):
        raise FileError(f"{path}: cannot be written: its folder is read-only")


@contextlib.contextmanager
def writing(path: object) -> Iterator[None]:
    """The system's errors in this block become a `FileError` about this path."""
    try:
        yield
    except OSError as error:
        raise FileError(f"{path}: cannot be written: {error.strerror or error}") from error


def _check_kind(path: Path, kind: str, start: Start, sources: Iterable[Path] = ()) -> None:
    with writing(path):
        if not path.exists():
            return
        if any(each.exists() and path.samefile(each) for each in sources):
            raise FileError(f"{path}: this is a file that is being read; name another output")
        if path.is_file():
            _check_free(path)
            with path.open("rb") as file:
                if not (head := file.peek(64)):
                    return
                if start(file) if callable(start) else head.startswith(start):
                    return
    raise FileError(f"{path}: this exists and is not {kind}; name another output")


def _check_free(path: Path) -> None:
    """A rename would replace a loaded model, or a file that its owner has made read-only."""
    status = path.stat()
    if is_mapped(status):
        gc.collect()  # a model that was dropped may still hold it
        if is_mapped(status):
            raise FileError(f"{path}: this is a file that is being read; name another output")
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """A temporary name to write to, which takes the place and mode of `path` if all goes well.

    A `durable` file is on the disk before that, so that a power cut cannot leave it empty.
    """
    check_name(path)
    if exists := path.exists():
        _check_free(path)
    with temporary_in(path.parent) as temporary:
        if exists:
            temporary.touch(0o600)  # the old one may be private
        yield temporary
        if durable:
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # there is no old one, or its file system has no modes
            temporary.chmod(path.stat().st_mode & 0o777)
        os.replace(temporary, path)


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    """For ggpy's own folders, where whatever has the name may go."""
    with replacing(path, durable) as temporary:
        temporary.write_bytes(content)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """It replaces only a file with the same first word, such as `<!doctype` or `{"traceEvents`."""
    content = text.encode(errors="replace")
    opening = re.match(rb"\W*\w*", content)
    assert opening
    write_bytes(path, content, "an earlier output of this kind", opening[0] or b"\n")


def write_bytes(path: str | os.PathLike[str], content: bytes, kind: str, start: Start) -> None:
    """Write where a user asked, as `check_replaceable` allows.

    A link is followed, and a pipe is written into.
    """
    target = user_path(path)
    with writing(path):
        if target.is_fifo() or target.is_char_device():
            target.write_bytes(content)
        else:
            _check_kind(target, kind, start)
            write_atomically(Path(os.path.realpath(target)), content)
