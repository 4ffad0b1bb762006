"""Helpers with which architectures translate transformers' tensors and settings to GGUF's."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ggpy.formats import encodings
from ggpy.formats.settings import Settings
from ggpy.formats.tensors import Stack, StoredTensor, Tensors, replacement_bytes, tensor_error
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.quantised import ORDER

Rules = Sequence[tuple[str, str]]
"""Regular expressions and their replacements. They apply in turn."""

# What a name may begin with: the modules of a multimodal model, and PyTorch's own wrappers.
WRAPPERS = r"^(?:(?:model|language_model|module|_orig_mod)\.)*"

TOWERS = (
    *("visual.", "vision_tower.", "audio_tower."),
    *("multi_modal_projector.", "embed_vision.", "embed_audio."),
)
"""The prefixes of a multimodal model's other parts."""

_DECODER = [
    (WRAPPERS + r"(?=(?:embed_tokens\w*|per_layer_\w+|layers|norm|rotary_emb)\.)", "model."),
    (WRAPPERS + f"(?={'|'.join(map(re.escape, ('lm_head.', 'mtp.', *TOWERS)))})", ""),
]
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def renamed(stored: Tensors, rules: Rules) -> Tensors:
    """The tensors under other keys. Each keeps its file's name for it, which errors give."""
    compiled = [(re.compile(pattern), replacement) for pattern, replacement in rules]
    tensors: Tensors = {}
    for name, tensor in stored.items():
        for pattern, replacement in compiled:
            name = pattern.sub(replacement, name)
        if tensors.setdefault(name, tensor) is not tensor:
            raise tensor.error(f"has the same place as {tensors[name].name!r}")
    return tensors


def decoder_tensors(checkpoint: Checkpoint, is_tied: bool, rules: Rules = ()) -> Tensors:
    """The tensors as transformers' causal models name them. A tied head is left out."""
    tensors = {
        name: tensor
        for name, tensor in renamed(checkpoint.tensors, [*_DECODER, *rules]).items()
        if not re.search(r"rotary_emb\.((original_)?inv_freq|(cos|sin)_cached)$", name)
    }  # transformers computes these buffers afresh too
    embedding, head = tensors.get(_EMBEDDING), tensors.get(_HEAD)
    if head is None:
        if not is_tied:
            problem = "is missing, but tie_word_embeddings is False"
            raise tensor_error(checkpoint.path, _HEAD, problem)
    elif embedding is None and is_tied:
        tensors[_EMBEDDING] = tensors.pop(_HEAD)
    elif embedding is not None and _storage(embedding) == _storage(head):
        del tensors[_HEAD]  # a PyTorch archive gives tied weights two names and one storage
    return tensors


def without_towers(tensors: Tensors) -> Tensors:
    """The text model of a GGUF file. Ollama's also hold the parts for images and sound."""
    others = ("v.", "a.", "mm.", "model.vision_tower.")
    return {name: x for name, x in tensors.items() if not name.startswith(others)}


def _storage(tensor: StoredTensor) -> tuple[object, ...]:
    return tensor.data.ctypes.data, tensor.dtype, tensor.shape


class Translation:
    """Moves tensors from the file's names to GGUF's. Errors name them as the file does."""

    def __init__(self, path: Path, tensors: Tensors, floats_only: bool = True) -> None:
        self.path = path
        self._floats_only = floats_only
        self.tensors: Tensors = {}
        self._left = dict(tensors)

    def __contains__(self, source: str) -> bool:
        return source in self._left

    def take(self, source: str, *shape: int) -> StoredTensor:
        """Remove a tensor from the source. Give `shape` if its values will be rearranged."""
        if source not in self._left:
            raise tensor_error(self.path, source, "is missing")
        tensor = self._left.pop(source)
        if self._floats_only and tensor.dtype not in encodings.WEIGHTS:
            raise tensor.error(f"has type {tensor.dtype}, but must hold floats")
        if shape and (math.prod(tensor.shape) != math.prod(shape) or tensor.shape[-1] % shape[-1]):
            raise tensor.error(f"has shape {tensor.shape}, but the settings call for {shape}")
        return tensor

    def exactly(self, source: str, *shape: int, dtype: str | None = None) -> StoredTensor:
        """`take` a tensor of just this shape, which holds floats or else this type."""
        tensor = self._left.pop(source) if dtype and source in self else self.take(source)
        if tensor.shape != shape:
            raise tensor.error(f"has shape {tensor.shape}, but the settings call for {shape}")
        if dtype and tensor.dtype != dtype:
            raise tensor.error(f"has type {tensor.dtype}, but must have {dtype}")
        return tensor

    def taps(self, source: str, channels: int, count: int) -> StoredTensor:
        """A convolution's weight. mlx-lm swaps its last two axes, which moves no value."""
        is_swapped = source in self and self._left[source].shape == (channels, count, 1)
        return self.take(source) if is_swapped else self.take(source, channels, count)

    def put(self, name: str, source: StoredTensor, values: np.ndarray) -> None:
        """Store values made from `source`: of its type, or F32."""
        dtype = "f32" if values.dtype == np.float32 else source.dtype
        data = replacement_bytes(np.ascontiguousarray(values), source)
        self.tensors[name] = StoredTensor(source.path, source.name, dtype, values.shape, data)

    def linear(self, name: str, source: str) -> None:
        """Rename a weight without a copy, with any bias and order of its columns."""
        self.tensors[f"{name}.weight"] = self.take(f"{source}.weight")
        if order := self._left.pop(f"{source}.{ORDER}", None):
            self.tensors[f"{name}.{ORDER}"] = order
        if f"{source}.bias" in self:
            self.vector(f"{name}.bias", f"{source}.bias")

    def vector(self, name: str, source: str, offset: float = 0.0, gain: float = 1.0) -> None:
        tensor = self.take(source)
        self.put(name, tensor, (encodings.to_f32(tensor) + np.float32(offset)) * np.float32(gain))

    def convolution(self, name: str, source: str, channels: int, count: int) -> None:
        """Its weight as `[channels, count]`, and its bias if it has one."""
        taps = self.taps(f"{source}.weight", channels, count)
        self.put(f"{name}.weight", taps, encodings.to_f32(taps).reshape(channels, count))
        if f"{source}.bias" in self:
            self.vector(f"{name}.bias", f"{source}.bias")

    def swiglu(self, block: str, source: str, suffix: str = "") -> None:
        for part in ("gate", "up", "down"):
            self.linear(f"{block}.ffn_{part}{suffix}", f"{source}.{part}_proj")

    def experts(self, block: str, mlp: str, count: int, names: Sequence[str]) -> None:
        """A router and its experts. `names` are gate, up and down, where each is stored apart."""
        self.vector(f"{block}.ffn_gate_inp.weight", f"{mlp}.gate.weight")
        if f"{mlp}.experts.gate_up_proj" in self:
            for part in ("gate_up", "down"):
                stacked = self.take(f"{mlp}.experts.{part}_proj")
                self.tensors[f"{block}.ffn_{part}_exps.weight"] = stacked
        elif f"{mlp}.switch_mlp.up_proj.weight" in self:  # stacked by mlx-lm
            self.swiglu(block, f"{mlp}.switch_mlp", "_exps")
        else:
            for part, own in zip(("gate", "up", "down"), names):
                each = [self.take(f"{mlp}.experts.{index}.{own}.weight") for index in range(count)]
                self.tensors[f"{block}.ffn_{part}_exps.weight"] = Stack(each)

    def biased_experts(self, block: str, mlp: str, count: int, names: Sequence[str]) -> None:
        """`experts`, with the bias of a sigmoid router and any shared experts."""
        self.vector(f"{block}.exp_probs_b.bias", f"{mlp}.gate.e_score_correction_bias")
        self.experts(block, mlp, count, names)
        if f"{mlp}.shared_experts.up_proj.weight" in self:
            self.swiglu(block, f"{mlp}.shared_experts", "_shexp")

    def embedding_and_head(self, norm_offset: float = 0.0) -> None:
        """The embedding, the last norm and the output matrix."""
        self.linear("token_embd", "model.embed_tokens")
        self.vector("output_norm.weight", "model.norm.weight", norm_offset)
        if "lm_head.weight" in self:
            self.linear("output", "lm_head")

    def finish(self, *ignored: str) -> Tensors:
        """The translated tensors. Any that was not taken must have an `ignored` prefix."""
        for name, tensor in self._left.items():
            if not name.startswith(ignored):
                problem = "has no place in a model with these settings"
                if name.endswith(ORDER):
                    problem = "is in activation order (desc_act), which needs a plain linear layer"
                raise tensor.error(problem)
        return self.tensors


def layer_flags(config: Settings, key: str, true: str, false: str) -> list[bool]:
    """A list with one of two words for each layer."""
    words, count = config.get(key, list), config.size("num_hidden_layers")
    if len(words) != count or any(word not in (true, false) for word in words):
        raise config.error(key, f"expected {true!r} or {false!r} for each of {count} layers")
    return [word == true for word in words]


def count_layers(config: Settings, tensors: Tensors) -> int:
    count = config.size("num_hidden_layers")
    if count > len(tensors):
        raise config.error("num_hidden_layers", f"there are only {len(tensors)} tensors")
    return count


def check_biases(config: Settings, flag: str, tensors: Tensors, module: str) -> None:
    """GGUF tells a bias by its presence and transformers by a flag, so the two must agree."""
    if flag not in config:
        return
    is_wanted = config.get(flag, bool)
    for name in tensors:
        if name.startswith("model.layers.") and name.endswith(f".{module}.weight"):
            bias = name.removesuffix("weight") + "bias"
            if (bias in tensors) != is_wanted:
                found = "is missing" if is_wanted else "is there"
                raise tensor_error(config.path.parent, bias, f"{found}, but {flag} is {is_wanted}")


def inner_norm_settings(eps: float) -> dict[str, Any]:
    """transformers always normalises queries, keys and latents with 1e-6; llama.cpp uses `eps`."""
    return {} if eps == 1e-6 else {"attention.inner_norm_epsilon": 1e-6}


def logit_cap(config: Settings) -> dict[str, Any]:
    key = "final_logit_softcapping"
    return {key: config.positive(key)} if key in config else {}


def rope_section(config: Settings) -> Settings:
    # transformers 5 moved rope_theta and rope_scaling into rope_parameters.
    key = "rope_scaling" if config.get("rope_scaling", dict, {}) else "rope_parameters"
    if any(isinstance(value, dict) for value in config.get(key, dict, {}).values()):
        raise config.error(key, "ggpy supports only one RoPE for all layers")
    return config.section(key)


def rope_number(config: Settings, key: str, default: float) -> float:
    rope = rope_section(config)
    return (rope if key in rope else config).positive(key, default)


def original_context(config: Settings, rope: Settings | None = None) -> int:
    """The length before RoPE was scaled, from the first place where transformers looks."""
    key = "original_max_position_embeddings"
    for settings in (config, rope or rope_section(config)):
        if key in settings:
            return settings.size(key)
    return config.size("max_position_embeddings")


def rope_kind(rope: Settings, *others: str) -> str:
    key = "rope_type" if "rope_type" in rope else "type"
    rope.allow_only(key, "default", "linear", "yarn", *others)
    return rope.get(key, str, "default")


def rope_settings(config: Settings, *others: str, rope: Settings | None = None) -> dict[str, Any]:
    """The base and the scaling. `others` are kinds of scaling that the caller handles."""
    rope = rope or rope_section(config)
    kind = rope_kind(rope, *others)
    base = (rope if "rope_theta" in rope else config).positive("rope_theta", 10000.0)
    settings: dict[str, Any] = {"rope.freq_base": base}
    if kind in ("linear", "yarn"):
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.positive("factor")}
    if kind == "yarn":
        for option in ("attention_factor", "mscale", "mscale_all_dim"):
            rope.allow_only(option)
        settings["rope.scaling.original_context_length"] = original_context(config, rope)
        # llama.cpp does not read these two, so other values would not survive conversion.
        rope.allow_only("beta_fast", 32)
        rope.allow_only("beta_slow", 1)
        if not rope.get("truncate", bool, True):
            settings["rope.scaling.truncate"] = False
    return settings
