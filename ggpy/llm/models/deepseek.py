"""DeepSeek-V3 and R1, Kimi K2 and Moonlight: latent attention (MLA), and groups of experts."""

import dataclasses
from typing import Any

from ggpy.formats.settings import Settings
from ggpy.llm.checkpoint import decoders, latent, translation
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.layers.architecture import Architecture, Weights, untie, warn_of_ignored
from ggpy.llm.layers.blocks import RmsNorm, SwiGlu
from ggpy.llm.layers.decoder import Layer, decoder
from ggpy.llm.layers.delta import inner_eps
from ggpy.llm.layers.experts import SigmoidRouter, SparseFeedForward
from ggpy.llm.layers.latent import LatentAttention
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network
from ggpy.llm.layers.rope import LOG_MULTIPLIER, rope_and_score_gain


def build(file: Loader) -> Network:
    settings = file.settings
    if "expert_gating_func" not in settings:
        raise settings.error("expert_gating_func", "ggpy has V3's sigmoid, and not V2's softmax")
    width = settings.size("embedding_length")
    eps = inner_eps(file, settings.positive("attention.layer_norm_rms_epsilon"))
    normalises = settings.get("expert_weights_norm", bool, False)
    rope, gain = rope_and_score_gain(settings, settings.size("attention.key_length_mla"))

    def layer(index: int) -> Layer:
        name = f"blk.{index}"
        return Layer(
            RmsNorm(file, f"{name}.attn_norm", width),
            LatentAttention(file, f"{name}.attn", width, eps, rope, gain),
            RmsNorm(file, f"{name}.ffn_norm", width),
            SwiGlu(file, f"{name}.ffn", width, settings.size("feed_forward_length"))
            if index < settings.get("leading_dense_block_count", int, 0)
            else SparseFeedForward(file, name, width, SigmoidRouter(file, name, width, normalises)),
        )

    return decoder(file, layer, width)


# Reading transformers' folders.

_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}
_MATRICES = decoders.GLU | {
    "attn_q": "self_attn.q_proj",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{x}_shexp": f"mlp.shared_experts.{x}_proj" for x in ("gate", "up", "down")},
}


def from_transformers(checkpoint: Checkpoint) -> Checkpoint:
    config = decoders.text_config(checkpoint, q_lora_rank=1536, max_position_embeddings=4096)
    config.allow_only("hidden_act", "silu", "swish")
    config.allow_only("rope_interleave", True)
    config.allow_only("scoring_func", "sigmoid")
    config.allow_only("topk_method", "noaux_tc")
    config.allow_only("moe_layer_freq", 1)
    layers = translation.count_layers(config, checkpoint.tensors)
    eps = config.positive("rms_norm_eps", 1e-6)
    settings = latent.sizes(config) | _rope_settings(config) | translation.inner_norm_settings(eps)
    settings |= decoders.routed_experts(config, groups=8, used_groups=4, scale=2.5) | {
        "vocab_size": config.size("vocab_size"),
        "context_length": config.size("max_position_embeddings"),
        "block_count": layers,
        "embedding_length": config.size("hidden_size"),
        "feed_forward_length": config.size("intermediate_size"),
        "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": eps,
        "leading_dense_block_count": config.get("first_k_dense_replace", int, 3),
        "expert_shared_count": config.get("n_shared_experts", int, 1),
    }

    mapping = decoders.mapping(checkpoint, config, biased="self_attn.kv_a_proj_with_mqa")
    for index in range(layers):
        block, mlp = f"blk.{index}", f"model.layers.{index}.mlp"
        decoders.layer(mapping, index, decoders.NORMS | {"attn_output": "self_attn.o_proj"})
        latent.attention(mapping, block, f"model.layers.{index}.self_attn", settings)
        if index < settings["leading_dense_block_count"]:
            mapping.swiglu(block, mlp)
        else:
            parts = ("gate_proj", "up_proj", "down_proj")
            mapping.biased_experts(block, mlp, settings["expert_count"], parts)
    is_drafting = config.get("num_nextn_predict_layers", int, 1) > 0
    ignored = [f"model.layers.{layers}."] if is_drafting else []  # the MTP head
    return checkpoint.translated(settings, mapping.finish(*ignored))


def _rope_settings(config: Settings) -> dict[str, Any]:
    """With `mscale` equal to `mscale_all_dim`, YaRN scales the scores and not the rotated part."""
    rope = translation.rope_section(config)
    if translation.rope_kind(rope) != "yarn":
        rope.allow_only("mscale_all_dim", 0)
        return translation.rope_settings(config)
    mscale = rope.positive("mscale_all_dim")
    if rope.positive("mscale") != mscale:
        raise rope.error("mscale", f"ggpy supports only that of mscale_all_dim, {mscale}")
    rope.allow_only("truncate", True)
    own = {rope.prefix + key: None for key in ("mscale", "mscale_all_dim", *_BETAS)}
    rest = dataclasses.replace(rope, values={**rope.values, **own})
    betas = {f"rope.scaling.yarn_{key}": rope.positive(key, x) for key, x in _BETAS.items()}
    return translation.rope_settings(config, rope=rest) | betas | {LOG_MULTIPLIER: 0.1 * mscale}


def export(checkpoint: Checkpoint, weights: Weights) -> dict[str, Any]:
    warn_of_ignored(checkpoint, {f"rope.scaling.yarn_{key}": x for key, x in _BETAS.items()})
    untie(weights)
    return {"attention.q_lora_rank": checkpoint.settings.get("attention.q_lora_rank", int, 0)}


ARCHITECTURES = [
    Architecture(
        "deepseek2",
        build,
        model_types=("deepseek_v3", "kimi_k2"),
        from_transformers=from_transformers,
        from_gguf=latent.from_gguf,
        pretokenizer="kimi-k2",
        export=export,
        lora_modules=_MATRICES,
    )
]
