"""Tiny models, each as the config.json that its publisher would write.

To add one, give it an entry here and run `python -m tests.llm.architectures.record NAME`.
Windows and RoPE's original lengths are short, so that the tests' 56 tokens pass them.
"""

import math
from typing import Any, NamedTuple

VOCABULARY = 264


class Case(NamedTuple):
    config: dict[str, Any]
    # Why llama.cpp cannot give transformers' logits, or its converter a file that has them.
    llama_cpp_lacks: str = ""
    converter_lacks: str = ""


def decoder(model_type, architecture, **changes):
    return {
        "model_type": model_type,
        "architectures": [architecture],
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-3,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    } | changes


def multimodal(model_type, architecture, text, **others):
    text = {key: value for key, value in text.items() if key != "architectures"}
    return {"model_type": model_type, "architectures": [architecture], "text_config": text} | others


def layers(letters):
    return [{"s": "sliding_attention", "f": "full_attention"}[x] for x in letters]


NO_WINDOW = "it ignores this architecture's window"
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

QWEN = {"rope_theta": 500.0, "use_sliding_window": False, "sliding_window": 8}
QWEN2 = decoder("qwen2", "Qwen2ForCausalLM", **QWEN, max_window_layers=1)
QWEN3 = decoder("qwen3", "Qwen3ForCausalLM", **QWEN, head_dim=32, attention_bias=False)
QWEN3_MOE = QWEN3 | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}

MISTRAL = decoder("mistral", "MistralForCausalLM", rope_theta=500.0, sliding_window=None)

PHI3 = decoder("phi3", "Phi3ForCausalLM", rope_theta=500.0, original_max_position_embeddings=512)


def long_rope(original, pairs, kind="longrope"):
    factors = {"short_factor": [1 + 0.1 * x for x in range(pairs)]}
    factors["long_factor"] = [1.0 + 2 * x for x in range(pairs)]
    return {"original_max_position_embeddings": original, "rope_scaling": factors | {"type": kind}}


GEMMA = {"head_dim": 32, "sliding_window": 12, "hidden_activation": "gelu_pytorch_tanh"}
GEMMA3 = decoder("gemma3_text", "Gemma3ForCausalLM", **GEMMA) | {
    "num_hidden_layers": 6,
    "query_pre_attn_scalar": 32,
    "sliding_window_pattern": 6,
    "rope_theta": 5000.0,
    "rope_local_base_freq": 100.0,
    "attn_logit_softcapping": None,
}
GEMMA4 = decoder("gemma4_text", "Gemma4ForCausalLM", **GEMMA) | {
    "global_head_dim": 64,
    "layer_types": layers("sf"),
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": VOCABULARY,
    "num_kv_shared_layers": 0,
    "moe_intermediate_size": None,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 5000.0,
            "partial_rotary_factor": 0.25,
        },
    },
}
GEMMA4_LARGE = GEMMA4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}

GPT_OSS = decoder("gpt_oss", "GptOssForCausalLM") | {
    "head_dim": 32,
    "sliding_window": 12,
    "layer_types": layers("sf"),
    "num_local_experts": 6,
    "num_experts_per_tok": 4,
    "attention_bias": True,
    "swiglu_limit": 7.0,
    "rope_theta": 500.0,
    "rope_scaling": YARN | {"truncate": False, "beta_fast": 32.0, "beta_slow": 1.0},
}
ROUNDED_YARN = {"rope_scaling": YARN | {"truncate": True}}
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}

GPT2 = {
    "model_type": "gpt2",
    "architectures": ["GPT2LMHeadModel"],
    "vocab_size": VOCABULARY,
    "n_embd": 64,
    "n_head": 4,
    "n_layer": 2,
    "n_positions": 256,
    "n_ctx": 256,
    "layer_norm_epsilon": 1e-3,
    "activation_function": "gelu_new",
    "bos_token_id": 1,
    "eos_token_id": 2,
}

SCAN = {"n_groups": 2, "conv_kernel": 4, "chunk_size": 16, "layer_norm_epsilon": 1e-3}
SCAN |= {"time_step_limit": [0.0, math.inf], "use_conv_bias": True, "use_bias": False}
MAMBA2 = SCAN | {
    "model_type": "mamba2",
    "architectures": ["Mamba2ForCausalLM"],
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "expand": 2,
    "num_heads": 8,
    "head_dim": 16,
    "state_size": 32,
    "rms_norm": True,
}
NEMOTRON = decoder("nemotron_h", "NemotronHForCausalLM", **SCAN) | {
    "num_hidden_layers": 4,
    "hybrid_override_pattern": "M-*M",
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 24,
    "ssm_state_size": 32,
    "mlp_hidden_act": "relu2",
    "sliding_window": None,
}
ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True}
UNGROUPED = {"n_routed_experts": 6, "n_group": 1, "topk_group": 1, "n_shared_experts": 1}
NEMOTRON_MOE = NEMOTRON | ROUTED | UNGROUPED | {"hybrid_override_pattern": "ME*E"}
NEMOTRON_MOE |= {"routed_scaling_factor": 2.5, "moe_shared_expert_intermediate_size": 64}

LFM2 = decoder("lfm2", "Lfm2ForCausalLM", rope_theta=500.0, norm_eps=1e-3) | {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "conv_L_cache": 3,
    "conv_bias": False,
    "block_auto_adjust_ff_dim": False,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 32,
}
LFM2_MOE = LFM2 | ROUTED | {"model_type": "lfm2_moe", "architectures": ["Lfm2MoeForCausalLM"]}
LFM2_MOE |= {"num_experts": 6, "num_dense_layers": 1, "use_expert_bias": True}

DEEPSEEK = decoder("deepseek_v3", "DeepseekV3ForCausalLM", **ROUTED, **UNGROUPED) | {
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "rope_theta": 500.0,
}
MSCALE = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32, "beta_slow": 1}

CASES = {
    "qwen2": Case(QWEN2 | {"tie_word_embeddings": True}),
    "qwen2-yarn": Case(QWEN2 | {"rope_scaling": YARN}),
    "qwen2-window": Case(QWEN2 | {"use_sliding_window": True}, NO_WINDOW, NO_WINDOW),
    "qwen3": Case(QWEN3 | {"tie_word_embeddings": True}),
    "qwen3-yarn": Case(QWEN3 | {"rope_scaling": YARN}),
    "qwen3moe": Case(QWEN3_MOE),
    "qwen3moe-dense-layer": Case(
        QWEN3_MOE | {"norm_topk_prob": False, "mlp_only_layers": [0]},
        llama_cpp_lacks="dense layers, and unnormalised weights",
        converter_lacks="norm_topk_prob",
    ),
    "mistral": Case(MISTRAL | {"head_dim": 32}),
    "mistral-window": Case(MISTRAL | {"sliding_window": 12}, NO_WINDOW, NO_WINDOW),
    "mistral-vision": Case(
        multimodal(
            "mistral3",
            "Mistral3ForConditionalGeneration",
            MISTRAL | {"head_dim": 32},
            vision_config=VISION | {"model_type": "pixtral"},
            tie_word_embeddings=False,
        )
    ),
    "ministral": Case(
        decoder("ministral", "MinistralForCausalLM", head_dim=32, sliding_window=12)
        | {"layer_types": layers("fs")},
        llama_cpp_lacks=NO_WINDOW,
        converter_lacks=NO_WINDOW,
    ),
    "phi3": Case(PHI3),
    "phi3-window": Case(PHI3 | {"sliding_window": 12}, llama_cpp_lacks=NO_WINDOW),
    "phi3-long": Case(PHI3 | long_rope(32, 8) | {"sliding_window": 262144}),
    "phi3-short": Case(PHI3 | long_rope(256, 8, "su")),
    "phi4-mini": Case(
        PHI3 | long_rope(32, 6) | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True}
    ),
    "gemma3": Case(GEMMA3),
    "gemma3-vision": Case(
        multimodal(
            "gemma3",
            "Gemma3ForConditionalGeneration",
            GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            vision_config=VISION | {"model_type": "siglip_vision_model"},
            mm_tokens_per_image=4,
        )
    ),
    "gemma3-scalar": Case(
        GEMMA3
        | {"num_hidden_layers": 2, "sliding_window_pattern": 2, "layer_types": layers("sf")}
        | {"query_pre_attn_scalar": 16, "final_logit_softcapping": 3.0},
        converter_lacks="query_pre_attn_scalar, and any pattern of windows but the usual one",
    ),
    "gemma4": Case(
        GEMMA4
        | {"num_hidden_layers": 5, "layer_types": layers("ssfsf"), "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 32, "use_double_wide_mlp": True}
    ),
    "gemma4-large": Case(
        multimodal("gemma4", "Gemma4ForConditionalGeneration", GEMMA4_LARGE)
        | {"vision_config": None, "audio_config": None}
    ),
    "gemma4-unified": Case(
        multimodal(
            "gemma4_unified",
            "Gemma4UnifiedForConditionalGeneration",
            {key: x for key, x in GEMMA4_LARGE.items() if "per_layer" not in key}
            | {"model_type": "gemma4_unified_text"},
        )
    ),
    "gemma4-moe": Case(
        GEMMA4_LARGE
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3}
        | {"moe_intermediate_size": 32}
    ),
    "gpt-oss": Case(GPT_OSS | MXFP4, llama_cpp_lacks="it always rounds the ends of YaRN's ramp"),
    "gpt-oss-rounded": Case(
        GPT_OSS | ROUNDED_YARN, converter_lacks="truncate, which published models turn off"
    ),
    "gpt-oss-floats": Case(GPT_OSS | {"rope_scaling": {"rope_type": "default"}}),
    "gpt2": Case(GPT2),
    "mamba2": Case(MAMBA2 | {"n_groups": 1, "tie_word_embeddings": True}),
    "mamba2-groups": Case(MAMBA2),
    "nemotron-h": Case(NEMOTRON),
    "nemotron-h-moe": Case(NEMOTRON_MOE),
    "nemotron-h-latent": Case(NEMOTRON_MOE | {"moe_latent_size": 32}),
    "lfm2": Case(LFM2),
    "lfm2-adjusted": Case(
        {key: x for key, x in LFM2.items() if key not in ("layer_types", "intermediate_size")}
        | {"full_attn_idxs": [2], "block_ff_dim": 160, "block_auto_adjust_ff_dim": True}
    ),
    "lfm2-moe": Case(LFM2_MOE),
    "deepseek-v3": Case(
        DEEPSEEK | {"n_routed_experts": 20, "n_group": 5, "topk_group": 2, "rope_scaling": MSCALE}
    ),
    "deepseek-unnormalised": Case(DEEPSEEK | {"norm_topk_prob": False}),
    "deepseek-moonlight": Case(
        DEEPSEEK | {"q_lora_rank": None, "n_shared_experts": 2, "rms_norm_eps": 1e-5}
    ),
    "deepseek-k2": Case(
        DEEPSEEK | {"rope_scaling": MSCALE | {"beta_fast": 1.0}},
        llama_cpp_lacks="it ignores YaRN's beta_fast",
    ),
}
