"""Tiny random hybrid models as transformers saves them, and their GGUF layouts."""

import ml_dtypes
import numpy as np

from ggpy.formats.encodings import to_f32
from ggpy.llm import reading
from tests.formats.writers import write_folder, write_gguf
from tests.llm.tiny import VOCABULARY, Weights

WIDTH, HIDDEN, EXPERTS = 64, 32, 6
LINEAR, FULL = "linear_attention", "full_attention"
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "moe_intermediate_size": HIDDEN,
    "num_experts": EXPERTS,
    "num_hidden_layers": 3,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-6,
    "pad_token_id": None,
}
QWEN = COMMON | {
    "layer_types": [LINEAR, FULL, LINEAR],
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 3,
    "num_experts_per_tok": 2,
    "shared_expert_intermediate_size": 64,
}
QWEN35 = QWEN | {"rope_parameters": QWEN["rope_parameters"] | {"mrope_section": [3, 3, 2]}}
KIMI = COMMON | {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "linear_attn_config": {
        "full_attn_layers": [2],
        "kda_layers": [1, 3],
        "num_heads": 2,
        "head_dim": 32,
        "short_conv_kernel_size": 5,
    },
    "first_k_dense_replace": 1,
    "num_experts_per_token": 2,
    "num_shared_experts": 2,
    "routed_scaling_factor": 1.7,
}
CONFIGS = {
    "qwen35": QWEN35 | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen35moe": QWEN35 | {"model_type": "qwen3_5_moe_text"},
    "qwen3next": QWEN | {"model_type": "qwen3_next"},
    "kimi-linear": KIMI | {"model_type": "kimi_linear"},
}


def make(architecture, **changes):
    """A config and weights. BF16 holds the weights exactly."""
    config, weights = CONFIGS[architecture] | changes, Weights()
    is_kimi = architecture == "kimi-linear"
    weights.add_matrix("model.embed_tokens", VOCABULARY, WIDTH)
    if not config.get("tie_word_embeddings"):
        weights.add_matrix("lm_head", VOCABULARY, WIDTH)
    weights.add_vector("model.norm.weight", WIDTH, is_kimi)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        for name in ("input", "post_attention"):
            weights.add_vector(f"{layer}.{name}_layernorm.weight", WIDTH, is_kimi)
        (_add_kimi_layer if is_kimi else _add_qwen_layer)(weights, layer, config, index)
    if config.get("mtp_num_hidden_layers"):
        _add_mtp(weights, config)
    return config, {n: x.astype(ml_dtypes.bfloat16).astype(np.float32) for n, x in weights.items()}


def _add_mtp(weights, config):
    weights.add_matrix("mtp.fc", WIDTH, 2 * WIDTH)
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        weights.add_vector(f"mtp.{name}.weight", WIDTH)
    for name in ("input", "post_attention"):
        weights.add_vector(f"mtp.layers.0.{name}_layernorm.weight", WIDTH)
    _add_qwen_layer(weights, "mtp.layers.0", config | {"layer_types": [FULL]}, 0)


def _add_swiglu(weights, name, hidden, parts=("gate_proj", "up_proj", "down_proj")):
    for part, shape in zip(parts, [(hidden, WIDTH), (hidden, WIDTH), (WIDTH, hidden)]):
        weights.add_matrix(f"{name}.{part}", *shape)


def _add_qwen_layer(weights, layer, config, index):
    if config["layer_types"][index] == FULL:
        name, size = f"{layer}.self_attn", config["head_dim"]
        query, key = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
        for part, rows in {"q": 2 * query, "k": key, "v": key}.items():
            weights.add_matrix(f"{name}.{part}_proj", rows, WIDTH)
        weights.add_matrix(f"{name}.o_proj", WIDTH, query)
        weights.add_vector(f"{name}.q_norm.weight", size)
        weights.add_vector(f"{name}.k_norm.weight", size)
    else:
        name, size = f"{layer}.linear_attn", config["linear_key_head_dim"]
        heads = config["linear_num_value_heads"]
        channels = (2 * config["linear_num_key_heads"] + heads) * size
        inputs = {"qkv": channels, "z": heads * size, "b": heads, "a": heads}
        if config["model_type"] == "qwen3_next":
            inputs = {"qkvz": channels + heads * size, "ba": 2 * heads}
        for part, rows in inputs.items():
            weights.add_matrix(f"{name}.in_proj_{part}", rows, WIDTH)
        weights.add_vector(f"{name}.conv1d.weight", (channels, 1, config["linear_conv_kernel_dim"]))
        weights.add_vector(f"{name}.A_log", heads, -2)
        weights.add_vector(f"{name}.dt_bias", heads)
        weights.add_vector(f"{name}.norm.weight", size, 1)
        weights.add_matrix(f"{name}.out_proj", WIDTH, heads * size)
    name = f"{layer}.mlp"
    if config["model_type"] == "qwen3_5_text":
        _add_swiglu(weights, name, config["intermediate_size"])
        return
    weights.add_matrix(f"{name}.gate", EXPERTS, WIDTH)
    weights.add_matrix(f"{name}.shared_expert_gate", 1, WIDTH)
    _add_swiglu(weights, f"{name}.shared_expert", config["shared_expert_intermediate_size"])
    for expert in range(EXPERTS):
        _add_swiglu(weights, f"{name}.experts.{expert}", HIDDEN)


def _add_kimi_layer(weights, layer, config, index):
    name, linear = f"{layer}.self_attn", config["linear_attn_config"]
    if index + 1 in linear["full_attn_layers"]:
        heads, rank = config["num_attention_heads"], config["kv_lora_rank"]
        own, shared, value = (config[f"{n}_head_dim"] for n in ("qk_nope", "qk_rope", "v"))
        if low := config.get("q_lora_rank"):
            weights.add_matrix(f"{name}.q_a_proj", low, WIDTH)
            weights.add_vector(f"{name}.q_a_layernorm.weight", low, 1)
            weights.add_matrix(f"{name}.q_b_proj", heads * (own + shared), low)
        else:
            weights.add_matrix(f"{name}.q_proj", heads * (own + shared), WIDTH)
        weights.add_matrix(f"{name}.kv_a_proj_with_mqa", rank + shared, WIDTH)
        weights.add_vector(f"{name}.kv_a_layernorm.weight", rank, 1)
        weights.add_matrix(f"{name}.kv_b_proj", heads * (own + value), rank)
        weights.add_matrix(f"{name}.o_proj", WIDTH, heads * value)
    else:
        heads, size, taps = (linear[n] for n in ("num_heads", "head_dim", "short_conv_kernel_size"))
        for part in "qkv":
            weights.add_matrix(f"{name}.{part}_proj", heads * size, WIDTH)
            weights.add_vector(f"{name}.{part}_conv1d.weight", (heads * size, 1, taps))
        for part in "fg":
            weights.add_matrix(f"{name}.{part}_a_proj", size, WIDTH)
            weights.add_matrix(f"{name}.{part}_b_proj", heads * size, size)
        weights.add_matrix(f"{name}.b_proj", heads, WIDTH)
        weights.add_vector(f"{name}.A_log", (1, 1, heads, 1), -2)
        weights.add_vector(f"{name}.dt_bias", heads * size)
        weights.add_vector(f"{name}.o_norm.weight", size, 1)
        weights.add_matrix(f"{name}.o_proj", WIDTH, heads * size)
    if index < config["first_k_dense_replace"]:
        _add_swiglu(weights, f"{layer}.mlp", config["intermediate_size"])
        return
    name = f"{layer}.block_sparse_moe"
    weights.add_matrix(f"{name}.gate", EXPERTS, WIDTH)
    weights.add_vector(f"{name}.gate.e_score_correction_bias", EXPERTS)
    _add_swiglu(weights, f"{name}.shared_experts", config["num_shared_experts"] * HIDDEN)
    for expert in range(EXPERTS):
        _add_swiglu(weights, f"{name}.experts.{expert}", HIDDEN, ("w1", "w3", "w2"))


def write(folder, config, weights, *layouts):
    """A GGUF of the model, after each of the `layouts` has changed its settings and tensors."""
    checkpoint = reading.read(write_folder(folder / "source", config, weights))
    settings = dict(checkpoint.settings.values) | {"tokenizer.ggml.model": "none"}
    tensors = {name: to_f32(tensor) for name, tensor in checkpoint.tensors.items()}
    for layout in layouts:
        layout(settings, tensors)
    return write_gguf(folder / "model.gguf", checkpoint.architecture, settings, tensors)


def _join(tensors, name, parts, axis):
    for block in {name.rsplit(".", 2)[0] for name in tensors if f".{parts[-1]}." in name}:
        each = [tensors.pop(f"{block}.{part}.weight") for part in parts]
        tensors[f"{block}.{name}.weight"] = np.concatenate(each, axis)


def fused_experts(settings, tensors):
    _join(tensors, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], 1)


def fused_qkv(settings, tensors):
    _join(tensors, "attn_qkv", ["attn_q", "attn_k", "attn_v"], 0)


def three_sections(settings, tensors):
    settings["rope.dimension_sections"] = settings["rope.dimension_sections"][:3]


def interval_only(settings, tensors):
    del settings["attention.recurrent_layers"]


def mtp_block(settings, tensors):
    block = f"blk.{settings['block_count']}."
    settings["block_count"] += 1
    settings["nextn_predict_layers"] = 1
    settings["attention.recurrent_layers"] = [*settings["attention.recurrent_layers"], False]
    tensors |= {n.replace("blk.1.", block): x for n, x in tensors.items() if "blk.1." in n}
    tensors[f"{block}nextn.eh_proj.weight"] = np.ones((WIDTH, 2 * WIDTH), np.float32)
    tensors |= {f"{block}nextn.{n}norm.weight": np.ones(WIDTH, np.float32) for n in "eh"}


def packed_inputs(settings, tensors):
    """As in the first files of Qwen3-Next."""
    groups = settings["ssm.group_count"]
    keys = groups * settings["ssm.state_size"]
    for block in ("blk.0", "blk.2"):
        parts = np.split(tensors.pop(f"{block}.attn_qkv.weight"), [keys, 2 * keys])
        parts.append(tensors.pop(f"{block}.attn_gate.weight"))
        by_head = np.concatenate([part.reshape(groups, -1, WIDTH) for part in parts], 1)
        tensors[f"{block}.ssm_in.weight"] = by_head.reshape(-1, WIDTH)


LAYOUTS = {
    "qwen35-mtp": ("qwen35", mtp_block),
    "qwen35-qkv-sections": ("qwen35", fused_qkv, three_sections, interval_only),
    "qwen35moe-fused": ("qwen35moe", fused_experts),
    "qwen3next-packed": ("qwen3next", packed_inputs, fused_experts),
    "kimi-qkv": ("kimi-linear", fused_qkv),
}
