"""LFM2 and LFM2-MoE: gated short convolutions, with attention in a few layers."""

import functools
from typing import Any

from ggpy import Tensor
from ggpy.formats.settings import Settings
from ggpy.llm.checkpoint import decoders, translation
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.translation import WRAPPERS, Translation
from ggpy.llm.layers.architecture import Architecture, Weights, head_sizes, warn_of_ignored
from ggpy.llm.layers.attention import QkNormAttention, Sizes
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.blocks import Linear, RmsNorm, SwiGlu, split
from ggpy.llm.layers.convolution import Convolution
from ggpy.llm.layers.decoder import Layer, decoder
from ggpy.llm.layers.experts import Experts, SigmoidRouter
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.mtp import Block
from ggpy.llm.layers.network import Network
from ggpy.llm.layers.rope import Rope


class GatedConvolution:
    def __init__(self, file: Loader, name: str, width: int) -> None:
        count = file.settings.size("shortconv.l_cache")
        self.input = Linear(file, f"{name}.in_proj", width, 3 * width)
        self.convolution = Convolution(file, f"{name}.conv", width, count)
        self.output = Linear(file, f"{name}.out_proj", width, width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        before, after, x = split(self.input(x), *[x.shape[-1]] * 3)
        return self.output(after * self.convolution(before * x, batch))


def build(file: Loader) -> Network:
    settings = file.settings
    width = settings.size("embedding_length")
    normalises = settings.get("expert_weights_norm", bool, True)
    rope = functools.cache(lambda head_size: Rope.read(file, head_size, "neox"))

    def mixer(name: str, index: int) -> Block:
        if not settings.of_layer("attention.head_count_kv", index):
            return GatedConvolution(file, f"{name}.shortconv", width)
        sizes = Sizes(settings, index)
        return QkNormAttention(file, f"{name}.attn", sizes, rope(sizes.head_size))

    def layer(index: int) -> Layer:
        name = f"blk.{index}"
        return Layer(
            RmsNorm(file, f"{name}.attn_norm", width),
            mixer(name, index),
            RmsNorm(file, f"{name}.ffn_norm", width),
            Experts(file, name, width, SigmoidRouter(file, name, width, normalises))
            if f"{name}.ffn_gate_inp.weight" in file
            else SwiGlu(file, f"{name}.ffn", width, settings.size("feed_forward_length")),
        )

    return decoder(file, layer, width, norm=RmsNorm(file, "token_embd_norm", width))


# Reading transformers' folders.

_NAMES = [(WRAPPERS + r"embedding_norm\.", "model.norm.")]
_NORMS = {"attn_norm": "operator_norm", "ffn_norm": "ffn_norm"}
_MATRICES = decoders.ATTENTION | {"attn_output": "self_attn.out_proj"}
_ATTENTION = _MATRICES | {
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
}
_PROJECTIONS = {f"shortconv.{x}_proj": f"conv.{x}_proj" for x in ("in", "out")}
_GLU = {"ffn_gate": "feed_forward.w1", "ffn_up": "feed_forward.w3", "ffn_down": "feed_forward.w2"}


def from_transformers(checkpoint: Checkpoint) -> Checkpoint:
    has_experts = checkpoint.architecture == "lfm2moe"
    config = decoders.text_config(
        checkpoint, rope_theta=1e6, max_position_embeddings=128000, intermediate_size=12288
    )
    layers = range(translation.count_layers(config, checkpoint.tensors))
    attends = _attends(config, layers)
    settings = decoders.sizes(config) | translation.rope_settings(config)
    settings |= _expert_settings(config) if has_experts else _dense_settings(config)
    settings |= {
        "attention.head_count_kv": [settings["attention.head_count_kv"] * x for x in attends],
        "attention.layer_norm_rms_epsilon": config.positive("norm_eps", 1e-5),
        "shortconv.l_cache": config.size("conv_L_cache", 3),
    }

    is_tied = config.get("tie_embedding", bool, config.get("tie_word_embeddings", bool, True))
    tensors = translation.decoder_tensors(checkpoint, is_tied, _NAMES)
    translation.check_biases(config, "conv_bias", tensors, "conv.conv")
    mapping = Translation(checkpoint.path, tensors)
    mapping.embedding_and_head()
    mapping.tensors["token_embd_norm.weight"] = mapping.tensors.pop("output_norm.weight")
    for index in layers:
        block, layer = f"blk.{index}", f"model.layers.{index}"
        decoders.layer(mapping, index, _NORMS | (_ATTENTION if attends[index] else _PROJECTIONS))
        if not attends[index]:
            shape = settings["embedding_length"], settings["shortconv.l_cache"]
            mapping.convolution(f"{block}.shortconv.conv", f"{layer}.conv.conv", *shape)
        if has_experts and index >= settings["leading_dense_block_count"]:
            mlp = f"{layer}.feed_forward"
            mapping.vector(f"{block}.exp_probs_b.bias", f"{mlp}.expert_bias")
            mapping.experts(block, mlp, settings["expert_count"], ("w1", "w3", "w2"))
        else:
            decoders.layer(mapping, index, _GLU)
    return checkpoint.translated(settings, mapping.finish())


def _attends(config: Settings, layers: range) -> list[bool]:
    if "layer_types" in config:
        return translation.layer_flags(config, "layer_types", "full_attention", "conv")
    return [index in config.get("full_attn_idxs", list, list(layers)) for index in layers]


def _dense_settings(config: Settings) -> dict[str, Any]:
    hidden = config.size("block_ff_dim", config.size("intermediate_size"))
    if config.get("block_auto_adjust_ff_dim", bool, True):
        hidden = 2 * hidden // 3
        if config.values.get(f"{config.prefix}block_ffn_dim_multiplier", 1) is not None:
            hidden = int(hidden * config.positive("block_ffn_dim_multiplier", 1.0))
            hidden += -hidden % config.size("block_multiple_of", 256)
    return {"feed_forward_length": hidden}


def _expert_settings(config: Settings) -> dict[str, Any]:
    config.allow_only("use_expert_bias", True)
    settings = decoders.routed_experts(config, "num_experts", groups=1, used_groups=1, scale=1.0)
    return settings | {"leading_dense_block_count": config.get("num_dense_layers", int, 2)}


def export(checkpoint: Checkpoint, weights: Weights) -> dict[str, Any]:
    warn_of_ignored(checkpoint, {"expert_weights_norm": True, "expert_weights_scale": 1})
    return head_sizes(checkpoint)


_variant = functools.partial(
    Architecture,
    from_transformers=from_transformers,
    export=export,
    lora_modules=_MATRICES | _PROJECTIONS | _GLU,
)
ARCHITECTURES = [
    _variant("lfm2", build, model_types=("lfm2",)),
    _variant("lfm2moe", build, model_types=("lfm2_moe",)),
]
