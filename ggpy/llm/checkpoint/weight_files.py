"""The files that hold a folder's weights: safetensors or PyTorch archives, whole or in shards."""

import re
from pathlib import Path

from ggpy.errors import FileError
from ggpy.formats import safetensors, torch_archive
from ggpy.formats.files import read_json
from ggpy.formats.settings import Settings
from ggpy.formats.tensors import StoredTensor, add_tensor

_INDEX = ".index.json"
_SAFETENSORS = ["model.safetensors", "model.safetensors.index.json"]
_PYTORCH = ["pytorch_model.bin", "pytorch_model.bin.index.json"]


def choices(config: Settings) -> list[list[str]]:
    """For each format, the names of a whole file and of an index. The first that exists is read."""
    if "transformers_weights" in config:
        return [[_checked(config.path, config.get("transformers_weights", str))]]
    return [_SAFETENSORS, _PYTORCH]


def find(folder: Path, config: Settings, named: Path | None = None) -> Path:
    """The whole file or the index to read. `named` is a weight file that the user chose."""
    if named is None:
        names = [name for group in choices(config) for name in group]
    elif re.search(r"-\d+-of-\d+$", named.stem):
        names = (_SAFETENSORS if named.suffix == ".safetensors" else _PYTORCH)[1:]
    else:
        return named
    for name in names:
        if (folder / name).exists():
            return folder / name
    raise FileError(f"{folder}: found {'neither' if names[1:] else 'no'} {' nor '.join(names)}")


def shard_names(path: Path) -> list[str]:
    """The files that an index lists; a whole file lists none."""
    return sorted(set(_weight_map(path).values()))


def read(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a whole file, or of the shards that an index lists."""
    if not path.name.endswith(_INDEX):
        return _read_file(path)
    places = _weight_map(path)
    shards = {name: _read_file(path.parent / name) for name in sorted(set(places.values()))}
    tensors: dict[str, StoredTensor] = {}
    for shard, held in shards.items():
        for name, tensor in held.items():
            # Where two shards hold a tensor, the index says which counts.
            if places.get(name, shard) == shard or name not in shards[places[name]]:
                add_tensor(tensors, tensor)
    return tensors


def _read_file(path: Path) -> dict[str, StoredTensor]:
    is_archive = path.suffix in (".bin", ".pt", ".pth")
    return torch_archive.read(path) if is_archive else safetensors.read(path)


def _weight_map(path: Path) -> dict[str, str]:
    if not path.name.endswith(_INDEX):
        return {}
    places = Settings(path, read_json(path)).get("weight_map", dict)
    return {tensor: _checked(path, name) for tensor, name in places.items()}


def _checked(where: Path, name: object) -> str:
    if not isinstance(name, str) or not name or Path(name).name != name:
        raise FileError(f"{where}: {name!r} is not the name of a file in this folder")
    return name
