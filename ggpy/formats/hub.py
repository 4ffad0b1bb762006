"""Models by their Hugging Face names. One that is in the cache never touches the network."""

import contextlib
import hashlib
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from ggpy.errors import FileError
from ggpy.files import cache_folder
from ggpy.formats import safetensors

_log = logging.getLogger("ggpy.download")

_TOKENIZER_FILES = [
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "chat_template.jinja",
]
_MODEL_FILES = ["config.json", "generation_config.json", "model*.safetensors", safetensors.INDEX]
_FILE_SUFFIXES = (".gguf", ".bin", ".safetensors", ".json", ".pth")


def is_name(source: str) -> bool:
    """Whether this is `owner/model` rather than a path, even a mistyped one."""
    return (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) is not None
        and not source.endswith(_FILE_SUFFIXES)
        and not os.path.exists(os.path.dirname(source))
    )


def fetch_config(name: str) -> Path:
    return _fetch(name, "config.json", ["config.json"], _holds("config.json"))


def fetch_tokenizer(name: str) -> Path:
    return _fetch(name, "tokenizer.json", _TOKENIZER_FILES, _holds("tokenizer.json"))


def fetch_model(name: str) -> Path:
    return _fetch(name, "safetensors weights", _MODEL_FILES + _TOKENIZER_FILES, _holds_weights)


def _holds(file: str) -> Callable[[Path], bool]:
    return lambda folder: (folder / file).exists()


def _holds_weights(folder: Path) -> bool:
    try:
        return all(path.exists() for path in safetensors.list_files(folder))
    except FileError:
        return False


def _fetch(name: str, what: str, patterns: list[str], is_whole: Callable[[Path], bool]) -> Path:
    """The cache's folder for `name`, after a download if the files are not all there."""
    with contextlib.suppress(OSError, ValueError):
        folder = _main_snapshot(name)
        if _stamp(folder, patterns).exists() and is_whole(folder):
            return folder
    folder = _ask_the_library(name, what, patterns, is_whole)
    with contextlib.suppress(OSError):
        stamp = _stamp(folder, patterns)
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.touch()
    return folder


def _main_snapshot(name: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    return repository / "snapshots" / (repository / "refs" / "main").read_text()


def _stamp(folder: Path, patterns: list[str]) -> Path:
    """It exists if the library, which is slow to import, has passed the folder with these files."""
    files = sorted(path.name for path in folder.glob("*") if path.exists())
    digest = hashlib.sha256(ascii((str(folder), patterns, files)).encode()).hexdigest()
    return cache_folder() / "hub-1" / digest[:32]


def _ask_the_library(
    name: str, what: str, patterns: list[str], is_whole: Callable[[Path], bool]
) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
        if is_whole(folder):
            return folder
    except (OSError, ValueError):
        pass  # not cached, or only in part

    _log.info("downloading %s of %s", what, name)
    try:
        folder = Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub's errors and its HTTP client's share no other base
        reason = " ".join(str(error).split())
        raise FileError(f"{name}: not a local path, and the download failed: {reason}") from error
    if not is_whole(folder):
        raise FileError(f"{name}: found no {what} on Hugging Face or in its cache")
    return folder
