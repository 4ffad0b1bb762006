"""Gemma 4's text model: Gemma 3's layers, with larger heads in those that attend to all tokens.

The small models have an embedding for each layer, and their last layers read earlier layers'
caches. The large ones take keys and values from one projection, and may have experts.
"""

import dataclasses
from typing import Any

import numpy as np

import ggpy as gg
from ggpy import Tensor
from ggpy.formats.settings import Settings
from ggpy.formats.tensors import Tensors, from_values
from ggpy.llm.checkpoint import decoders, translation
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.translation import Translation
from ggpy.llm.layers import sandwich
from ggpy.llm.layers.architecture import Architecture
from ggpy.llm.layers.attention import WINDOW_PATTERN, Qkv, Sizes, window_of
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.blocks import GeGlu, Linear, RmsNorm, merge_heads, split_heads
from ggpy.llm.layers.experts import Experts, Router
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.mtp import Block
from ggpy.llm.layers.network import Network
from ggpy.llm.layers.rope import Rope, rotated_size

_PERIOD = 6
_SHARED, _LAYER_INPUT = "attention.shared_kv_layers", "embedding_length_per_layer_input"


class CachingAttention:
    """Its scores are not scaled. Without a projection of their own, the values are the keys'."""

    def __init__(
        self, file: Loader, name: str, sizes: Sizes, rope: Rope, window: int | None
    ) -> None:
        self.size, self.rope = sizes.head_size, rope
        query_width, kv_width = sizes.heads * self.size, sizes.kv_heads * self.size
        if f"{name}_k.weight" in file and f"{name}_v.weight" not in file:
            q = Linear(file, f"{name}_q", sizes.width, query_width)
            k = Linear(file, f"{name}_k", sizes.width, kv_width)
            self.qkv = lambda x: [q(x), *[k(x)] * 2]
        else:
            self.qkv = Qkv(file, name, sizes.width, query_width, kv_width)
        self.query_norm = RmsNorm(file, f"{name}_q_norm", self.size)
        self.key_norm = RmsNorm(file, f"{name}_k_norm", self.size)
        self.output = Linear(file, f"{name}_output", query_width, sizes.width)
        self.caches = [file.cache(f"{name}_{x}", kv_width, window) for x in ("keys", "values")]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = (split_heads(each, self.size) for each in self.qkv(x))
        q = self.rope(self.query_norm(q), batch)
        k = self.rope(self.key_norm(k), batch)
        v, (keys, values) = gg.rms_norm(v, self.key_norm.eps), self.caches
        return self.output(merge_heads(batch.attend(keys, values, q, k, v, scale=1.0)))


class SharingAttention:
    """Its queries read the caches of an earlier layer."""

    def __init__(self, file: Loader, name: str, sizes: Sizes, source: CachingAttention) -> None:
        self.source = source
        self.query = Linear(file, f"{name}_q", sizes.width, sizes.heads * source.size)
        self.query_norm = RmsNorm(file, f"{name}_q_norm", source.size)
        self.output = Linear(file, f"{name}_output", self.query.outputs, sizes.width)
        for part in ("k", "v", "k_norm"):
            file.skip(f"{name}_{part}.weight")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        source, (keys, values) = self.source, self.source.caches
        q = source.rope(self.query_norm(split_heads(self.query(x), source.size)), batch)
        return self.output(merge_heads(batch.attend_again(keys, values, q, scale=1.0)))


class ScaledRouter(Router):
    """It has a norm of its own, and a factor for each expert."""

    def __init__(self, file: Loader, name: str, width: int) -> None:
        super().__init__(file, name, width)
        self.eps = file.settings.positive("attention.layer_norm_rms_epsilon")
        self.gain = file.vector(f"{name}.ffn_gate_inp.scale", width)
        self.factors = file.vector(f"{name}.ffn_down_exps.scale", self.count, 1)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        ids, weights = super().__call__(gg.rms_norm(x, self.eps) * self.gain * x.shape[-1] ** -0.5)
        return ids, weights * gg.get_rows(self.factors, ids)[..., 0]


class SparseLayer(sandwich.Layer):
    """With experts beside the dense feed-forward."""

    def __init__(self, file: Loader, name: str, width: int, attention: Block, dense: GeGlu) -> None:
        super().__init__(file, name, width, attention, dense)
        self.experts = Experts(file, name, width, ScaledRouter(file, name, width), gg.geglu)
        self.after_dense = RmsNorm(file, f"{name}.post_ffw_norm_1", width)
        self.before_experts = RmsNorm(file, f"{name}.pre_ffw_norm_2", width)
        self.after_experts = RmsNorm(file, f"{name}.post_ffw_norm_2", width)

    def feed_forward(self, x: Tensor) -> Tensor:
        sparse = self.experts.mixed(self.before_experts(x), *self.experts.router(x))
        return self.after_dense(super().feed_forward(x)) + self.after_experts(sparse)


class LayerInputs:
    """`[..., layers, size]`, from a second table and from the token's embedding."""

    def __init__(self, file: Loader, width: int) -> None:
        self.size = file.settings.size(_LAYER_INPUT)
        total = file.settings.size("block_count") * self.size
        self.table = file.matrix("per_layer_token_embd.weight", None, total)
        self.projection = Linear(file, "per_layer_model_proj", width, total)
        self.norm = RmsNorm(file, "per_layer_proj_norm", self.size)

    def __call__(self, x: Tensor, tokens: Tensor) -> Tensor:
        projected = self.norm(split_heads(self.projection(x) * x.shape[-1] ** -0.5, self.size))
        embedded = split_heads(gg.get_rows(self.table, tokens), self.size) * self.size**0.5
        return (projected + embedded) * 0.5**0.5


class WithLayerInput:
    def __init__(
        self, file: Loader, index: int, width: int, block: Block, inputs: LayerInputs
    ) -> None:
        self.index, self.block, self.inputs = index, block, inputs
        self.gate = Linear(file, f"blk.{index}.inp_gate", width, inputs.size)
        self.output = Linear(file, f"blk.{index}.proj", inputs.size, width)
        self.norm = RmsNorm(file, f"blk.{index}.post_norm", width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if not self.index:
            batch.carried["layer_inputs"] = self.inputs(x, batch.tokens)
        x, own = self.block(x, batch), batch.carried["layer_inputs"][:, :, self.index]
        return x + self.norm(self.output(gg.geglu(self.gate(x), own)))


def build(file: Loader) -> Network:
    settings, width = file.settings, file.settings.size("embedding_length")
    caching = settings.size("block_count") - settings.get(_SHARED, int, 0)
    inputs = LayerInputs(file, width) if settings.get(_LAYER_INPUT, int, 0) else None
    rope = Rope.read(file, Sizes(settings, 0).head_size, "neox")
    local_size = rotated_size(
        settings, "rope.dimension_count_swa", Sizes(settings, 0, "_swa").head_size
    )
    local_rope = Rope(local_size, "neox", freq_base=settings.positive("rope.freq_base_swa", 1e4))
    latest: dict[int | None, CachingAttention] = {}  # by its window

    def attention(index: int) -> Block:
        name, window = f"blk.{index}.attn", window_of(settings, index, _PERIOD)
        sizes = Sizes(settings, index, "_swa" if window else "")
        if index < caching:
            own_rope = local_rope if window else rope
            latest[window] = CachingAttention(file, name, sizes, own_rope, window)
            return latest[window]
        if window not in latest:
            raise settings.error(_SHARED, f"no earlier layer has a cache for layer {index}")
        return SharingAttention(file, name, sizes, latest[window])

    def layer(index: int) -> Block:
        name = f"blk.{index}"
        dense = GeGlu(file, f"{name}.ffn", width, settings.size("feed_forward_length", None, index))
        kind = SparseLayer if f"{name}.ffn_gate_inp.weight" in file else sandwich.Layer
        block: Block = kind(file, name, width, attention(index), dense)
        if inputs:
            block = WithLayerInput(file, index, width, block, inputs)
        if f"{name}.layer_output_scale.weight" not in file:
            return block
        scale = file.vector(f"{name}.layer_output_scale.weight", 1)
        return lambda x, batch: block(x, batch) * scale

    return sandwich.decoder(file, layer, width, honoured=[_SHARED])


# Reading transformers' folders.

_DEFAULTS = {
    "vocab_size": 262144,
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    },
}
_UNIFIED = {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
_NAMES = decoders.SANDWICH_NORMS | decoders.QK_NORMS | decoders.ATTENTION | decoders.GLU
_KV_NAMES = ("attn_k", "attn_v", "attn_k_norm")
_INPUT_NAMES = {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_EXPERT_NAMES = {
    "ffn_gate_inp": "router.proj",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_UNROTATED = 1e30  # a divisor that stops a pair


def from_transformers(checkpoint: Checkpoint) -> Checkpoint:
    is_unified = "unified" in checkpoint.settings.get("model_type", str)
    config = decoders.text_config(checkpoint, **_DEFAULTS | (_UNIFIED if is_unified else {}))
    config.allow_only("hidden_activation", "gelu_pytorch_tanh")
    config.allow_only("use_bidirectional_attention", False, "vision")
    slides = decoders.every(_PERIOD, translation.count_layers(config, checkpoint.tensors))
    if "layer_types" in config:
        words = ("sliding_attention", "full_attention")
        slides = translation.layer_flags(config, "layer_types", *words)
    slides[-1] = False  # as transformers has it
    settings = _settings(config, slides)
    rope, factors = _rope(config, settings["attention.key_length"])

    mapping = decoders.mapping(checkpoint, config)
    if settings[_LAYER_INPUT]:
        mapping.linear("per_layer_token_embd", "model.embed_tokens_per_layer")
        mapping.linear("per_layer_model_proj", "model.per_layer_model_projection")
        mapping.linear("per_layer_proj_norm", "model.per_layer_projection_norm")
    for index, is_sliding in enumerate(slides):
        names = _NAMES | (_INPUT_NAMES if settings[_LAYER_INPUT] else {})
        if config.get("attention_k_eq_v", bool, False) and not is_sliding:
            del names["attn_v"]
        is_sharing = index >= len(slides) - settings[_SHARED]
        decoders.layer(mapping, index, names, optional=_KV_NAMES if is_sharing else ())
        block, source = f"blk.{index}", f"model.layers.{index}"
        mapping.vector(f"{block}.layer_output_scale.weight", f"{source}.layer_scalar")
        if "expert_count" in settings:
            decoders.layer(mapping, index, _EXPERT_NAMES)
            _experts(mapping, block, source)
    return checkpoint.translated(settings | rope, mapping.finish(*translation.TOWERS) | factors)


def _settings(config: Settings, slides: list[bool]) -> dict[str, Any]:
    settings = decoders.sizes(config) | translation.logit_cap(config)
    shared, hidden = config.get("num_kv_shared_layers", int, 0), settings["feed_forward_length"]
    if not 0 <= shared < len(slides):
        raise config.error("num_kv_shared_layers", f"expected fewer than the {len(slides)} layers")
    if config.get("use_double_wide_mlp", bool, False):
        settings["feed_forward_length"] = [hidden] * (len(slides) - shared) + [2 * hidden] * shared
    if config.get("enable_moe_block", bool, False):
        settings["expert_count"] = config.size("num_experts")
        settings["expert_used_count"] = config.size("top_k_experts")
        settings["expert_feed_forward_length"] = config.size("moe_intermediate_size")
    local = settings["attention.key_length"], settings["attention.head_count_kv"]
    size, kv_heads = _full_attention(config, slides, *local)
    return settings | {
        "attention.head_count_kv": [local[1] if x else kv_heads for x in slides],
        **{f"attention.{part}_length": size for part in ("key", "value")},
        **{f"attention.{part}_length_swa": local[0] for part in ("key", "value")},
        "rope.dimension_count": size,
        "rope.dimension_count_swa": local[0],
        "attention.sliding_window": config.size("sliding_window"),
        WINDOW_PATTERN: slides,
        _SHARED: shared,
        _LAYER_INPUT: config.get("hidden_size_per_layer_input", int, 0),
    }


def _full_attention(
    config: Settings, slides: list[bool], size: int, kv_heads: int
) -> tuple[int, int]:
    """The head size and the KV heads of the layers without a window."""
    key = "per_layer_config"
    if key not in config:
        if config.get("attention_k_eq_v", bool, False):
            kv_heads = config.size("num_global_key_value_heads", kv_heads)
        return config.size("global_head_dim", 512), kv_heads
    listed = {name.lstrip("0") or "0": x for name, x in config.get(key, dict).items() if x}
    last = listed.get(str(len(slides) - 1), {})
    alike = {str(index): last for index, x in enumerate(slides) if last and not x}
    is_known = isinstance(last, dict) and last.keys() <= {"head_dim", "num_key_value_heads"}
    if listed != alike or not is_known:
        raise config.error(key, "expected one head_dim and num_key_value_heads, for full attention")
    own = Settings(config.path, {key: last}).section(key)
    return own.size("head_dim", size), own.size("num_key_value_heads", kv_heads)


def _rope(config: Settings, size: int) -> tuple[dict[str, Any], Tensors]:
    """Proportional RoPE has the frequencies of a whole head, and rotates only the first pairs."""
    by_type = config.section("rope_parameters")
    local, full = by_type.section("sliding_attention"), by_type.section("full_attention")
    local.allow_only("rope_type", "default")
    full.allow_only("rope_type", "proportional", "default")
    if size > 2**16:
        raise gg.FileError(f"{config.path}: heads of size {size} are not possible")
    factors = np.ones(size // 2)
    if full.get("rope_type", str, "default") == "proportional":
        factors *= full.positive("factor", 1.0)
        factors[int(min(full.positive("partial_rotary_factor", 1.0), 1) * size // 2) :] = _UNROTATED
    bases = {
        "rope.freq_base": full.positive("rope_theta", 1e6),
        "rope.freq_base_swa": local.positive("rope_theta", 1e4),
    }
    return bases, {"rope_freqs.weight": from_values(config.path, "rope_freqs.weight", factors)}


def _experts(mapping: Translation, block: str, source: str) -> None:
    mapping.vector(f"{block}.ffn_gate_inp.scale", f"{source}.router.scale")
    mapping.vector(f"{block}.ffn_down_exps.scale", f"{source}.router.per_expert_scale")
    for part in ("gate_up", "down"):
        stacked = mapping.take(f"{source}.experts.{part}_proj")
        mapping.tensors[f"{block}.ffn_{part}_exps.weight"] = stacked


def from_gguf(checkpoint: Checkpoint) -> Checkpoint:
    """Ollama's files hold the towers too, and have another name for the experts' factors."""
    rules = [(r"ffn_gate_inp\.per_expert_scale$", "ffn_down_exps.scale")]
    tensors = translation.renamed(translation.without_towers(checkpoint.tensors), rules)
    return dataclasses.replace(checkpoint, tensors=tensors)


ARCHITECTURES = [
    Architecture(
        "gemma4",
        build,
        model_types=("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
        honoured=("final_logit_softcapping", "per_layer_config", "use_bidirectional_attention"),
        from_transformers=from_transformers,
        from_gguf=from_gguf,
        lora_modules=decoders.MATRICES,
        pretokenizer="gemma4",
        export=lambda *_: {},
    )
]
