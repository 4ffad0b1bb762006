"""Mamba-2, and Codestral Mamba: selective scans, with neither attention nor feed-forward layers."""

import dataclasses
from typing import Any

from ggpy.llm.checkpoint import state_space, translation
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.layers.architecture import Architecture, Weights
from ggpy.llm.layers.blocks import RmsNorm
from ggpy.llm.layers.decoder import Residual, decoder
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network
from ggpy.llm.layers.state_space import StateSpace


def build(file: Loader) -> Network:
    width = file.settings.size("embedding_length")

    def layer(index: int) -> Residual:
        name = f"blk.{index}"
        norm = RmsNorm(file, f"{name}.attn_norm", width)
        return Residual(norm, StateSpace(file, f"{name}.ssm", width))

    return dataclasses.replace(decoder(file, layer, width), context=None)


def from_transformers(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.settings
    config.allow_only("hidden_act", "silu", "swish")
    config.allow_only("rms_norm", True)
    heads, head_size = config.size("num_heads", 128), config.size("head_dim", 64)
    settings = state_space.sizes(config, heads, head_size, config.size("state_size", 128))
    settings["block_count"] = translation.count_layers(config, checkpoint.tensors)
    settings["context_length"] = 1 << 20  # GGUF needs one

    mapping = state_space.mapping(checkpoint)
    for index in range(settings["block_count"]):
        block, layer = f"blk.{index}", f"model.layers.{index}"
        mapping.linear(f"{block}.attn_norm", f"{layer}.norm")
        state_space.mixer(mapping, block, f"{layer}.mixer", settings)
    return checkpoint.translated(settings, mapping.finish())


def export(checkpoint: Checkpoint, weights: Weights) -> dict[str, Any]:
    heads = checkpoint.settings.size("ssm.time_step_rank")  # llama.cpp 9222 reads the other key
    return {"feed_forward_length": 0, "attention.head_count": heads}


ARCHITECTURES = [
    Architecture(
        "mamba2",
        build,
        model_types=("mamba2",),
        from_transformers=from_transformers,
        export=export,
        lora_modules=state_space.LORA_MODULES,
    )
]
