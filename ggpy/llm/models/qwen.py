"""Qwen2 and Qwen2.5, Qwen3 and Qwen3-MoE.

Qwen2's queries, keys and values have biases. Qwen3 has norms of the queries and keys instead.
"""

import functools
from typing import Any

from ggpy.formats.settings import Settings
from ggpy.llm.checkpoint import decoders, translation
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.layers.architecture import Architecture, Weights, head_sizes, warn_of_ignored
from ggpy.llm.layers.attention import WINDOW, Attention, QkNormAttention
from ggpy.llm.layers.decoder import FeedForward, dense_feed_forward, rotary_decoder
from ggpy.llm.layers.experts import Experts, Router, UnnormalisedRouter
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network


def build(file: Loader, attention: type[Attention] = QkNormAttention) -> Network:
    return rotary_decoder(file, "neox", attention, _feed_forward)


def _feed_forward(file: Loader, block: str, width: int) -> FeedForward:
    if f"{block}.ffn_gate_inp.weight" not in file:
        return dense_feed_forward(file, block, width)
    router = Router if file.settings.get("expert_weights_norm", bool, True) else UnnormalisedRouter
    return Experts(file, block, width, router(file, block, width))


def from_transformers(checkpoint: Checkpoint) -> Checkpoint:
    architecture = checkpoint.architecture
    defaults = {"max_position_embeddings": 32768, "sliding_window": 4096}
    defaults |= {"head_dim": 128} if architecture == "qwen3" else {}
    config = decoders.text_config(checkpoint, **defaults)
    config.allow_only("hidden_act", "silu", "swish")
    config.allow_only("dual_chunk_attention_config")
    layers = range(translation.count_layers(config, checkpoint.tensors))
    settings = decoders.sizes(config) | translation.rope_settings(config)
    settings |= _windows(config, layers, architecture)
    if architecture == "qwen3moe":
        settings |= _expert_settings(config)

    mapping = decoders.mapping(checkpoint, config)
    norms = decoders.NORMS | ({} if architecture == "qwen2" else decoders.QK_NORMS)
    for index in layers:
        decoders.layer(mapping, index, norms | decoders.ATTENTION)
        if architecture == "qwen3moe" and _has_experts(config, index):
            parts, mlp = ("gate_proj", "up_proj", "down_proj"), f"model.layers.{index}.mlp"
            mapping.experts(f"blk.{index}", mlp, settings["expert_count"], parts)
        else:
            decoders.layer(mapping, index, decoders.GLU)
    return checkpoint.translated(settings, mapping.finish())


def _windows(config: Settings, layers: range, architecture: str) -> dict[str, Any]:
    """Published configs name a window, and leave it off."""
    if not config.get("use_sliding_window", bool, False) or "sliding_window" not in config:
        config.allow_only("layer_types", ["full_attention"] * len(layers))
        return {}
    first = 0 if architecture == "qwen3moe" else config.get("max_window_layers", int, 28)
    return decoders.windows(config, [index >= first for index in layers])


def _expert_settings(config: Settings) -> dict[str, Any]:
    count = "num_experts" if "num_experts" in config else "num_local_experts"
    return {
        "expert_count": config.size(count),
        "expert_used_count": config.size("num_experts_per_tok"),
        "expert_feed_forward_length": config.size("moe_intermediate_size"),
        "expert_weights_norm": config.get("norm_topk_prob", bool, False),
    }


def _has_experts(config: Settings, index: int) -> bool:
    is_listed = index in config.get("mlp_only_layers", list, [])
    return not is_listed and (index + 1) % config.size("decoder_sparse_step", 1) == 0


def export(checkpoint: Checkpoint, weights: Weights) -> dict[str, Any]:
    warn_of_ignored(checkpoint, {WINDOW: 0, "expert_weights_norm": True})
    return head_sizes(checkpoint)


_variant = functools.partial(
    Architecture, from_transformers=from_transformers, export=export, lora_modules=decoders.MATRICES
)
ARCHITECTURES = [
    _variant("qwen2", functools.partial(build, attention=Attention), model_types=("qwen2",)),
    _variant("qwen3", build, model_types=("qwen3",)),
    _variant("qwen3moe", build, model_types=("qwen3_moe",)),
]
