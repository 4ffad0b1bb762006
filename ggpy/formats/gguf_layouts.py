"""The ways in which Ollama and llama.cpp's converters lay out Qwen's hybrids, read as one."""

import dataclasses
import re
from typing import Any

from ggpy.formats.settings import Settings
from ggpy.formats.tensors import StoredTensor, Tensors
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.tensor_names import renamed

_QWEN = ("qwen35", "qwen35moe", "qwen3next")
_BUNDLED = ("v.", "mm.", "mtp.")  # Ollama keeps the vision tower and the MTP head in the same file
_KV_HEADS = "attention.head_count_kv"


def standardise(checkpoint: Checkpoint) -> Checkpoint:
    """Nothing is copied: a joined matrix is cut between two rows, where no block is split."""
    if checkpoint.architecture not in _QWEN:
        return checkpoint
    settings = checkpoint.settings
    own = {name: x for name, x in checkpoint.tensors.items() if not name.startswith(_BUNDLED)}
    tensors: Tensors = {}
    for name, tensor in renamed(own, [(r"\.ssm_dt$", ".ssm_dt.bias")]).items():
        for part, piece in _parts(settings, name, tensor).items():
            if tensors.setdefault(part, piece) is not piece:
                raise piece.error(f"has the same place as {tensors[part].name!r}")
    changed = {settings.prefix + key: value for key, value in _layer_settings(settings).items()}
    settings = dataclasses.replace(settings, values={**settings.values, **changed})
    return dataclasses.replace(checkpoint, settings=settings, tensors=tensors)


def _parts(settings: Settings, name: str, tensor: StoredTensor) -> Tensors:
    joined = re.fullmatch(r"(blk\.\d+)\.(attn_qkv_gate|ssm_beta_alpha)\.weight", name)
    if joined is None:
        return {name: tensor}
    heads, size = settings.size("ssm.time_step_rank"), settings.size("ssm.state_size")
    channels = (2 * settings.size("ssm.group_count") + heads) * size
    rows = {"ssm_beta": heads, "ssm_alpha": heads}
    if joined[2] == "attn_qkv_gate":
        rows = {"attn_qkv": channels, "attn_gate": heads * size}
    total = sum(rows.values())
    if tensor.shape[:-1] != (total,):
        raise tensor.error(f"has shape {tensor.shape}, but the settings call for {total} rows")
    parts, data = {}, tensor.data.reshape(total, -1)
    for part, count in rows.items():
        parts[f"{joined[1]}.{part}.weight"] = dataclasses.replace(
            tensor, shape=(count, tensor.shape[-1]), data=data[:count].reshape(-1)
        )
        data = data[count:]
    return parts


def _layer_settings(settings: Settings) -> dict[str, Any]:
    """Ollama lists each layer's KV heads, with 0 for a delta net."""
    counts = settings.values.get(settings.prefix + _KV_HEADS)
    if not isinstance(counts, list):
        return {}
    if len(sizes := set(counts) - {0}) != 1:
        raise settings.error(_KV_HEADS, "expected one count for all the layers that attend")
    changed = {_KV_HEADS: sizes.pop()}
    if 0 in counts and "attention.recurrent_layers" not in settings:
        changed["attention.recurrent_layers"] = [count == 0 for count in counts]
        changed["full_attention_interval"] = counts.index(changed[_KV_HEADS]) + 1
    return changed
