"""Where ggpy caches files, and writing a file whole or not at all."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ggpy.errors import FileError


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


def check_replaceable(
    path: Path, kind: str, start: bytes | tuple[bytes, ...], sources: Iterable[Path] = ()
) -> None:
    """An output may take the place of an earlier one, which has this `start`, and of no other."""
    check_name(path)
    try:
        if not path.exists():
            return
        if any(each.exists() and path.samefile(each) for each in sources):
            raise FileError(f"{path}: this is a file that is being read; name another output")
        if path.is_file():
            with path.open("rb") as file:
                if not (head := file.read(64)) or head.startswith(start):
                    return
    except OSError as error:
        raise FileError(f"{path}: cannot be written: {error.strerror}") from error
    raise FileError(f"{path}: this exists and is not {kind}; name another output")


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """A temporary name to write to, which takes the place and mode of `path` if all goes well.

    A `durable` file is on the disk before that, so that a power cut cannot leave it empty.
    """
    check_name(path)
    temporary = path.with_name(f".ggpy-{os.urandom(8).hex()}.tmp")
    try:
        if path.exists():
            temporary.touch(0o600)  # the old one may be private
        yield temporary
        if durable:
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # there is no old one, or its file system has no modes
            temporary.chmod(path.stat().st_mode & 0o777)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    with replacing(path, durable) as temporary:
        temporary.write_bytes(content)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    write_bytes(path, text.encode(errors="replace"))


def write_bytes(path: str | os.PathLike[str], content: bytes) -> None:
    """Write where a user asked. A link is followed, and a pipe is written into."""
    check_name(path)
    target = Path(path)
    try:
        if target.exists() and not target.is_file():
            target.write_bytes(content)
        else:
            write_atomically(target.resolve(), content)
    except OSError as error:
        raise FileError(f"{path}: cannot be written: {error.strerror}") from error
