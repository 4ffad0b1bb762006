"""Writing a file whole, or not at all."""

import os
from pathlib import Path

from ggpy.errors import FileError


def write_atomically(path: Path, content: bytes) -> None:
    temporary = path.with_name(f".{os.urandom(8).hex()}")
    try:
        temporary.write_bytes(content)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write where a user asked, as UTF-8. A link is followed, and a pipe is written into."""
    target, content = Path(path), text.encode(errors="replace")
    try:
        if target.exists() and not target.is_file():
            target.write_bytes(content)
        else:
            write_atomically(target.resolve(), content)
    except OSError as error:
        raise FileError(f"{path}: cannot be written: {error.strerror}") from error
