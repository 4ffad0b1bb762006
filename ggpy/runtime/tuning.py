"""What `ggpy tune` measured on a device, and the file that keeps it."""

import dataclasses
import functools
import hashlib
import json
import logging
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ggpy.errors import FileError
from ggpy.graph.tensor import Tensor
from ggpy.runtime.backend import Backend, Rates
from ggpy.system.files import user_path, write_atomically

FORMAT = "ggpy-tuning-1"
"""A JSON object. Readers pass over keys that they do not know, so sections can be added."""

_log = logging.getLogger("ggpy.tuning")


class Workload(NamedTuple):
    """A recurrence's op and shape, without its number of tokens."""

    op: str
    gates: str  # the names of the operands that have one value for each head
    precision: str
    sequences: int
    heads: int
    size: int

    @staticmethod
    def of(node: Tensor, precision: str) -> "Workload":
        sequences, _, heads, size = node.shape
        gates = [name for name, x in node.operands.items() if x.shape == (*node.shape[:3], 1)]
        return Workload(node.op.name, " ".join(gates), precision, sequences, heads, size)

    def distance(self, other: "Workload") -> float:
        """The size of a head shapes a kernel more than the number of heads does."""
        if (self.op, self.gates, self.precision) != (other.op, other.gates, other.precision):
            return math.inf
        count = self.sequences * self.heads / (other.sequences * other.heads)
        return abs(math.log(count)) + 4 * abs(math.log(self.size / other.size))


class Point(NamedTuple):
    tokens: int
    seconds: float
    estimated: float  # what the scheduler would have expected


Curves = dict[str, list[Point]]
"""The times of each form, by rising numbers of tokens."""


@dataclass(frozen=True)
class Tuning:
    rates: Rates
    curves: dict[Workload, Curves] = dataclasses.field(default_factory=dict)
    tiles: dict[str, float] = dataclasses.field(default_factory=dict)  # flops a second, by shape

    def seconds(self, node: Tensor, precision: str, form: str, estimated: float) -> float | None:
        """A form's time, or None if nothing like it was measured. For another shape, it is the
        estimate times the ratio of measured to estimated time at the nearest shape."""
        if not any(known.op == node.op.name for known in self.curves):
            return None
        wanted, tokens = Workload.of(node, precision), node.shape[1]
        nearest = min(self.curves, key=wanted.distance)
        points = self.curves[nearest].get(form)
        if not points or wanted.distance(nearest) == math.inf:
            return None
        counts, seconds, estimates = np.array(points).T
        if nearest == wanted and counts[0] <= tokens <= counts[-1]:
            return float(np.interp(tokens, counts, seconds))
        return estimated * float(np.interp(tokens, counts, seconds / estimates))


def tuning_folder() -> Path:
    if folder := os.environ.get("GGPY_TUNING_DIR"):
        return user_path(folder)
    import platformdirs

    return platformdirs.user_data_path("ggpy") / "tuning"


def _device(backend: Backend) -> str:
    """Two GPUs of one kind share their measurements."""
    return f"{backend.name.partition(':')[0]}: {backend.hardware or backend.description}"


def path_of(backend: Backend) -> Path:
    device = _device(backend)
    words = "-".join(re.findall("[a-z0-9]+", device.lower()))[:60]
    digest = hashlib.sha256(device.encode(errors="replace")).hexdigest()[:8]
    return tuning_folder() / f"{words}-{digest}.json"


def load(backend: Backend) -> Tuning:
    """What is stored for the backend's device; without that, the backend's own rates."""
    path = path_of(backend)
    try:
        content = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return Tuning(backend.rates)
    except OSError:
        content = b""
    return _parsed(path, content) or Tuning(backend.rates)


def save(backend: Backend, tuning: Tuning) -> Path:
    forms = [workload._asdict() | {"points": curves} for workload, curves in tuning.curves.items()]
    rates = dataclasses.asdict(tuning.rates)
    stored = {"format": FORMAT, "device": _device(backend), "rates": rates, "forms": forms}
    stored["tiles"] = tuning.tiles
    path = path_of(backend)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(stored).encode() + b"\n")
    except OSError as error:
        raise FileError(
            f"{path}: cannot be written: {error.strerror}; GGPY_TUNING_DIR names another folder"
        ) from error
    return path


@functools.lru_cache(16)
def _parsed(path: Path, content: bytes) -> Tuning | None:
    """Remembered, so that a damaged file is reported once."""
    try:
        stored = json.loads(content)
        if stored["format"] != FORMAT:
            raise ValueError(f"its format is not {FORMAT}")
        rates = _positive([stored["rates"][x.name] for x in dataclasses.fields(Rates)])
        tiles = stored.get("tiles", {})
        _positive(list(tiles.values()))
        return Tuning(Rates(*rates), dict(map(_entry, stored["forms"])), tiles)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        _log.warning("ignoring %s (%s); `ggpy tune` writes it again", path, cause)
        return None


def _entry(stored: Any) -> tuple[Workload, Curves]:
    workload = Workload(*(stored[name] for name in Workload._fields))
    _positive([workload.sequences, workload.heads, workload.size])
    points = stored["points"].items()
    return workload, {form: sorted(Point(*_positive(x)) for x in each) for form, each in points}


def _positive(numbers: Sequence[Any]) -> Sequence[Any]:
    if not all(isinstance(x, int | float) and 1e-30 < x < 1e30 for x in numbers):
        raise ValueError("a measurement is not a positive number")
    return numbers
