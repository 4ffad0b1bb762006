"""Translates what transformers' models with state-space layers have in common."""

import math
from typing import Any

import numpy as np

from ggpy.formats import encodings
from ggpy.formats.settings import Settings
from ggpy.llm.checkpoint import translation
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.translation import WRAPPERS, Translation

_NAMES = [
    (WRAPPERS + r"backbone\.", "model."),
    (r"^model\.embeddings?\.", "model.embed_tokens."),
    (r"^model\.norm_f\.", "model.norm."),
]
LORA_MODULES = {"ssm_in": "mixer.in_proj"}  # PEFT refuses the other projection


def mapping(checkpoint: Checkpoint) -> Translation:
    """A translation that has done the embedding and the head."""
    config = checkpoint.settings
    is_tied = config.get("tie_word_embeddings", bool, False)
    tensors = translation.decoder_tensors(checkpoint, is_tied, _NAMES)
    translation.check_biases(config, "use_conv_bias", tensors, "mixer.conv1d")
    translation.check_biases(config, "use_bias", tensors, "mixer.in_proj")
    translation.check_biases(config, "mlp_bias", tensors, "mixer.up_proj")
    result = Translation(checkpoint.path, tensors)
    result.embedding_and_head()
    return result


def sizes(config: Settings, heads: int, head_size: int, state_size: int) -> dict[str, Any]:
    # transformers 5 writes an infinity as an object.
    config.allow_only("time_step_limit", [0, math.inf], [0, {"__float__": "Infinity"}])
    return {
        "vocab_size": config.size("vocab_size"),
        "embedding_length": config.size("hidden_size"),
        "attention.layer_norm_rms_epsilon": config.positive("layer_norm_epsilon", 1e-5),
        "ssm.conv_kernel": config.size("conv_kernel", 4),
        "ssm.inner_size": heads * head_size,
        "ssm.state_size": state_size,
        "ssm.time_step_rank": heads,
        "ssm.group_count": config.size("n_groups", 8),
    }


def mixer(mapping: Translation, block: str, source: str, settings: dict[str, Any]) -> None:
    heads, groups = settings["ssm.time_step_rank"], settings["ssm.group_count"]
    inner, count = settings["ssm.inner_size"], settings["ssm.conv_kernel"]
    channels = inner + 2 * groups * settings["ssm.state_size"]
    mapping.linear(f"{block}.ssm_in", f"{source}.in_proj")
    mapping.linear(f"{block}.ssm_out", f"{source}.out_proj")
    mapping.convolution(f"{block}.ssm_conv1d", f"{source}.conv1d", channels, count)
    mapping.vector(f"{block}.ssm_dt.bias", f"{source}.dt_bias")
    rates, skip = mapping.take(f"{source}.A_log", heads), mapping.take(f"{source}.D", heads)
    mapping.put(f"{block}.ssm_a", rates, -np.exp(encodings.to_f32(rates)).reshape(heads, 1))
    mapping.put(f"{block}.ssm_d", skip, encodings.to_f32(skip).reshape(heads, 1))
    norm = mapping.take(f"{source}.norm.weight", groups, max(1, inner // groups))
    mapping.put(f"{block}.ssm_norm.weight", norm, encodings.to_f32(norm).reshape(groups, -1))
