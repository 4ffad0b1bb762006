"""rwkv.cpp's files: six integers, then each tensor's header and data in turn."""

import re
from pathlib import Path

from ggpy.errors import FileError
from ggpy.formats.checkpoint import (
    Checkpoint,
    Settings,
    StoredTensor,
    add_tensor,
    cut_tensor,
    tensor_error,
)
from ggpy.formats.cursor import Cursor
from ggpy.formats.encodings import FLOATS, measure

MAGIC = b"fmgg"

# rwkv.cpp's type id -> ggml's.
_TYPES = {0: 0, 1: 1, 2: 2, 3: 3, 7: 6, 8: 7, 9: 8}

# The header has no architecture. The first of these tensors that is present tells it.
_MARKS = {
    "blocks.0.att.r_k": "rwkv7",
    "blocks.0.att.time_maa_x": "rwkv6",
    "blocks.0.att.ln_x.weight": "rwkv5",
    "blocks.0.att.time_first": "rwkv4",
}

# GGUF's name -> rwkv.cpp's; the first rule that matches applies.
_NAMES = [
    (r"token_embd\.", "emb."),
    (r"token_embd_norm\.", "blocks.0.ln0."),
    (r"output_norm\.", "ln_out."),
    (r"output\.", "head."),
    (r"blk\.(\d+)\.attn_norm\.", r"blocks.\1.ln1."),
    (r"blk\.(\d+)\.attn_norm_2\.", r"blocks.\1.ln2."),
    (r"blk\.(\d+)\.time_mix_ln\.", r"blocks.\1.att.ln_x."),
    (r"blk\.(\d+)\.time_mix_lerp_fused\.weight", r"blocks.\1.att.x_rwkvag"),
    (r"blk\.(\d+)\.time_mix_(.\d|._.)\.weight", r"blocks.\1.att.\2"),
    (r"blk\.(\d+)\.time_mix_", r"blocks.\1.att."),
    (r"blk\.(\d+)\.channel_mix_lerp_k\.weight", r"blocks.\1.ffn.x_k"),
    (r"blk\.(\d+)\.channel_mix_", r"blocks.\1.ffn."),
]


def read(path: Path) -> Checkpoint:
    cursor = Cursor(path)
    _, version, vocabulary, width, layers, _ = cursor.numbers("i", 6)
    if version not in (100, 101):
        raise FileError(f"{path}: rwkv.cpp version {version}; ggpy reads 100 and 101")
    tensors: dict[str, StoredTensor] = {}
    while cursor.remaining:
        tensor = _read_tensor(cursor)
        if version == 100 and tensor.dtype not in FLOATS:
            raise tensor.error("is quantised in version 100's retired layout: quantise it again")
        add_tensor(tensors, tensor)

    architecture = next((name for mark, name in _MARKS.items() if mark in tensors), None)
    if architecture is None:
        raise FileError(f"{path}: truncated or damaged: it has no first layer of any RWKV version")
    settings = {"vocab_size": vocabulary, "embedding_length": width, "block_count": layers}
    if architecture == "rwkv7":
        settings["wkv.head_size"] = tensors["blocks.0.att.r_k"].shape[-1]
    return Checkpoint(
        path,
        architecture,
        Settings(path, settings),
        tensors,
        stored_name=_stored_name,
        tokens_are_bytes=vocabulary == 256,
    )


def _read_tensor(cursor: Cursor) -> StoredTensor:
    cursor.reading = "a tensor's header"
    rank, name_size, type_id = cursor.numbers("i", 3)
    if not 1 <= rank <= 4:
        raise FileError(
            f"{cursor.path}: damaged: a tensor at byte {cursor.position} has {rank} axes"
        )
    shape = cursor.numbers("i", rank)[::-1]
    name = cursor.text(name_size)
    if type_id not in _TYPES:
        raise tensor_error(cursor.path, name, f"has the removed or unknown type {type_id}")
    dtype, size = measure(cursor.path, name, _TYPES[type_id], shape)
    where = slice(cursor.position, cursor.position + size)
    cursor.position = where.stop
    return cut_tensor(cursor.path, cursor.file, name, dtype, shape, where)


def _stored_name(name: str) -> str:
    for pattern, replacement in _NAMES:
        if match := re.match(pattern, name):
            return match.expand(replacement) + name[match.end() :]
    return name
