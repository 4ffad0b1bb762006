"""Fingerprints a model's settings and weights, so that saved work is used only with its model."""

import json
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ggpy.formats.tensors import StoredTensor
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.rounding import ceil_div
from ggpy.system.mapped import MappedFile, mapping_of, release_pages, unchanged

Identity = dict[str, dict[str, str]]
"""Tables of texts by name, ready for JSON. Compare two with `difference`.

"settings" has the numeric settings to six digits, and "weights" a checksum of samples of each
weight. "values" has every setting exactly, and "checksums" each weight's type, shape and whole
CRC-32. Files of version 1 hold only the first two.
"""

_PARTS = {
    "settings": "settings",
    "values": "settings",
    "weights": "weights",
    "checksums": "weights",
}
_SAMPLES, _SAMPLE_BYTES = 16, 4096  # of each weight
_CHUNK_BYTES = 16 << 20
_MOST_THREADS = 8
_PROVENANCE = ("_name_or_path", "transformers_version")  # in a config, and in no result


def identify(checkpoint: Checkpoint) -> Identity:
    """It reads every weight once, since a fine-tune may change only a few rows."""
    threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    with unchanged(mapped_files(checkpoint)):
        try:
            checksums = list(threads.map(_checksum, checkpoint.tensors.values()))
        finally:
            threads.shutdown(cancel_futures=True)
    return sketch(checkpoint) | {"checksums": dict(zip(checkpoint.tensors, checksums))}


def sketch(checkpoint: Checkpoint) -> Identity:
    """All but the "checksums", from 64 KB of each weight."""
    prefix = checkpoint.settings.prefix
    own = {
        key.removeprefix(prefix): value
        for key, value in checkpoint.settings.values.items()
        if key.startswith(prefix) and value is not None and key not in _PROVENANCE
    }
    numbers = {key: f"{x:.6g}" for key, x in own.items() if isinstance(x, int | float)}
    with unchanged(mapped_files(checkpoint)):
        return {
            "settings": {"architecture": checkpoint.architecture} | numbers,
            "values": {key: json.dumps(x, sort_keys=True, default=str) for key, x in own.items()},
            "weights": {name: _sampled(tensor) for name, tensor in checkpoint.tensors.items()},
        }


def difference(stored: Any, ours: Identity) -> str | None:
    """How the model that was `stored` differs from ours, as far as that record can tell.

    A name that only one of them has is a difference.
    """
    if not isinstance(stored, dict) or not {"settings", "weights"} <= stored.keys():
        return "its record of the model is damaged"
    for part, noun in _PARTS.items():
        if part in stored and stored[part] != ours[part]:
            theirs = stored[part] if isinstance(stored[part], dict) else {}
            names = (x for x in ours[part] | theirs if ours[part].get(x) != theirs.get(x))
            return f"the {noun} differ, first in {next(names, part)[:200]!r}"
    return None


def mapped_files(checkpoint: Checkpoint) -> list[MappedFile]:
    """The files that its weights are still read from."""
    originals = (each for tensor in checkpoint.tensors.values() for each in tensor.originals)
    mappings = (mapping_of(each.data) for each in originals)
    return list({id(each): each for each in mappings if isinstance(each, MappedFile)}.values())


def _checksum(tensor: StoredTensor) -> str:
    checksum = 0
    for original in tensor.originals:
        for start in range(0, len(original.data), _CHUNK_BYTES):
            chunk = original.data[start : start + _CHUNK_BYTES]
            checksum = zlib.crc32(chunk.data, checksum)
            release_pages(chunk)
    return f"{tensor.dtype} {'x'.join(map(str, tensor.shape))} {checksum:08x}"


def _sampled(tensor: StoredTensor) -> str:
    originals, checksum = tensor.originals, 0
    chosen = [each.data for each in originals[:: ceil_div(len(originals), _SAMPLES)]]
    for data in chosen:
        stride = max(len(data) * len(chosen) // _SAMPLES, _SAMPLE_BYTES)
        for start in range(0, len(data), stride):
            checksum = zlib.crc32(data[start : start + _SAMPLE_BYTES].data, checksum)
        release_pages(data)
    return f"{checksum:08x}"
