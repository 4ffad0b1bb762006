"""Model files: GGUF, rwkv.cpp, RWKV's .pth and transformers' folders, each as one `Checkpoint`."""

import os
from collections.abc import Collection
from pathlib import Path

from ggpy.errors import FileError
from ggpy.formats import gguf, gguf_layouts, pth, rwkv_cpp
from ggpy.formats.files import map_file
from ggpy.llm.checkpoint import hub, transformers
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.system.files import user_path


def read(
    source: str | os.PathLike[str], architectures: Collection[str] | None = None
) -> Checkpoint:
    """Open a file, a folder or a Hugging Face name. Weights are mapped, not read.

    An architecture outside `architectures` is refused, and its weights are not downloaded.
    """
    if isinstance(source, str) and hub.is_name(source):
        config = transformers.read_config(hub.fetch_config(source))
        _check_architecture(source, transformers.architecture(config), architectures)
        return transformers.read(hub.fetch_model(source, config))
    checkpoint = _read_path(user_path(source))
    _check_architecture(source, checkpoint.architecture, architectures)
    return checkpoint


def _read_path(path: Path) -> Checkpoint:
    if os.path.isdir(path):
        return transformers.read(path)
    magic = map_file(path)[:4].tobytes()
    if magic == gguf.MAGIC:
        return gguf_layouts.standardise(gguf.read(path))
    if magic == rwkv_cpp.MAGIC:
        return rwkv_cpp.read(path)
    if is_part_of_folder(path):
        return transformers.read(path.parent, weights=path)
    if magic == pth.MAGIC:
        return pth.read(path)
    raise FileError(
        f"{path}: expected a GGUF, rwkv.cpp, .pth or safetensors file, but it begins with {magic!r}"
    )


def is_part_of_folder(path: Path) -> bool:
    """Whether a file is named as weights that a config.json beside them describes."""
    is_archive = path.suffix == ".bin" and path.name.startswith(("pytorch_model", "adapter_model"))
    return is_archive or path.suffix == ".safetensors"


def _check_architecture(source: object, name: str, known: Collection[str] | None) -> None:
    if known is not None and name not in known:
        raise FileError(
            f"{source}: the architecture is {name!r}; ggpy has {', '.join(sorted(known))}"
        )
