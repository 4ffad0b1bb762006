"""Llama: grouped-query attention with rotary positions, and a SwiGLU feed-forward."""

import math
import re
from typing import Any

import numpy as np

from ggpy.errors import FileError
from ggpy.formats.settings import Settings
from ggpy.formats.tensors import Selection, StoredTensor
from ggpy.llm.checkpoint import translation
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.layers.architecture import Architecture, Weight, Weights
from ggpy.llm.layers.blocks import RmsNorm, SwiGlu
from ggpy.llm.layers.decoder import Attention, Layer, Rope, Sizes, decoder
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network


def build(file: Loader) -> Network:
    settings, sizes = file.settings, Sizes(file.settings)
    settings.allow_only("expert_count", 0)
    rope = Rope(file, sizes.head_size, settings.get("rope.mode", str, "normal"))

    def layer(index: int) -> Layer:
        name = f"blk.{index}"
        return Layer(
            RmsNorm(file, f"{name}.attn_norm", sizes.width, sizes.eps),
            Attention(file, f"{name}.attn", sizes, rope),
            RmsNorm(file, f"{name}.ffn_norm", sizes.width, sizes.eps),
            SwiGlu(file, f"{name}.ffn", sizes.width, settings.size("feed_forward_length")),
        )

    return decoder(file, layer, sizes.width, sizes.eps)


# Reading transformers' folders.

# GGUF's name -> transformers', without the layer's prefix and the ".weight" or ".bias".
_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def _stored_name(name: str) -> str:
    parts = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)(\.\w+)", name)
    if parts is None or parts[2] not in _NAMES:
        return name
    layer, stem, suffix = parts.groups()
    return (f"model.layers.{layer}." if layer else "") + _NAMES[stem] + suffix


def from_transformers(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.settings
    config.allow_only("hidden_act", "silu", "swish")
    config.allow_only("rope_interleaved", False)
    config.allow_only("partial_rotary_factor", 1)
    config.allow_only("sliding_window")
    config.allow_only("attention_chunk_size")
    if any(kind != "full_attention" for kind in config.get("layer_types", list, [])):
        raise config.error("layer_types", "ggpy supports only 'full_attention'")
    tensors = translation.decoder_tensors(
        checkpoint, config.get("tie_word_embeddings", bool, False)
    )
    translation.check_biases(config, "attention_bias", tensors, "self_attn.q_proj")
    translation.check_biases(config, "mlp_bias", tensors, "mlp.up_proj")

    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_size = config.size("head_dim", max(1, width // heads))
    if head_size > width * heads or head_size % 2:
        raise FileError(f"{config.path}: heads of size {head_size} are not possible")
    rope_settings, rope_tensors = _rope(config, head_size)
    settings = rope_settings | {
        "vocab_size": config.size("vocab_size"),
        "context_length": config.size("max_position_embeddings", 2048),
        "block_count": config.size("num_hidden_layers"),
        "embedding_length": width,
        "feed_forward_length": config.size("intermediate_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": config.size("num_key_value_heads", heads),
        "attention.key_length": head_size,
        "attention.layer_norm_rms_epsilon": config.positive("rms_norm_eps", 1e-6),
    }
    return checkpoint.translated(settings, tensors | rope_tensors, stored_name=_stored_name)


def _rope(config: Settings, size: int) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    rope = translation.rope_section(config)
    rope.allow_only("partial_rotary_factor", 1)
    # llama.cpp's converter reorders the rows of q and k instead; this way needs no copy.
    settings = translation.rope_settings(config, "llama3")
    settings["rope.mode"] = "neox"
    if translation.rope_kind(config, "llama3") != "llama3":
        return settings, {}
    name = "rope_freqs.weight"
    divisors = _llama3_divisors(config, settings["rope.freq_base"], size)
    data = divisors.astype(np.float32).view(np.uint8)
    return settings, {name: StoredTensor(config.path, name, "f32", (size // 2,), data)}


def _llama3_divisors(config: Settings, base: float, size: int) -> np.ndarray:
    """Low frequencies are divided by `factor`, high ones kept, and those between blended."""
    rope = translation.rope_section(config)
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high <= low:
        raise rope.error("high_freq_factor", f"expected more than low_freq_factor, {low}")
    frequencies = base ** -(np.arange(0, size, 2) / size)
    turns = translation.original_context(config) * frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return 1 / (kept + (1 - kept) / rope.positive("factor"))


def export(checkpoint: Checkpoint, weights: Weights) -> dict[str, Any]:
    """transformers' RoPE rotates a head's halves, and llama.cpp's its pairs: reorder q and k."""
    if checkpoint.is_gguf:
        return {}
    size = checkpoint.settings.size("attention.key_length")
    for name, (stored, is_matrix) in weights.items():
        if re.search(r"\.attn_[qk]\.", name):
            order = np.arange(stored.shape[0]).reshape(-1, 2, size // 2).swapaxes(1, 2).ravel()
            weights[name] = Weight(Selection(stored, order), is_matrix)
    return {"rope.mode": None, "attention.value_length": size, "rope.dimension_count": size}


ARCHITECTURES = [
    Architecture(
        "llama", build, model_types=("llama",), from_transformers=from_transformers, export=export
    )
]
