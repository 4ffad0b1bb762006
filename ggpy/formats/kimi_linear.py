"""Kimi-Linear as transformers saves it, in GGUF's names, layouts and settings."""

import dataclasses
from typing import Any

import numpy as np

from ggpy.formats import encodings
from ggpy.formats.settings import Settings
from ggpy.llm.checkpoint import tensor_names, translation
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.translation import Translation, section

ARCHITECTURES = {"kimi_linear": "kimi-linear"}
_SIGMOID = 2
_EXPERT_PARTS = {"gate": "w1", "up": "w3", "down": "w2"}
_DELTA_PROJECTIONS = {
    **{f"attn_{name}": f"{name}_proj" for name in "qkv"},
    **{f"ssm_{name}": f"{name}_proj" for name in ("f_a", "f_b", "g_a", "g_b")},
    "ssm_beta": "b_proj",
}
# Moonshot, transformers and mlx-lm each have names of their own for some tensors.
_NAMES = [
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.mlp\.e_score", ".mlp.gate.e_score"),
    (r"\.forget_gate\.", "."),
    (r"_conv\.conv\.", "_conv1d."),
]
# Moonshot's name -> transformers' own.
_SYNONYMS = {
    "model_max_length": "max_position_embeddings",
    "num_experts": "num_local_experts",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    "moe_renormalize": "norm_topk_prob",
    "num_expert_group": "n_group",
}


def translate(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.settings
    layers = translation.count_layers(config, checkpoint.tensors)
    settings = _settings(config, layers) | _expert_settings(config)

    is_tied = config.get("tie_word_embeddings", bool, False)
    moves = Translation(checkpoint.path, tensor_names.of_decoder(checkpoint, is_tied, _NAMES))
    moves.ends()
    for index, kv_heads in enumerate(settings["attention.head_count_kv"]):
        block, layer = f"blk.{index}", f"model.layers.{index}"
        moves.vector(f"{block}.attn_norm.weight", f"{layer}.input_layernorm.weight")
        moves.vector(f"{block}.ffn_norm.weight", f"{layer}.post_attention_layernorm.weight")
        moves.linear(f"{block}.attn_output", f"{layer}.self_attn.o_proj")
        attention = _latent_attention if kv_heads else _delta_attention
        attention(moves, block, f"{layer}.self_attn", settings)
        is_dense = index < settings["leading_dense_block_count"]
        _feed_forward(moves, block, layer, 0 if is_dense else settings["expert_count"])
    return dataclasses.replace(
        checkpoint,
        architecture="kimi-linear",
        settings=Settings(config.path, settings),
        tensors=moves.finish(),
    )


def _either(config: Settings, key: str) -> str:
    return key if key in config else _SYNONYMS[key]


def _settings(config: Settings, layers: int) -> dict[str, Any]:
    config.allow_only("hidden_act", "silu", "swish")
    config.allow_only("mla_use_nope", True)
    linear, eps = section(config, "linear_attn_config"), config.positive("rms_norm_eps", 1e-5)
    linear.allow_only("gate_lower_bound")
    if "layer_types" in config:
        full = translation.layer_flags(config, "layer_types", "full_attention", "linear_attention")
    else:
        full = [index + 1 in linear.get("full_attn_layers", list) for index in range(layers)]
    rank, shared = config.size("kv_lora_rank"), config.size("qk_rope_head_dim")
    taps = linear.size("short_conv_kernel_size", config.size("linear_conv_kernel_dim", 4))
    settings = translation.inner_norm_settings(eps) | {
        "vocab_size": config.size("vocab_size"),
        "context_length": config.size(_either(config, "model_max_length"), 1 << 20),
        "block_count": layers,
        "embedding_length": config.size("hidden_size"),
        "feed_forward_length": config.size("intermediate_size"),
        "attention.head_count": config.size("num_attention_heads"),
        "attention.head_count_kv": [int(flag) for flag in full],
        "attention.layer_norm_rms_epsilon": eps,
        "attention.kv_lora_rank": rank,
        "attention.key_length": rank + shared,
        "attention.value_length": rank,
        "attention.key_length_mla": config.size("qk_nope_head_dim") + shared,
        "attention.value_length_mla": config.size("v_head_dim"),
        "rope.dimension_count": shared,
        "ssm.conv_kernel": taps,
        "kda.head_dim": linear.size("head_dim", config.size("linear_head_dim", 128)),
    }
    if "q_lora_rank" in config:
        settings["attention.q_lora_rank"] = config.size("q_lora_rank")
    return settings


def _expert_settings(config: Settings) -> dict[str, Any]:
    config.allow_only(_either(config, "moe_renormalize"), True)
    config.allow_only(_either(config, "num_expert_group"), 1)
    config.allow_only("moe_router_activation_func", "sigmoid")
    config.allow_only("moe_layer_freq", 1)
    leading = config.get("first_k_dense_replace", int, 1)
    if "mlp_layer_types" in config:
        dense = translation.layer_flags(config, "mlp_layer_types", "dense", "sparse")
        leading = sum(dense)
        if any(dense[leading:]):
            raise config.error("mlp_layer_types", "ggpy supports dense layers only at the start")
    return {
        "leading_dense_block_count": leading,
        "expert_count": config.size(_either(config, "num_experts")),
        "expert_used_count": config.size(_either(config, "num_experts_per_token")),
        "expert_shared_count": config.get(_either(config, "num_shared_experts"), int, 1),
        "expert_feed_forward_length": config.size("moe_intermediate_size"),
        "expert_weights_scale": config.positive("routed_scaling_factor"),
        "expert_gating_func": _SIGMOID,
    }


def _delta_attention(moves: Translation, block: str, source: str, settings: dict[str, Any]) -> None:
    for name, own in _DELTA_PROJECTIONS.items():
        moves.linear(f"{block}.{name}", f"{source}.{own}")
    rates = moves.take(f"{source}.A_log")
    values = -np.exp(encodings.to_f32(rates)).reshape(1, 1, -1, 1)
    moves.put(f"{block}.ssm_a", rates, values)
    channels, taps = values.size * settings["kda.head_dim"], settings["ssm.conv_kernel"]
    if f"{source}.conv1d.weight" in moves:
        tensors = [moves.taps(f"{source}.conv1d.weight", 3 * channels, taps)] * 3
        parts = np.split(encodings.to_f32(tensors[0]).reshape(-1), 3)
    else:
        tensors = [moves.taps(f"{source}.{name}_conv1d.weight", channels, taps) for name in "qkv"]
        parts = list(map(encodings.to_f32, tensors))
    for name, tensor, part in zip("qkv", tensors, parts):
        moves.put(f"{block}.ssm_conv1d_{name}.weight", tensor, part.reshape(1, channels, 1, taps))
    moves.vector(f"{block}.ssm_dt.bias", f"{source}.dt_bias")
    moves.vector(f"{block}.ssm_norm.weight", f"{source}.o_norm.weight")


def _latent_attention(
    moves: Translation, block: str, source: str, settings: dict[str, Any]
) -> None:
    if "attention.q_lora_rank" in settings:
        moves.linear(f"{block}.attn_q_a", f"{source}.q_a_proj")
        moves.vector(f"{block}.attn_q_a_norm.weight", f"{source}.q_a_layernorm.weight")
        moves.linear(f"{block}.attn_q_b", f"{source}.q_b_proj")
    else:
        moves.linear(f"{block}.attn_q", f"{source}.q_proj")
    moves.linear(f"{block}.attn_kv_a_mqa", f"{source}.kv_a_proj_with_mqa")
    moves.vector(f"{block}.attn_kv_a_norm.weight", f"{source}.kv_a_layernorm.weight")
    if f"{source}.embed_q.weight" in moves:  # mlx-lm splits kv_b_proj as GGUF does
        moves.linear(f"{block}.attn_k_b", f"{source}.embed_q")
        moves.linear(f"{block}.attn_v_b", f"{source}.unembed_out")
        return

    heads, rank = settings["attention.head_count"], settings["attention.kv_lora_rank"]
    own = settings["attention.key_length_mla"] - settings["rope.dimension_count"]
    rows = own + settings["attention.value_length_mla"]
    tensor = moves.take(f"{source}.kv_b_proj.weight", heads * rows, rank)
    by_head = encodings.float_view(tensor).reshape(heads, rows, rank)
    # The keys' half is turned round, as it multiplies the queries.
    moves.put(f"{block}.attn_k_b.weight", tensor, by_head[:, :own].swapaxes(1, 2))
    moves.put(f"{block}.attn_v_b.weight", tensor, by_head[:, own:])


def _feed_forward(moves: Translation, block: str, layer: str, experts: int) -> None:
    source = f"{layer}.mlp"
    if not experts:
        moves.swiglu(block, source)
        return
    moves.vector(f"{block}.ffn_gate_inp.weight", f"{source}.gate.weight")
    moves.vector(f"{block}.exp_probs_b.bias", f"{source}.gate.e_score_correction_bias")
    moves.experts(block, f"{source}.experts", experts, _EXPERT_PARTS)
    if f"{source}.shared_experts.up_proj.weight" in moves:
        moves.swiglu(block, f"{source}.shared_experts", "_shexp")
