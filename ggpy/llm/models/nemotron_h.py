"""Nemotron-H, Nemotron Nano 2 and Nemotron 3.

A layer has one part: a state-space mixer, attention without RoPE, an MLP, or experts.
"""

from typing import Any

import ggpy as gg
from ggpy import Tensor
from ggpy.formats.settings import Settings
from ggpy.formats.tensors import Stack
from ggpy.llm.checkpoint import decoders, state_space
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.translation import Translation
from ggpy.llm.layers.architecture import Architecture, Weights, head_sizes
from ggpy.llm.layers.attention import Attention, Sizes
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.blocks import Linear, RmsNorm
from ggpy.llm.layers.decoder import Residual, decoder
from ggpy.llm.layers.experts import Experts, SigmoidRouter
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.mtp import Block
from ggpy.llm.layers.network import Network
from ggpy.llm.layers.state_space import StateSpace


def squared_relu(x: Tensor) -> Tensor:
    return gg.sqr(gg.relu(x))


class FeedForward:
    def __init__(self, file: Loader, name: str, width: int, suffix: str = "") -> None:
        self.up = Linear(file, f"{name}.ffn_up{suffix}", width, None)
        self.down = Linear(file, f"{name}.ffn_down{suffix}", self.up.outputs, width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down(squared_relu(self.up(x)))


class SparseFeedForward:
    """A shared expert, and routed ones, which may work in a narrower, latent space."""

    def __init__(self, file: Loader, name: str, width: int) -> None:
        normalises = file.settings.get("expert_weights_norm", bool, False)
        self.router = SigmoidRouter(file, name, width, normalises)
        self.shared = FeedForward(file, name, width, "_shexp")
        self.latent: tuple[Linear, Linear] | None = None
        if f"{name}.ffn_latent_down.weight" in file:
            down = Linear(file, f"{name}.ffn_latent_down", width, None)
            self.latent = down, Linear(file, f"{name}.ffn_latent_up", down.outputs, width)
            width = down.outputs
        self.experts = Experts(file, name, width, self.router, squared_relu, is_gated=False)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if not self.latent:
            return self.experts(x, self.shared(x, batch))
        down, up = self.latent
        return up(self.experts.mixed(down(x), *self.router(x))) + self.shared(x, batch)


def build(file: Loader) -> Network:
    settings = file.settings
    width = settings.size("embedding_length")

    def part(name: str, index: int) -> Block:
        if f"{name}.ssm_in.weight" in file:
            return StateSpace(file, f"{name}.ssm", width)
        if f"{name}.attn_output.weight" in file:
            return Attention(file, f"{name}.attn", Sizes(settings, index), None)
        has_experts = f"{name}.ffn_gate_inp.weight" in file
        return (SparseFeedForward if has_experts else FeedForward)(file, name, width)

    def layer(index: int) -> Residual:
        name = f"blk.{index}"
        return Residual(RmsNorm(file, f"{name}.attn_norm", width), part(name, index))

    return decoder(file, layer, width)


# Reading transformers' folders.

_SCAN, _ATTENTION, _DENSE, _EXPERTS = "M*-E"
_LETTERS = {
    **dict.fromkeys(["mamba", "linear_attention"], _SCAN),
    **dict.fromkeys(["attention", "full_attention"], _ATTENTION),
    "mlp": _DENSE,
    "moe": _EXPERTS,
}
_SYNONYMS = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel"}
_SYNONYMS |= {"mamba_dt_limit": "time_step_limit"}
_HEADS = {x: own.replace("self_attn", "mixer") for x, own in decoders.ATTENTION.items()}
_MATRICES = {
    **_HEADS,
    **state_space.LORA_MODULES,
    **{f"ffn_{x}": f"mixer.{x}_proj" for x in ("up", "down")},
    **{f"ffn_{x}_shexp": f"mixer.shared_experts.{x}_proj" for x in ("up", "down")},
}


def from_transformers(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.settings
    own = {name: config.values[key] for key, name in _SYNONYMS.items() if key in config}
    config = Settings(config.path, {**config.values, **own})
    pattern = _pattern(config)
    settings = _settings(config, pattern)

    mapping = state_space.mapping(checkpoint)
    for index, letter in enumerate(pattern):
        block, source = f"blk.{index}", f"model.layers.{index}.mixer"
        mapping.linear(f"{block}.attn_norm", f"model.layers.{index}.norm")
        if letter == _SCAN:
            state_space.mixer(mapping, block, source, settings)
        elif letter == _ATTENTION:
            decoders.layer(mapping, index, _HEADS)
        elif letter == _DENSE:
            _feed_forward(mapping, block, source)
        else:
            _experts(mapping, block, source, settings)
    architecture = "nemotron_h_moe" if _EXPERTS in pattern else "nemotron_h"
    return checkpoint.translated(settings, mapping.finish("mtp."), architecture=architecture)


def _pattern(config: Settings) -> list[str]:
    """A letter for each layer."""
    key = "layers_block_type"
    if key in config:
        letters = [_LETTERS.get(str(word), "") for word in config.get(key, list)]
    else:
        key = "hybrid_override_pattern"
        letters = list(config.get(key, str))
    if not letters or not set(letters) <= set(_LETTERS.values()):
        raise config.error(key, "expected a scan, attention, an MLP or experts for each layer")
    return letters


def _settings(config: Settings, pattern: list[str]) -> dict[str, Any]:
    config.allow_only("mamba_hidden_act", "silu", "swish")
    config.allow_only("mlp_hidden_act", "relu2")
    config.allow_only("sliding_window")
    heads, head_size = config.size("mamba_num_heads", 128), config.size("mamba_head_dim", 64)
    settings = state_space.sizes(config, heads, head_size, config.size("ssm_state_size", 128))
    hidden = {_DENSE: config.size("intermediate_size")} if _DENSE in pattern else {}
    if _EXPERTS in pattern:
        hidden[_EXPERTS] = config.size("moe_intermediate_size")
        settings |= decoders.routed_experts(config, groups=1, used_groups=1, scale=1.0)
        shared = config.size("moe_shared_expert_intermediate_size")
        settings["expert_shared_feed_forward_length"] = shared
        if "moe_latent_size" in config:
            settings["moe_latent_size"] = config.size("moe_latent_size")
    kv_heads = config.size("num_key_value_heads", config.size("num_attention_heads"))
    return settings | {
        "context_length": config.size("max_position_embeddings", 4096),
        "block_count": len(pattern),
        "feed_forward_length": [hidden.get(letter, 0) for letter in pattern],
        "attention.head_count": config.size("num_attention_heads"),
        "attention.head_count_kv": [kv_heads * (letter == _ATTENTION) for letter in pattern],
        "attention.key_length": config.size("head_dim", config.size("attention_head_dim", 128)),
    }


def _feed_forward(mapping: Translation, block: str, source: str, suffix: str = "") -> None:
    for part in ("up", "down"):
        mapping.linear(f"{block}.ffn_{part}{suffix}", f"{source}.{part}_proj")


def _experts(mapping: Translation, block: str, source: str, settings: dict[str, Any]) -> None:
    mapping.vector(f"{block}.ffn_gate_inp.weight", f"{source}.gate.weight")
    mapping.vector(f"{block}.exp_probs_b.bias", f"{source}.gate.e_score_correction_bias")
    _feed_forward(mapping, block, f"{source}.shared_experts", "_shexp")
    if "moe_latent_size" in settings:
        mapping.linear(f"{block}.ffn_latent_down", f"{source}.fc1_latent_proj")
        mapping.linear(f"{block}.ffn_latent_up", f"{source}.fc2_latent_proj")
    for part in ("up", "down"):
        stacked = f"{source}.experts.{part}_proj"
        each = (f"{source}.experts.{x}.{part}_proj.weight" for x in range(settings["expert_count"]))
        tensor = mapping.take(stacked) if stacked in mapping else Stack([*map(mapping.take, each)])
        mapping.tensors[f"{block}.ffn_{part}_exps.weight"] = tensor


def export(checkpoint: Checkpoint, weights: Weights) -> dict[str, Any]:
    eps = checkpoint.settings.positive("attention.layer_norm_rms_epsilon")
    return head_sizes(checkpoint) | {"attention.layer_norm_epsilon": eps}  # llama.cpp wants both


ARCHITECTURES = [
    Architecture(
        "nemotron_h",
        build,
        model_types=("nemotron_h",),
        from_transformers=from_transformers,
        export=export,
        lora_modules=_MATRICES,
    ),
    Architecture("nemotron_h_moe", build, export=export, lora_modules=_MATRICES),
]
