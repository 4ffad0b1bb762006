"""Saves and restores a sequence, in a safetensors file that later releases must open."""

import json
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

import ggpy as gg
from ggpy.formats.files import map_file
from ggpy.formats.settings import Settings
from ggpy.llm.cache import overflow
from ggpy.llm.checkpoint.identity import Identity, difference
from ggpy.llm.engine.history import History, Snapshot
from ggpy.llm.engine.runner import Runner
from ggpy.llm.engine.sequence_data import InUse, SequenceData
from ggpy.system.files import user_path, write_bytes

VERSION = 2
"""Version 1 differs only in that it recorded less of the model."""
_MARK = "ggpy.sequence"  # the key of the version, among the file's metadata
_LONGEST_HEADER = 100_000_000  # that safetensors reads


@dataclass(frozen=True)
class Saved:
    """A sequence on the host. States are flat, and caches come as `CacheManager` lists them."""

    length: int
    history: int
    earliest: int  # the shortest that a rollback can make it
    tokens: list[int]  # those after the first snapshot
    state: np.ndarray
    caches: list[np.ndarray]
    snapshots: dict[int, np.ndarray]  # by position, rising
    first_tokens: list[int]  # those within the network's `short_context`
    is_long: bool  # whether its caches were written for a sequence beyond that


def capture(data: SequenceData) -> Saved:
    runner = data.runner
    with runner.lock, InUse(data) as (history,):
        return Saved(
            length=data.length,
            history=history.limit,
            earliest=history.earliest(data.length),
            tokens=list(history.tokens),
            state=runner.cache.read_states(data.slot),
            caches=runner.cache.read_caches(data.slot, data.length),
            snapshots={
                each.position: runner.cache.read_states(each.slot) for each in history.snapshots
            },
            first_tokens=data.first_tokens[: data.length],
            is_long=data.slot in runner.cache.long_slots,
        )


def restore_into(data: SequenceData, saved: Saved) -> None:
    """Fill a new sequence."""
    cache, snapshots = data.runner.cache, []
    with data.runner.lock:
        cache.write_states(data.slot, saved.state)
        cache.write_caches(data.slot, saved.length, saved.caches)
        for position, state in saved.snapshots.items():
            snapshots.append(Snapshot(cache, position))
            cache.write_states(snapshots[-1].slot, state)
        data.length, data.began_at_zero = saved.length, not saved.state.any()
        data.history = History(saved.history, saved.earliest, snapshots, saved.tokens)
        data.first_tokens = saved.first_tokens
        if saved.is_long:
            cache.long_slots.add(data.slot)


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
    arrays = {"state": saved.state, "tokens": np.array(saved.tokens, np.int32)}
    if saved.first_tokens:
        numbers["is_long"] = saved.is_long
        arrays["first_tokens"] = np.array(saved.first_tokens, np.int32)
    header = json.dumps(numbers | {"snapshots": list(saved.snapshots)} | identity)
    arrays |= {f"cache.{index}": rows for index, rows in enumerate(saved.caches)}
    arrays |= {f"snapshot.{position}": state for position, state in saved.snapshots.items()}
    metadata = {_MARK: str(VERSION), "header": header, "checksum": _checksum(header, arrays)}
    write_bytes(path, safetensors.numpy.save(arrays, metadata), "a saved sequence", _is_saved)


def _is_saved(file: BinaryIO) -> bool:
    """Whether its header has the mark, which weights lack. The rest may be damaged."""
    size = int.from_bytes(file.read(8), "little")
    return size <= _LONGEST_HEADER and f'"{_MARK}":'.encode() in file.read(size)


def read(path: str | os.PathLike[str], identity: Identity, runner: Runner) -> Saved:
    """Read a sequence, and check that it fits the runner's model."""
    path = _as_path("restore", path)
    (header, arrays), pools = _read_file(path), runner.cache.saved_caches
    if how := difference(header.values, identity):
        raise gg.FileError(f"{path}: saved from another model: {how}")
    try:
        saved = Saved(
            length=header.get("length", int),
            history=header.get("history", int),
            earliest=header.get("earliest", int),
            tokens=arrays.pop("tokens").tolist(),
            state=arrays.pop("state"),
            caches=[arrays.pop(f"cache.{index}") for index in range(len(pools))],
            snapshots={at: arrays.pop(f"snapshot.{at}") for at in header.get("snapshots", list)},
            first_tokens=arrays.pop("first_tokens", np.empty(0)).tolist(),
            is_long=header.get("is_long", bool, False),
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
    if not all(overflow.fits(x, pool.dtype) for x, pool in zip(saved.caches, pools)):
        raise gg.FileError(
            f"{path}: a key or a value in it is {overflow.BEYOND}; {overflow.ADVICE}"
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
            if metadata[_MARK] not in map(str, range(1, VERSION + 1)):
                raise gg.FileError(
                    f"{path}: a saved sequence of version {metadata[_MARK][:20]}; "
                    f"this ggpy reads versions 1 to {VERSION}"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(metadata["header"], arrays) != metadata["checksum"]:
            raise gg.FileError(f"{path}: damaged: its checksum does not match")
        return Settings(path, dict(json.loads(metadata["header"]))), arrays
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise gg.FileError(f"{path}: damaged, or not a saved sequence: {error}") from error


def _fits(saved: Saved, runner: Runner) -> bool:
    cache, positions = runner.cache, list(saved.snapshots)
    states = [saved.state, *saved.snapshots.values()]
    tokens = saved.tokens + saved.first_tokens
    if positions:
        can_go_back = (
            all(type(at) is int and 0 <= at <= saved.length for at in positions)
            and positions == sorted(positions)
            and positions[0] <= saved.earliest
            and len(saved.tokens) == saved.length - positions[0]
        )
    else:
        can_go_back = not saved.tokens and (
            saved.earliest == saved.length or not runner.is_recurrent
        )
    return (
        can_go_back
        and max(saved.length - saved.history, 0) <= saved.earliest <= saved.length
        and len(saved.first_tokens) == min(saved.length, runner.short_context)
        and all(type(x) is int and 0 <= x < runner.network.vocabulary for x in tokens)
        and all(state.shape == (cache.state_size,) for state in states)
        and cache.can_write(saved.caches, saved.length, min([saved.earliest, *positions[:1]]))
    )
