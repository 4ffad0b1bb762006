"""Folders as transformers saves them, translated to GGUF's names and settings."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from ggpy.errors import FileError
from ggpy.formats import kimi_linear, qwen35, safetensors, translation
from ggpy.formats.checkpoint import Checkpoint, Settings, StoredTensor
from ggpy.formats.files import read_json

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


def read_config(folder: Path) -> Settings:
    path = folder / "config.json"
    if not path.exists():
        raise FileError(f"{folder}: no config.json here; for GGUF or rwkv.cpp, name the file")
    return Settings(path, read_json(path))


def architecture(config: Settings) -> str:
    """GGUF's name for the model's type."""
    model_type = config.get("model_type", str)
    return (qwen35.ARCHITECTURES | kimi_linear.ARCHITECTURES).get(model_type, model_type)


def read(folder: Path, weights: Path | None = None) -> Checkpoint:
    """An architecture with no translation keeps the names and settings of its files."""
    config = read_config(folder)
    config.allow_only("quantization_config")
    is_whole = weights is not None and not re.search(r"-\d+-of-\d+$", weights.stem)
    checkpoint = Checkpoint(
        folder,
        config.get("model_type", str),
        config,
        safetensors.read([weights] if weights and is_whole else safetensors.list_files(folder)),
        stop_tokens=_stop_tokens(folder, config),
        tokenizer_folder=folder,
    )
    translate = _TRANSLATIONS.get(checkpoint.architecture)
    return translate(checkpoint) if translate else checkpoint


def _stop_tokens(folder: Path, config: Settings) -> frozenset[int]:
    path = folder / "generation_config.json"
    tokens = []
    generation = Settings(path, read_json(path) if path.exists() else {})
    for settings in (config, translation.section(config, "text_config"), generation):
        if "eos_token_id" in settings:
            value = settings.values[f"{settings.prefix}eos_token_id"]
            tokens += value if isinstance(value, list) else [value]
            if any(type(token) is not int for token in tokens):
                raise settings.error("eos_token_id", "expected an integer or a list of them")
    return frozenset(tokens)


def _stored_name(name: str) -> str:
    parts = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)(\.\w+)", name)
    if parts is None or parts[2] not in _NAMES:
        return name
    layer, stem, suffix = parts.groups()
    return (f"model.layers.{layer}." if layer else "") + _NAMES[stem] + suffix


def _llama(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.settings
    config.allow_only("hidden_act", "silu", "swish")
    config.allow_only("rope_interleaved", False)
    config.allow_only("partial_rotary_factor", 1)
    config.allow_only("sliding_window")
    _expect(checkpoint, "tie_word_embeddings", False, "lm_head.weight")
    _expect(checkpoint, "attention_bias", True, "model.layers.0.self_attn.q_proj.bias")
    _expect(checkpoint, "mlp_bias", True, "model.layers.0.mlp.up_proj.bias")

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
    # Old checkpoints store RoPE's frequencies, which transformers computes afresh too.
    tensors = {
        name: tensor
        for name, tensor in checkpoint.tensors.items()
        if not name.endswith("rotary_emb.inv_freq")
    }
    return dataclasses.replace(
        checkpoint,
        settings=Settings(config.path, settings),
        tensors=tensors | rope_tensors,
        stored_name=_stored_name,
    )


def _expect(checkpoint: Checkpoint, flag: str, value: bool, name: str) -> None:
    """GGUF tells an option by a tensor's presence, so a missing one must not switch it off."""
    if checkpoint.settings.get(flag, bool, False) == value and name not in checkpoint.tensors:
        raise FileError(f"{checkpoint.path}: tensor {name!r} is missing, but {flag} is {value}")


def _rope(config: Settings, size: int) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    rope = translation.rope_section(config)
    rope.allow_only("partial_rotary_factor", 1)
    # llama.cpp's converter reorders the rows of q and k instead; this way needs no copy.
    settings = translation.rope_settings(config, "llama3")
    settings["rope.mode"] = "neox"
    if translation.rope_kind(config, "llama3") != "llama3":
        return settings, {}
    name = "rope_freqs.weight"
    divisors = _llama3_divisors(rope, settings["rope.freq_base"], size)
    data = divisors.astype(np.float32).view(np.uint8)
    return settings, {name: StoredTensor(config.path, name, "f32", (size // 2,), data)}


def _llama3_divisors(rope: Settings, base: float, size: int) -> np.ndarray:
    """Slow waves are stretched by `factor`, fast ones are kept, and those between are blended."""
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high <= low:
        raise rope.error("high_freq_factor", f"expected more than low_freq_factor, {low}")
    frequencies = base ** -(np.arange(0, size, 2) / size)
    turns = rope.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return 1 / (kept + (1 - kept) / rope.positive("factor"))


_TRANSLATIONS = {
    "llama": _llama,
    **dict.fromkeys(qwen35.ARCHITECTURES, qwen35.translate),
    **dict.fromkeys(kimi_linear.ARCHITECTURES, kimi_linear.translate),
}
