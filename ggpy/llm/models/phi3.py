"""Phi-3, Phi-3.5 and Phi-4: a decoder with fused projections, and LongRoPE for long contexts."""

import math
from typing import Any

import numpy as np

import ggpy as gg
from ggpy import Tensor
from ggpy.formats.settings import Settings
from ggpy.formats.tensors import Tensors, from_values
from ggpy.llm.checkpoint import decoders, translation
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.layers.architecture import Architecture, Weights, head_sizes, warn_of_ignored
from ggpy.llm.layers.attention import WINDOW
from ggpy.llm.layers.blocks import Linear
from ggpy.llm.layers.decoder import rotary_decoder
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network


class FusedSwiGlu:
    def __init__(self, file: Loader, block: str, width: int) -> None:
        hidden = file.settings.size("feed_forward_length")
        self.gate_and_up = Linear(file, f"{block}.ffn_up", width, 2 * hidden)
        self.down = Linear(file, f"{block}.ffn_down", hidden, width)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(gg.swiglu(self.gate_and_up(x)))


def build(file: Loader) -> Network:
    return rotary_decoder(file, "neox", feed_forward=FusedSwiGlu)


_MATRICES = {
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_up": "mlp.gate_up_proj",
    "ffn_down": "mlp.down_proj",
}
_NAMES = decoders.NORMS | _MATRICES


def from_transformers(checkpoint: Checkpoint) -> Checkpoint:
    lengths = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
    config = decoders.text_config(checkpoint, rms_norm_eps=1e-5, **lengths)
    config.allow_only("hidden_act", "silu", "swish")
    layers = translation.count_layers(config, checkpoint.tensors)
    settings = decoders.sizes(config)
    rope, factors = _rope(config, settings["attention.key_length"])
    settings |= rope | decoders.windows(config, ["sliding_window" in config] * layers)
    mapping = decoders.mapping(checkpoint, config)
    for index in range(layers):
        decoders.layer(mapping, index, _NAMES)
    return checkpoint.translated(settings, mapping.finish() | factors)


def _rope(config: Settings, head_size: int) -> tuple[dict[str, Any], Tensors]:
    """Early configs call LongRoPE "su" or "yarn"."""
    rope, original = translation.rope_section(config), translation.original_context(config)
    size = int(head_size * translation.rope_number(config, "partial_rotary_factor", 1.0))
    settings = {
        "rope.freq_base": translation.rope_number(config, "rope_theta", 10000.0),
        "rope.dimension_count": size,
        "rope.scaling.original_context_length": original,
    }
    key = "rope_type" if "rope_type" in rope else "type"
    rope.allow_only(key, "default", "longrope", "su", "yarn")
    if rope.get(key, str, "default") == "default":
        return settings, {}
    if original < 2:
        raise config.error("original_max_position_embeddings", "expected more than 1")
    stretch = config.size("max_position_embeddings") / original
    stretch = rope.positive("factor") if "factor" in rope else stretch
    gain = math.sqrt(1 + math.log(max(stretch, 1), original))
    gain = rope.positive("attention_factor") if "attention_factor" in rope else gain
    tensors = {}
    for length in ("long", "short"):
        name, factors = f"rope_factors_{length}.weight", rope.get(f"{length}_factor", list)
        if len(factors) != size // 2 or not all(map(_is_factor, factors)):
            raise rope.error(f"{length}_factor", f"expected {size // 2} positive numbers")
        tensors[name] = from_values(config.path, name, np.array(factors))
    return settings | {"rope.scaling.attn_factor": gain}, tensors


def _is_factor(value: object) -> bool:
    return isinstance(value, int | float) and 1e-30 <= value <= 1e30


def export(checkpoint: Checkpoint, weights: Weights) -> dict[str, Any]:
    warn_of_ignored(checkpoint, {WINDOW: 0})
    return head_sizes(checkpoint)


ARCHITECTURES = [
    Architecture(
        "phi3",
        build,
        model_types=("phi3",),
        from_transformers=from_transformers,
        export=export,
        lora_modules=_MATRICES,
    )
]
