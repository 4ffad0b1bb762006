"""Qwen3.5 and Qwen3-Next as transformers saves them, in GGUF's names, layouts and settings."""

import dataclasses
from typing import Any

import numpy as np

from ggpy.formats import encodings
from ggpy.formats.settings import Settings
from ggpy.formats.tensors import Selection, Tensors
from ggpy.llm.checkpoint import tensor_names, translation
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.translation import Translation, section

ARCHITECTURES = {
    "qwen3_5": "qwen35",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
}
_DRAFTING_AND_VISION = ("mtp.", "visual.", "vision_tower.")
_EXPERT_PARTS = {part: f"{part}_proj" for part in ("gate", "up", "down")}


def translate(checkpoint: Checkpoint) -> Checkpoint:
    architecture, outer = ARCHITECTURES[checkpoint.architecture], checkpoint.settings
    config = section(outer, "text_config") if "text_config" in outer else outer
    layers = translation.count_layers(config, checkpoint.tensors)
    settings = _settings(config) | _attention_settings(config, architecture)
    settings |= _layer_settings(config, layers) | _feed_forward_settings(config, architecture)

    is_tied = any(each.get("tie_word_embeddings", bool, False) for each in (outer, config))
    tensors = tensor_names.of_decoder(checkpoint, is_tied)
    translation.check_biases(config, "attention_bias", tensors, "self_attn.q_proj")
    moves, offset = Translation(checkpoint.path, tensors), _norm_offset(tensors)
    moves.ends(offset)
    for index, is_recurrent in enumerate(settings["attention.recurrent_layers"]):
        block, layer = f"blk.{index}", f"model.layers.{index}"
        for name, source in (("attn", "input"), ("post_attention", "post_attention")):
            norm = f"{layer}.{source}_layernorm.weight"
            moves.vector(f"{block}.{name}_norm.weight", norm, offset)
        if is_recurrent:
            _delta_net(moves, block, f"{layer}.linear_attn", settings, architecture)
        else:
            _attention(moves, block, f"{layer}.self_attn", offset)
        _feed_forward(moves, block, f"{layer}.mlp", settings.get("expert_count", 0))
    return dataclasses.replace(
        checkpoint,
        architecture=architecture,
        settings=Settings(config.path, settings),
        tensors=moves.finish(*_DRAFTING_AND_VISION),
    )


def _norm_offset(tensors: Tensors) -> int:
    """All norms but the delta net's store their weight less 1, unless mlx-lm saved them.

    It adds the 1 and swaps the convolutions' last two axes, and tells its own files by the second.
    """
    shapes = (x.shape for name, x in tensors.items() if name.endswith("linear_attn.conv1d.weight"))
    return 0 if any(len(shape) == 3 and shape[1] > shape[2] == 1 for shape in shapes) else 1


def _settings(config: Settings) -> dict[str, Any]:
    config.allow_only("hidden_act", "silu", "swish")
    config.allow_only("attn_output_gate", True)
    config.allow_only("output_gate_type", "silu", "swish")
    size, eps = config.size("linear_key_head_dim"), config.positive("rms_norm_eps", 1e-6)
    config.allow_only("linear_value_head_dim", size)
    heads, key_heads = config.size("linear_num_value_heads"), config.size("linear_num_key_heads")
    if heads % key_heads:
        raise config.error("linear_num_key_heads", f"it must divide the {heads} value heads")
    return translation.inner_norm_settings(eps) | {
        "vocab_size": config.size("vocab_size"),
        "context_length": config.size("max_position_embeddings", 32768),
        "embedding_length": config.size("hidden_size"),
        "attention.layer_norm_rms_epsilon": eps,
        "ssm.conv_kernel": config.size("linear_conv_kernel_dim", 4),
        "ssm.state_size": size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * size,
    }


def _attention_settings(config: Settings, architecture: str) -> dict[str, Any]:
    rope, size = translation.rope_section(config), config.size("head_dim", 256)
    if config.get("use_sliding_window", bool, False):
        config.allow_only("sliding_window")
    key = "partial_rotary_factor"
    settings = translation.rope_settings(config) | {
        "attention.head_count": config.size("num_attention_heads"),
        "attention.head_count_kv": config.size("num_key_value_heads"),
        "attention.key_length": size,
        "attention.value_length": size,
        "rope.dimension_count": int(size * (rope if key in rope else config).positive(key, 0.25)),
    }
    if architecture != "qwen3next":
        sections = rope.get("mrope_section", list, [11, 11, 10])
        if any(type(count) is not int for count in sections):
            raise rope.error("mrope_section", "expected integers")
        settings["rope.dimension_sections"] = [*sections, 0, 0, 0, 0][:4]
    return settings


def _layer_settings(config: Settings, layers: int) -> dict[str, Any]:
    interval = config.size("full_attention_interval", 4)
    recurrent = [(index + 1) % interval != 0 for index in range(layers)]
    if "layer_types" in config:
        words = ("linear_attention", "full_attention")
        recurrent = translation.layer_flags(config, "layer_types", *words)
    # Older llama.cpp reads only the interval, which transformers does not save.
    if False in recurrent:
        interval = recurrent.index(False) + 1
    return {
        "block_count": layers,
        "full_attention_interval": interval,
        "attention.recurrent_layers": recurrent,
    }


def _feed_forward_settings(config: Settings, architecture: str) -> dict[str, Any]:
    if architecture == "qwen35":
        return {"feed_forward_length": config.size("intermediate_size")}
    config.allow_only("norm_topk_prob", True)
    config.allow_only("decoder_sparse_step", 1)
    config.allow_only("mlp_only_layers", [])
    return {
        "expert_count": config.size("num_experts"),
        "expert_used_count": config.size("num_experts_per_tok"),
        "expert_feed_forward_length": config.size("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.size("shared_expert_intermediate_size"),
    }


def _attention(moves: Translation, block: str, source: str, offset: int) -> None:
    for name, own in {"q": "q", "k": "k", "v": "v", "output": "o"}.items():
        moves.linear(f"{block}.attn_{name}", f"{source}.{own}_proj")
    for name in "qk":
        moves.vector(f"{block}.attn_{name}_norm.weight", f"{source}.{name}_norm.weight", offset)


def _feed_forward(moves: Translation, block: str, source: str, experts: int) -> None:
    if not experts:
        moves.swiglu(block, source)
        return
    moves.vector(f"{block}.ffn_gate_inp.weight", f"{source}.gate.weight")
    moves.experts(block, f"{source}.experts", experts, _EXPERT_PARTS)
    moves.vector(f"{block}.ffn_gate_inp_shexp.weight", f"{source}.shared_expert_gate.weight")
    moves.swiglu(block, f"{source}.shared_expert", "_shexp")


def _delta_net(
    moves: Translation, block: str, source: str, settings: dict[str, Any], architecture: str
) -> None:
    heads, key_heads = settings["ssm.time_step_rank"], settings["ssm.group_count"]
    size, width = settings["ssm.state_size"], settings["embedding_length"]
    channels, taps = (2 * key_heads + heads) * size, settings["ssm.conv_kernel"]
    # transformers keeps a key head's value heads together. Qwen3.5's GGUF deals them out in turn.
    turns = 1 if architecture == "qwen3next" else heads // key_heads

    def move(name: str, own: str, shape: tuple[int, ...], rows: int, axis: int = 0) -> None:
        """The last `heads * rows` entries along the axis belong to the value heads."""
        take = moves.taps if own == "conv1d.weight" else moves.take
        tensor = take(f"{source}.{own}", *shape)
        start = shape[axis] - heads * rows
        dealt = np.arange(start, shape[axis]).reshape(-1, turns, rows).swapaxes(0, 1)
        order = np.append(np.arange(start), dealt)
        if "_proj" not in own:
            values = encodings.to_f32(tensor).reshape(shape).take(order, axis)
            moves.put(f"{block}.{name}", tensor, -np.exp(values) if own == "A_log" else values)
        elif tensor.shape != shape:
            raise tensor.error(f"has shape {tensor.shape}, but the settings call for {shape}")
        else:
            moves.tensors[f"{block}.{name}"] = (
                Selection(tensor, order, axis) if turns > 1 else tensor
            )

    move("ssm_conv1d.weight", "conv1d.weight", (channels, taps), size)
    move("ssm_a", "A_log", (heads,), 1)
    move("ssm_dt.bias", "dt_bias", (heads,), 1)
    move("ssm_out.weight", "out_proj.weight", (width, heads * size), size, axis=1)
    moves.vector(f"{block}.ssm_norm.weight", f"{source}.norm.weight")
    if architecture == "qwen3next":
        moves.linear(f"{block}.ssm_ba", f"{source}.in_proj_ba")
        _ungroup_inputs(moves, block, source, settings)
        return
    move("attn_qkv.weight", "in_proj_qkv.weight", (channels, width), size)
    move("attn_gate.weight", "in_proj_z.weight", (heads * size, width), size)
    move("ssm_beta.weight", "in_proj_b.weight", (heads, width), 1)
    move("ssm_alpha.weight", "in_proj_a.weight", (heads, width), 1)


def _ungroup_inputs(moves: Translation, block: str, source: str, settings: dict[str, Any]) -> None:
    """Qwen3-Next has the rows of q, k, v and the gate for one key head after another."""
    key_heads, size = settings["ssm.group_count"], settings["ssm.state_size"]
    width, group = settings["embedding_length"], settings["ssm.inner_size"] // key_heads
    tensor = moves.take(f"{source}.in_proj_qkvz.weight", key_heads * 2 * (size + group), width)
    if tensor.shape[1:] != (width,):
        raise tensor.error(f"has shape {tensor.shape}, but must have rows of {width}")
    by_head = np.arange(tensor.shape[0]).reshape(key_heads, -1)
    parts = np.split(by_head, [size, 2 * size, 2 * size + group], axis=1)
    *qkv, gate = (part.ravel() for part in parts)
    moves.tensors[f"{block}.attn_qkv.weight"] = Selection(tensor, np.concatenate(qkv))
    moves.tensors[f"{block}.attn_gate.weight"] = Selection(tensor, gate)
