"""RWKV checkpoints as they leave training: a PyTorch archive of the raw parameters."""

import dataclasses
import re
from pathlib import Path

import numpy as np

from ggpy.formats import rwkv, torch_archive
from ggpy.formats.encodings import float_view, to_f32
from ggpy.formats.tensors import StoredTensor, tensor_error
from ggpy.llm.checkpoint.base import Checkpoint

MAGIC = torch_archive.MAGIC

# These multiply from the right in training.
_LOW_RANK = re.compile(r"\.att\.(time_maa_w|time_decay_w|[wavg])[12]$")


def read(path: Path) -> Checkpoint:
    return translate(path, torch_archive.read(path))


def translate(path: Path, raw: dict[str, StoredTensor]) -> Checkpoint:
    """`raw` has the parameters by the names that they have in training."""
    version = rwkv.version_of(path, raw)
    if "emb.weight" not in raw:
        raise tensor_error(path, "emb.weight", "is missing")
    sizes = {
        "vocab_size": raw["emb.weight"].shape[0],
        "embedding_length": raw["emb.weight"].shape[-1],
        "block_count": sum(name.endswith(".ln1.weight") for name in raw),
    }
    tensors = {name: _for_inference(tensor, version, name) for name, tensor in raw.items()}
    return rwkv.translate(path, tensors, sizes, version_5_eps=64e-5)


def _for_inference(tensor: StoredTensor, version: int, name: str = "") -> StoredTensor:
    """The parameter as rwkv.cpp would keep it. `name` is training's, if its file has another."""
    name = name or tensor.name
    if _LOW_RANK.search(name) and len(tensor.shape) > 1:
        values = np.ascontiguousarray(float_view(tensor).swapaxes(-1, -2))
        data = values.reshape(-1).view(np.uint8)
        return dataclasses.replace(tensor, shape=values.shape, data=data)
    with np.errstate(over="ignore"):
        if name.endswith(".time_decay") and version < 6:
            logarithm = -np.exp(to_f32(tensor).astype(np.float64))
            return rwkv.with_values(tensor, logarithm if version == 4 else np.exp(logarithm))
        if name.endswith(".time_first") and version == 5:
            return rwkv.with_values(tensor, np.exp(to_f32(tensor)).reshape(-1, 1, 1))
    if name.endswith(".time_faaaa"):
        return rwkv.with_values(tensor, to_f32(tensor).reshape(tensor.shape[0], -1, 1))
    return tensor
