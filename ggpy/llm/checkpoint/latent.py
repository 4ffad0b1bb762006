"""Translates multi-head latent attention (MLA) from transformers' layout, and from early GGUF's."""

from typing import Any

import numpy as np

from ggpy.formats import encodings
from ggpy.formats.settings import Settings
from ggpy.formats.tensors import Derived, StoredTensor
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.translation import Translation


def sizes(config: Settings) -> dict[str, Any]:
    rank, shared = config.size("kv_lora_rank"), config.size("qk_rope_head_dim")
    settings = {
        "attention.head_count": config.size("num_attention_heads"),
        "attention.kv_lora_rank": rank,
        "attention.key_length": rank + shared,
        "attention.value_length": rank,
        "attention.key_length_mla": config.size("qk_nope_head_dim") + shared,
        "attention.value_length_mla": config.size("v_head_dim"),
        "rope.dimension_count": shared,
    }
    if "q_lora_rank" in config:
        settings["attention.q_lora_rank"] = config.size("q_lora_rank")
    return settings


def attention(mapping: Translation, block: str, source: str, settings: dict[str, Any]) -> None:
    if "attention.q_lora_rank" in settings:
        mapping.linear(f"{block}.attn_q_a", f"{source}.q_a_proj")
        mapping.vector(f"{block}.attn_q_a_norm.weight", f"{source}.q_a_layernorm.weight")
        mapping.linear(f"{block}.attn_q_b", f"{source}.q_b_proj")
    else:
        mapping.linear(f"{block}.attn_q", f"{source}.q_proj")
    mapping.linear(f"{block}.attn_kv_a_mqa", f"{source}.kv_a_proj_with_mqa")
    mapping.vector(f"{block}.attn_kv_a_norm.weight", f"{source}.kv_a_layernorm.weight")
    if f"{source}.embed_q.weight" in mapping:  # mlx-lm splits kv_b_proj as GGUF does
        mapping.linear(f"{block}.attn_k_b", f"{source}.embed_q")
        mapping.linear(f"{block}.attn_v_b", f"{source}.unembed_out")
        return

    heads, rank = settings["attention.head_count"], settings["attention.kv_lora_rank"]
    own = settings["attention.key_length_mla"] - settings["rope.dimension_count"]
    rows = own + settings["attention.value_length_mla"]
    tensor = mapping.take(f"{source}.kv_b_proj.weight", heads * rows, rank)
    by_head = encodings.float_view(tensor).reshape(heads, rows, rank)
    # The keys' half is transposed, as it multiplies the queries.
    mapping.put(f"{block}.attn_k_b.weight", tensor, by_head[:, :own].swapaxes(1, 2))
    mapping.put(f"{block}.attn_v_b.weight", tensor, by_head[:, own:])


def from_gguf(checkpoint: Checkpoint) -> Checkpoint:
    """Early files have one matrix for keys and values, and the sizes of ordinary attention."""
    settings, tensors = checkpoint.settings, dict(checkpoint.tensors)
    if "attention.key_length_mla" in settings:
        return checkpoint
    heads, rank = settings.size("attention.head_count"), settings.size("attention.kv_lora_rank")
    size, value_size = (settings.size(f"attention.{x}_length") for x in ("key", "value"))
    shared = settings.size("rope.dimension_count")
    for name in [x for x in tensors if x.endswith(".attn_kv_b.weight")]:
        halves = _split(tensors.pop(name), heads, size - shared, value_size, rank)
        tensors |= {name.replace("kv_b", f"{x}_b"): half for x, half in zip("kv", halves)}
    changed = {
        "attention.head_count_kv": 1,
        "attention.key_length": rank + shared,
        "attention.value_length": rank,
        "attention.key_length_mla": size,
        "attention.value_length_mla": value_size,
    }
    return checkpoint.with_settings(changed, tensors=tensors)


def _split(
    both: StoredTensor, heads: int, own: int, value_size: int, rank: int
) -> list[StoredTensor]:
    """The keys' half is transposed, as it multiplies the queries, and so cannot stay quantised."""
    if own < 1 or both.shape != (heads * (own + value_size), rank):
        raise both.error(f"has shape {both.shape}, which does not fit {heads} heads")
    dtype = both.dtype if both.dtype in encodings.FLOATS else "f32"

    def keys(*_: np.ndarray) -> np.ndarray:
        by_head = encodings.float_view(both).reshape(heads, -1, rank)
        return np.ascontiguousarray(by_head[:, :own].swapaxes(1, 2))

    def values(data: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(data.reshape(heads, own + value_size, -1)[:, own:])

    return [
        Derived(both.originals, dtype, (heads, rank, own), keys),
        Derived([both], both.dtype, (heads, value_size, rank), values),
    ]
