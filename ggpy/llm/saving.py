"""The file of a saved sequence: safetensors, with a JSON header. Later releases must open it."""

import json
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import ggpy as gg
from ggpy.files import user_path, write_bytes
from ggpy.formats import Checkpoint
from ggpy.formats.checkpoint import Settings, StoredTensor
from ggpy.formats.files import map_file
from ggpy.llm.runner import Runner
from ggpy.rounding import ceil_div

VERSION = 1
_MARK = "ggpy.sequence"  # the key of the version, among the file's metadata
_SAMPLES, _SAMPLE_BYTES = 16, 4096  # of each weight; hashing them whole would read the model

Identity = dict[str, dict[str, str]]
"""A model's numeric "settings", and a checksum of each of its "weights", by name."""


@dataclass(frozen=True)
class Saved:
    """A sequence on the host. States are flat, and caches come in the order of their layers."""

    length: int
    history: int
    earliest: int  # the shortest that a rollback can make it
    tokens: list[int]  # those after the first snapshot
    state: np.ndarray
    caches: list[np.ndarray]
    snapshots: dict[int, np.ndarray]  # by position, rising


def identify(checkpoint: Checkpoint) -> Identity:
    prefix = checkpoint.settings.prefix
    settings = {
        key.removeprefix(prefix): f"{value:.6g}"
        for key, value in checkpoint.settings.values.items()
        if key.startswith(prefix) and isinstance(value, int | float)
    }
    weights = {name: _sampled(tensor) for name, tensor in checkpoint.tensors.items()}
    return {"settings": settings | {"architecture": checkpoint.architecture}, "weights": weights}


def _sampled(tensor: StoredTensor) -> str:
    originals, checksum = tensor.originals, 0
    chosen = [each.data for each in originals[:: ceil_div(len(originals), _SAMPLES)]]
    for data in chosen:
        stride = max(len(data) * len(chosen) // _SAMPLES, _SAMPLE_BYTES)
        for start in range(0, len(data), stride):
            checksum = zlib.crc32(data[start : start + _SAMPLE_BYTES].data, checksum)
    return f"{checksum:08x}"


def _checksum(header: str, arrays: dict[str, np.ndarray]) -> str:
    checksum = zlib.crc32(header.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype.name} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).data, checksum)
    return f"{checksum:08x}"


def _as_path(who: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise gg.FileError(f"{who}: expected a path, got {path!r}")
    return user_path(path)


def write(path: str | os.PathLike[str], identity: Identity, saved: Saved) -> None:
    import safetensors.numpy

    path = _as_path("save", path)
    numbers = {"length": saved.length, "history": saved.history, "earliest": saved.earliest}
    header = json.dumps(numbers | {"snapshots": list(saved.snapshots)} | identity)
    arrays = {"state": saved.state, "tokens": np.array(saved.tokens, np.int32)}
    arrays |= {f"cache.{index}": rows for index, rows in enumerate(saved.caches)}
    arrays |= {f"snapshot.{position}": state for position, state in saved.snapshots.items()}
    metadata = {_MARK: str(VERSION), "header": header, "checksum": _checksum(header, arrays)}
    write_bytes(path, safetensors.numpy.save(arrays, metadata))


def read(path: str | os.PathLike[str], identity: Identity, runner: Runner) -> Saved:
    """A file's sequence, which is sure to fit the runner's model."""
    path = _as_path("restore", path)
    header, arrays = _read_file(path)
    _check_identity(header, identity)
    try:
        saved = Saved(
            length=header.get("length", int),
            history=header.get("history", int),
            earliest=header.get("earliest", int),
            tokens=arrays.pop("tokens").tolist(),
            state=arrays.pop("state"),
            caches=[arrays.pop(f"cache.{index}") for index in range(len(runner.pools.caches))],
            snapshots={at: arrays.pop(f"snapshot.{at}") for at in header.get("snapshots", list)},
        )
        fits = not arrays and _fits(saved, runner)
    except (KeyError, TypeError):
        fits = False
    if not fits:
        raise gg.FileError(f"{path}: its states, caches or history do not fit this model")
    if runner.context is not None and saved.length > runner.context:
        raise gg.FileError(
            f"{path}: its {saved.length} tokens do not fit in a context of {runner.context}; "
            "load the model with a larger context"
        )
    return saved


def _read_file(path: Path) -> tuple[Settings, dict[str, np.ndarray]]:
    import safetensors

    map_file(path)  # refuses what is missing, empty or no regular file
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if _MARK not in metadata:
                raise gg.FileError(f"{path}: not a saved sequence")
            if metadata[_MARK] != str(VERSION):
                raise gg.FileError(
                    f"{path}: a saved sequence of version {metadata[_MARK][:20]}; "
                    f"this ggpy reads version {VERSION}"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(metadata["header"], arrays) != metadata["checksum"]:
            raise gg.FileError(f"{path}: damaged: its checksum does not match")
        return Settings(path, dict(json.loads(metadata["header"]))), arrays
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise gg.FileError(f"{path}: damaged, or not a saved sequence: {error}") from error


def _check_identity(header: Settings, identity: Identity) -> None:
    """Only the names on both sides count, as a later release may read more from a model."""
    for part, ours in identity.items():
        theirs = header.get(part, dict)
        common = [name for name in ours if name in theirs]
        differing = [name for name in common if ours[name] != theirs[name]]
        if differing or not common:
            where = f", first in {differing[0]!r}" if differing else ""
            raise gg.FileError(f"{header.path}: saved from another model: the {part} differ{where}")


def _fits(saved: Saved, runner: Runner) -> bool:
    pools, positions = runner.pools, list(saved.snapshots)
    states = [saved.state, *saved.snapshots.values()]
    if positions:
        can_go_back = (
            all(type(at) is int and 0 <= at <= saved.length for at in positions)
            and positions == sorted(positions)
            and positions[0] <= saved.earliest
            and len(saved.tokens) == saved.length - positions[0]
        )
    else:
        can_go_back = not saved.tokens and (saved.earliest == saved.length or not pools.recurrent)
    return (
        can_go_back
        and max(saved.length - saved.history, 0) <= saved.earliest <= saved.length
        and all(type(x) is int and 0 <= x < runner.network.vocabulary for x in saved.tokens)
        and all(state.shape == (pools.recurrent_size,) for state in states)
        and all(x.shape == (saved.length, *p.shape) for x, p in zip(saved.caches, pools.caches))
    )
