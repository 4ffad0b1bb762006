"""Llama: grouped-query attention with rotary positions, and a SwiGLU feed-forward.

Mistral is the same architecture. Some of its models have a sliding window.
"""

import functools
import math
import re
from typing import Any

import numpy as np

from ggpy.formats.settings import Settings
from ggpy.formats.tensors import Selection, StoredTensor, from_values
from ggpy.llm.checkpoint import decoders, translation
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.lora import Adapter
from ggpy.llm.layers.architecture import Architecture, Weight, Weights, head_sizes, warn_of_ignored
from ggpy.llm.layers.attention import WINDOW, Sizes
from ggpy.llm.layers.decoder import rotary_decoder
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network


def build(file: Loader) -> Network:
    file.settings.allow_only("expert_count", 0)
    return rotary_decoder(file, file.settings.get("rope.mode", str, "normal"))


# Reading transformers' folders.

# GGUF's name -> transformers', without the layer's prefix and the ".weight" or ".bias".
_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    **decoders.NORMS,
    **decoders.ATTENTION,
    **decoders.GLU,
}


def _stored_name(name: str) -> str:
    parts = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)(\.\w+)", name)
    if parts is None or parts[2] not in _NAMES:
        return name
    layer, stem, suffix = parts.groups()
    return (f"model.layers.{layer}." if layer else "") + _NAMES[stem] + suffix


_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def from_transformers(checkpoint: Checkpoint) -> Checkpoint:
    is_llama = checkpoint.settings.get("model_type", str) == "llama"
    defaults = {"max_position_embeddings": 2048} if is_llama else _MISTRAL
    config = decoders.text_config(checkpoint, **defaults)
    config.allow_only("model_type", "llama", "mistral", "ministral")
    config.allow_only("hidden_act", "silu", "swish")
    config.allow_only("rope_interleaved", False)
    config.allow_only("partial_rotary_factor", 1)
    layers = translation.count_layers(config, checkpoint.tensors)
    if is_llama:
        config.allow_only("sliding_window")
        config.allow_only("layer_types", ["full_attention"] * layers)
    is_tied = config.get("tie_word_embeddings", bool, False)
    tensors = translation.decoder_tensors(checkpoint, is_tied)
    tensors = {name: x for name, x in tensors.items() if not name.startswith(translation.TOWERS)}
    translation.check_biases(config, "attention_bias", tensors, "self_attn.q_proj")
    translation.check_biases(config, "mlp_bias", tensors, "mlp.up_proj")

    settings = decoders.sizes(config)
    rope_settings, rope_tensors = _rope(config, settings["attention.key_length"])
    settings |= rope_settings | decoders.windows(config, ["sliding_window" in config] * layers)
    return checkpoint.translated(settings, tensors | rope_tensors, stored_name=_stored_name)


def _rope(config: Settings, size: int) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    rope = translation.rope_section(config)
    rope.allow_only("partial_rotary_factor", 1)
    # llama.cpp's converter reorders the rows of q and k instead; this way needs no copy.
    settings = translation.rope_settings(config, "llama3")
    settings["rope.mode"] = "neox"
    if translation.rope_kind(rope, "llama3") != "llama3":
        return settings, {}
    name = "rope_freqs.weight"
    divisors = _llama3_divisors(config, settings["rope.freq_base"], size)
    return settings, {name: from_values(config.path, name, divisors)}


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
    warn_of_ignored(checkpoint, {WINDOW: 0})
    if checkpoint.is_gguf:
        return {}
    size = checkpoint.settings.size("attention.key_length")
    for name, (stored, is_matrix) in weights.items():
        if re.search(r"\.attn_[qk]\.", name):
            weights[name] = Weight(_reordered(stored, size, to_pairs=True), is_matrix)
    return {"rope.mode": None} | head_sizes(checkpoint)


def from_adapter(checkpoint: Checkpoint, adapter: Adapter) -> Adapter:
    """An adapter of the other format has the rows of q and k in the other order."""
    has_pairs = checkpoint.settings.get("rope.mode", str, "normal") == "normal"
    pairs, size = dict(adapter.pairs), Sizes(checkpoint.settings).head_size
    for name, pair in pairs.items():
        if adapter.is_gguf != has_pairs and re.search(r"\.attn_[qk]\.", name):
            pairs[name] = pair._replace(b=_reordered(pair.b, size, has_pairs))
    return adapter._replace(pairs=pairs)


def _reordered(stored: StoredTensor, size: int, to_pairs: bool) -> StoredTensor:
    if stored.shape[0] % size or size % 2:
        raise stored.error(f"has shape {stored.shape}, which does not fit heads of {size}")
    head = (2, size // 2) if to_pairs else (size // 2, 2)
    return Selection(stored, np.arange(stored.shape[0]).reshape(-1, *head).swapaxes(1, 2).ravel())


_variant = functools.partial(
    Architecture,
    from_transformers=from_transformers,
    export=export,
    lora_modules=decoders.MATRICES,
    from_adapter=from_adapter,
)
ARCHITECTURES = [
    _variant("llama", build, model_types=("llama", "mistral", "ministral")),
    _variant("mistral3", build, model_types=("mistral3",)),  # with a vision tower beside it
]
