"""RWKV's own tensor names, translated to the names, shapes and settings of GGUF.

Versions 6 and 7 come out as llama.cpp's converter writes them. It has no 4 or 5, so those follow 6,
but keep their decay and bonus as their recurrences take them.
"""

import dataclasses
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ggpy.errors import FileError
from ggpy.formats.encodings import to_f32
from ggpy.formats.settings import Settings
from ggpy.formats.tensors import StoredTensor, Tensors, tensor_error
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.tensor_names import renamed

# No header says the version. The first of these tensors that is present tells it.
_MARKS = {
    "blocks.0.att.r_k": 7,
    "blocks.0.att.time_maa_x": 6,
    "blocks.0.att.ln_x.weight": 5,
    "blocks.0.att.time_first": 4,
}

# RWKV's name -> GGUF's. The rules apply in turn.
_NAMES = [
    (r"^emb\.", "token_embd."),
    (r"^blocks\.0\.ln0\.", "token_embd_norm."),
    (r"^ln_out\.", "output_norm."),
    (r"^head\.", "output."),
    (r"^blocks\.", "blk."),
    (r"\.ln1\.", ".attn_norm."),
    (r"\.ln2\.", ".attn_norm_2."),
    (r"\.ln_x\.", ".ln."),
    (r"\.(time_mix|time_maa|x)_([a-z])$", r".lerp_\2"),
    (r"\.x_rwkvag$", ".lerp_fused"),
    (r"\.time_faaaa$", ".first"),
    (r"\.time_(maa_)?", "."),
    (r"\.att\.", ".time_mix_"),
    (r"\.ffn\.", ".channel_mix_"),
    (r"(?<!\.weight)(?<!\.bias)$", ".weight"),
]
_VECTOR = re.compile(r"_mix_(lerp_.|decay|first|[wav]0|k_k|k_a|r_k)\.weight")
_PACKED_MIXES = {6: "wkvrg", 7: "rwkvag"}
_RANKS = {
    "attention.decay_lora_rank": "w1",
    "attention.iclr_lora_rank": "a1",
    "attention.value_residual_mix_lora_rank": "v1",
    "attention.gate_lora_rank": "g1",
}


def version_of(path: Path, tensors: Tensors) -> int:
    for mark, version in _MARKS.items():
        if mark in tensors:
            return version
    raise FileError(f"{path}: damaged, or not RWKV: it has no first layer of any RWKV version")


def with_values(tensor: StoredTensor, values: np.ndarray) -> StoredTensor:
    """The tensor with these values as F32, under the name that it has in its file."""
    data = np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint8)
    return dataclasses.replace(tensor, dtype="f32", shape=values.shape, data=data)


def translate(
    path: Path, stored: Tensors, sizes: Mapping[str, int], version_5_eps: float
) -> Checkpoint:
    """`stored` is as rwkv.cpp keeps it, and `sizes` has the vocabulary, width and layers."""
    version, tensors = version_of(path, stored), renamed(stored, _NAMES)

    def shape(name: str, layer: int = 0) -> tuple[int, ...]:
        return _get(path, tensors, f"blk.{layer}.{name}.weight").shape

    settings: dict[str, Any] = {
        **sizes,
        "context_length": 2**20,  # llama.cpp wants one, and a count of attention heads
        "attention.head_count": 0,
        "attention.layer_norm_epsilon": 1e-5,
        "feed_forward_length": shape("channel_mix_key")[0],
    }
    width, head_size = math.prod(shape("attn_norm")), 0
    if version > 4:
        per_head, axis = ("time_mix_r_k", -2) if version == 7 else ("time_mix_first", -3)
        heads = (1, 1, *shape(per_head))[axis]
        if width % heads:
            raise tensors[f"blk.0.{per_head}.weight"].error(f"does not fit the width, {width}")
        settings["wkv.head_size"] = head_size = width // heads
    for name, tensor in tensors.items():
        if _VECTOR.search(name):
            tensors[name] = with_values(tensor, _vector(name, tensor, version, width, head_size))
    if version in _PACKED_MIXES:
        _pack_mixes(path, tensors, _PACKED_MIXES[version])

    if version == 5:
        settings["wkv.head_norm_epsilon"] = version_5_eps
    if version == 6:
        settings["time_mix_extra_dim"] = shape("time_mix_w2")[-1]
        settings["time_decay_extra_dim"] = shape("time_mix_decay_w1")[0]
        settings["rescale_every_n_layers"] = 0
    if version == 7:
        for index in range(3):  # llama.cpp wants these, in these shapes, and never reads them
            stand_in = _get(path, tensors, f"blk.0.time_mix_a{index}.weight")
            tensors[f"blk.0.time_mix_v{index}.weight"] = stand_in
        layer = int(sizes["block_count"] > 1)
        settings |= {key: shape(f"time_mix_{name}", layer)[0] for key, name in _RANKS.items()}

    are_bytes = sizes["vocab_size"] == 256
    return Checkpoint(
        path,
        f"rwkv{version}",
        Settings(path, settings),
        tensors,
        stop_tokens=frozenset() if are_bytes else frozenset([0]),  # in both Pile and World
        tokens_are_bytes=are_bytes,
    )


def _get(path: Path, tensors: Tensors, name: str) -> StoredTensor:
    if name not in tensors:
        raise tensor_error(path, name, "is missing")
    return tensors[name]


def _vector(name: str, tensor: StoredTensor, version: int, width: int, size: int) -> np.ndarray:
    values = to_f32(tensor).reshape(-1)
    is_bonus = name.endswith("first.weight")
    if version < 6 and "_lerp_" in name:
        return 1 - values  # these give the share of the current token, not of the previous one
    if version == 5 and values.size * size == width:
        values = values.repeat(size)  # version 5.1 has one decay and one bonus for each head
    if values.size != width:
        raise tensor.error(f"has shape {tensor.shape}, but the model's width is {width}")
    return values.reshape(-1, size) if is_bonus and size else values


def _pack_mixes(path: Path, tensors: Tensors, letters: str) -> None:
    for name, tensor in list(tensors.items()):
        stem, _, end = name.partition("time_mix_lerp_")
        if end == "w.weight" and f"{stem}time_mix_lerp_fused.weight" not in tensors:
            names = [f"{stem}time_mix_lerp_{letter}.weight" for letter in letters]
            packed = np.stack([to_f32(_get(path, tensors, each)) for each in names])
            for each in names:
                del tensors[each]
        elif end == "fused.weight":
            packed = to_f32(tensor)
        else:
            continue
        packed = packed.reshape(-1, 1, 1, packed.shape[-1])
        tensors[f"{stem}time_mix_lerp_fused.weight"] = with_values(tensor, packed)
