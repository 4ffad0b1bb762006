"""RWKV 4 to 7: layers that mix over time and then over channels. The time mixes differ.

Versions 6 and 7 are translated to the layout of llama.cpp's converter. It lacks 4 and 5, which
follow 6, but keep their decay and bonus in the form that their recurrences take.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ggpy as gg
from ggpy import Tensor
from ggpy.errors import FileError
from ggpy.formats.encodings import FLOATS, float_view, to_f32
from ggpy.formats.settings import Settings
from ggpy.formats.tensors import StoredTensor, Tensors, tensor_error
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.translation import WRAPPERS, renamed
from ggpy.llm.layers.architecture import Architecture
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.blocks import Embedding, LayerNorm, Linear, merge_heads, split_heads
from ggpy.llm.layers.decoder import refuse_variants
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network

HEAD_EPS = 64e-5


def lerp(x: Tensor, other: Tensor, share: Tensor) -> Tensor:
    return x + (other - x) * share


def read_heads(file: Loader) -> tuple[int, int]:
    """How many heads there are, and their size."""
    width, size = file.settings.size("embedding_length"), file.settings.size("wkv.head_size")
    if width % size:
        raise file.settings.error("wkv.head_size", f"it must divide the width, {width}")
    return width // size, size


def read_mixes(file: Loader, name: str, letters: str, width: int) -> list[Tensor]:
    """The share of the previous token in each projection's input, packed or not."""
    if f"{name}_lerp_fused.weight" not in file:
        return [file.vector(f"{name}_lerp_{letter}.weight", width) for letter in letters]
    packed = file.vector(f"{name}_lerp_fused.weight", len(letters), width)
    return [packed[index] for index in range(len(letters))]


def read_projections(file: Loader, name: str, width: int) -> list[Linear]:
    return [Linear(file, f"{name}_{x}", width, width) for x in ("receptance", "key", "value")]


class LowRank:
    """`up(activation(down(x)))`, at the rank that the file's pair has."""

    def __init__(
        self, file: Loader, name: str, width: int, activation: Callable[[Tensor], Tensor] | None
    ) -> None:
        self.down = Linear(file, f"{name}1", width, None)
        self.up = Linear(file, f"{name}2", self.down.outputs, width)
        self.activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        low = self.down(x)
        return self.up(self.activation(low) if self.activation else low)


class ChannelMix:
    """A squared-ReLU feed-forward, which a receptance gates before version 7."""

    def __init__(self, file: Loader, name: str, width: int, gated: bool) -> None:
        settings = file.settings
        hidden = settings.size("feed_forward_length") if "feed_forward_length" in settings else None
        self.mixes = read_mixes(file, name, "kr" if gated else "k", width)
        self.key = Linear(file, f"{name}_key", width, hidden)
        self.value = Linear(file, f"{name}_value", self.key.outputs, width)
        self.receptance = Linear(file, f"{name}_receptance", width, width) if gated else None

    def __call__(self, x: Tensor, previous: Tensor) -> Tensor:
        out = self.value(gg.sqr(gg.relu(self.key(lerp(x, previous, self.mixes[0])))))
        if self.receptance is None:
            return out
        return out * gg.sigmoid(self.receptance(lerp(x, previous, self.mixes[1])))


class TimeMix4:
    """RWKV-4 "Dove": each channel averages its past values, weighted by key and age."""

    def __init__(self, file: Loader, name: str) -> None:
        width = file.settings.size("embedding_length")
        self.state = file.state(f"{name}_state", 3, width)
        self.mixes = read_mixes(file, name, "kvr", width)
        self.receptance, self.key, self.value = read_projections(file, name, width)
        self.bonus = file.vector(f"{name}_first.weight", width)
        self.log_decay = file.vector(f"{name}_decay.weight", width)
        self.output = Linear(file, f"{name}_output", width, width)

    def __call__(self, x: Tensor, previous: Tensor, batch: Batch) -> Tensor:
        xk, xv, xr = (lerp(x, previous, mix) for mix in self.mixes)
        k, v, r = self.key(xk), self.value(xv), gg.sigmoid(self.receptance(xr))
        average = batch.recur(self.state, gg.rwkv_wkv4, k, v, self.bonus, self.log_decay)
        return self.output(r * average)


class Heads:
    """What versions 5 and 6 share: the recurrence, from the mixed inputs to the output."""

    def __init__(self, file: Loader, name: str, gated: bool) -> None:
        heads, size = read_heads(file)
        width, eps = heads * size, file.settings.positive("wkv.head_norm_epsilon", HEAD_EPS)
        self.size = size
        self.state = file.state(f"{name}_state", heads, size, size)
        self.receptance, self.key, self.value = read_projections(file, name, width)
        self.gate = Linear(file, f"{name}_gate", width, width) if gated else None
        self.bonus = file.vector(f"{name}_first.weight", heads, size)
        self.norm = LayerNorm(file, f"{name}_ln", heads, size, eps=eps)
        self.output = Linear(file, f"{name}_output", width, width)

    def __call__(self, w: Tensor, mixed: list[Tensor], batch: Batch) -> Tensor:
        """`mixed` holds the inputs of the key, the value, the receptance and perhaps the gate."""
        k, v, r = self.key(mixed[0]), self.value(mixed[1]), self.receptance(mixed[2])
        k, v, r, w = (split_heads(each, self.size) for each in (k, v, r, w))
        out = merge_heads(self.norm(batch.recur(self.state, gg.rwkv_wkv6, k, v, r, self.bonus, w)))
        return self.output(out * gg.silu(self.gate(mixed[3])) if self.gate else out)


class TimeMix5:
    """RWKV-5 "Eagle": heads with a matrix of state, and a fixed decay. Version 5.2 adds a gate."""

    def __init__(self, file: Loader, name: str) -> None:
        width, gated = file.settings.size("embedding_length"), f"{name}_gate.weight" in file
        self.mixes = read_mixes(file, name, "kvrg" if gated else "kvr", width)
        self.decay = file.vector(f"{name}_decay.weight", width)
        self.heads = Heads(file, name, gated)

    def __call__(self, x: Tensor, previous: Tensor, batch: Batch) -> Tensor:
        mixed = [lerp(x, previous, mix) for mix in self.mixes]
        return self.heads(gg.repeat(self.decay, x.shape), mixed, batch)


class TimeMix6:
    """RWKV-6 "Finch": version 5, with a decay and mixes that depend on the token."""

    def __init__(self, file: Loader, name: str) -> None:
        width = file.settings.size("embedding_length")
        self.rank = file.settings.size("time_mix_extra_dim")
        self.first_mix = file.vector(f"{name}_lerp_x.weight", width)
        self.mixes = read_mixes(file, name, "wkvrg", width)
        self.mix_down = Linear(file, f"{name}_w1", width, 5 * self.rank)
        self.mix_up = file.matrix(f"{name}_w2.weight", 5, width, self.rank)
        self.decay = LowRank(file, f"{name}_decay_w", width, gg.tanh)
        self.decay_bias = file.vector(f"{name}_decay.weight", width)
        self.heads = Heads(file, name, gated=True)

    def __call__(self, x: Tensor, previous: Tensor, batch: Batch) -> Tensor:
        low = gg.tanh(self.mix_down(lerp(x, previous, self.first_mix)))
        offsets = gg.mul_mat(self.mix_up, low.reshape(-1, 5, self.rank).transpose(1, 0, 2))
        xw, *mixed = (
            lerp(x, previous, offsets[index].reshape(x.shape) + mix)
            for index, mix in enumerate(self.mixes)
        )
        w = gg.exp(-gg.exp(self.decay(xw) + self.decay_bias))
        return self.heads(w, mixed, batch)


class TimeMix7:
    """RWKV-7 "Goose": a generalised delta rule over time."""

    def __init__(self, file: Loader, name: str) -> None:
        heads, size = read_heads(file)
        width = heads * size
        self.head_size = size
        self.is_first = name.startswith("blk.0.")
        self.state = file.state(f"{name}_state", heads, size, size)
        self.mixes = read_mixes(file, name, "rwkvag", width)
        self.receptance, self.key, self.value = read_projections(file, name, width)
        self.decay = LowRank(file, f"{name}_w", width, gg.tanh)
        self.decay_bias = file.vector(f"{name}_w0.weight", width)
        self.rate = LowRank(file, f"{name}_a", width, None)
        self.rate_bias = file.vector(f"{name}_a0.weight", width)
        self.gate = LowRank(file, f"{name}_g", width, gg.sigmoid)
        if self.is_first:  # its value is the one that the others mix in
            for index in range(3):
                file.skip(f"{name}_v{index}.weight")
        else:
            self.residual = LowRank(file, f"{name}_v", width, None)
            self.residual_bias = file.vector(f"{name}_v0.weight", width)
        self.k_k = file.vector(f"{name}_k_k.weight", width)
        self.k_a = file.vector(f"{name}_k_a.weight", width)
        self.r_k = file.vector(f"{name}_r_k.weight", heads, size)
        self.norm = LayerNorm(file, f"{name}_ln", heads, size, eps=HEAD_EPS)
        self.output = Linear(file, f"{name}_output", width, width)

    def __call__(self, x: Tensor, previous: Tensor, batch: Batch) -> Tensor:
        xr, xw, xk, xv, xa, xg = (lerp(x, previous, mix) for mix in self.mixes)

        r = self.receptance(xr)
        w = gg.exp(gg.sigmoid(self.decay(xw) + self.decay_bias) * -math.exp(-0.5))
        k = self.key(xk)
        v = self.value(xv)
        a = gg.sigmoid(self.rate(xa) + self.rate_bias)  # the in-context learning rate
        g = self.gate(xg)

        if self.is_first:
            batch.carried["first_value"] = v
        else:
            share = gg.sigmoid(self.residual(xv) + self.residual_bias)
            v = lerp(v, batch.carried["first_value"], share)

        removal_key = gg.l2_norm(split_heads(k * self.k_k, self.head_size), 1e-12)
        adjustable = k * self.k_a
        k = k + (a * adjustable - adjustable)

        r, w, k, v, a = (split_heads(each, self.head_size) for each in (r, w, k, v, a))
        out = batch.recur(self.state, gg.rwkv_wkv7, r, w, k, v, -removal_key, removal_key * a)
        out = self.norm(out) + v * gg.sum_rows(k * r * self.r_k)
        return self.output(merge_heads(out) * g)


_TIME_MIXES: dict[int, type] = {4: TimeMix4, 5: TimeMix5, 6: TimeMix6, 7: TimeMix7}


class Layer:
    def __init__(self, file: Loader, name: str, version: int, halves: bool) -> None:
        width = file.settings.size("embedding_length")
        # The states come in rwkv.cpp's order, so a flat state can pass between the two.
        self.channel_shift = file.state(f"{name}.channel_mix_shift", width)
        self.time_shift = file.state(f"{name}.time_mix_shift", width)
        self.time_norm = _norm(file, f"{name}.attn_norm")
        self.time_mix = _TIME_MIXES[version](file, f"{name}.time_mix")
        self.channel_norm = _norm(file, f"{name}.attn_norm_2")
        self.channel_mix = ChannelMix(file, f"{name}.channel_mix", width, gated=version < 7)
        self.halves = halves

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        y = self.time_norm(x)
        x = x + self.time_mix(y, batch.previous(self.time_shift, y), batch)
        y = self.channel_norm(x)
        x = x + self.channel_mix(y, batch.previous(self.channel_shift, y))
        return x * 0.5 if self.halves else x


def _norm(file: Loader, name: str) -> LayerNorm:
    eps = file.settings.positive("attention.layer_norm_epsilon", 1e-5)
    return LayerNorm(file, name, file.settings.size("embedding_length"), eps=eps)


def build(file: Loader, version: int) -> Network:
    # Version 6's files may halve the residual every few layers.
    halve_every = file.settings.get("rescale_every_n_layers", int, 0) if version == 6 else 0
    refuse_variants(file)
    file.settings.allow_only("token_shift_count", 2)
    file.settings.allow_only("rescale_every_n_layers", halve_every)
    width = file.settings.size("embedding_length")
    embedding, first_norm = Embedding(file, width), _norm(file, "token_embd_norm")
    layers = []
    for index in range(file.settings.size("block_count")):
        halves = halve_every > 0 and (index + 1) % halve_every == 0
        layers.append(Layer(file, f"blk.{index}", version, halves))
    last_norm = _norm(file, "output_norm")
    output = Linear(file, "output", width, embedding.vocabulary)
    return Network(
        embedding.vocabulary,
        embed=lambda tokens: first_norm(embedding(tokens)),
        layers=layers,
        head=lambda x: output(last_norm(x)),
    )


# Translating RWKV's own names to GGUF's.

# No header states the version. The first of these tensors that is present identifies it.
_VERSION_TENSORS = {
    "blocks.0.att.r_k": 7,
    "blocks.0.att.time_maa_x": 6,
    "blocks.0.att.ln_x.weight": 5,
    "blocks.0.att.time_first": 4,
}

# RWKV's name -> GGUF's. The rules apply in turn.
_NAMES = [
    (r"^emb\.", "token_embd."),
    (r"^blocks\.0\.ln0\.", "token_embd_norm."),
    (r"^ln_out\.", "output_norm."),
    (r"^head\.", "output."),
    (r"^blocks\.", "blk."),
    (r"\.ln1\.", ".attn_norm."),
    (r"\.ln2\.", ".attn_norm_2."),
    (r"\.ln_x\.", ".ln."),
    (r"\.(time_mix|time_maa|x)_([a-z])$", r".lerp_\2"),
    (r"\.x_rwkvag$", ".lerp_fused"),
    (r"\.time_faaaa$", ".first"),
    (r"\.time_(maa_)?", "."),
    (r"\.att\.", ".time_mix_"),
    (r"\.ffn\.", ".channel_mix_"),
    (r"(?<!\.weight)(?<!\.bias)$", ".weight"),
]
_VECTOR = re.compile(r"_mix_(lerp_.|decay|first|[wav]0|k_k|k_a|r_k)\.weight")
_PACKED_MIXES = {6: "wkvrg", 7: "rwkvag"}
_RANKS = {
    "attention.decay_lora_rank": "w1",
    "attention.iclr_lora_rank": "a1",
    "attention.value_residual_mix_lora_rank": "v1",
    "attention.gate_lora_rank": "g1",
}


def _version_of(tensors: Tensors) -> int | None:
    return next((version for name, version in _VERSION_TENSORS.items() if name in tensors), None)


def _with_values(tensor: StoredTensor, values: np.ndarray) -> StoredTensor:
    """The tensor with these values as F32, under the name that it has in its file."""
    data = np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint8)
    return dataclasses.replace(tensor, dtype="f32", shape=values.shape, data=data)


def from_rwkv_cpp(checkpoint: Checkpoint, version_5_eps: float = 1e-5) -> Checkpoint:
    """The other formats end here too. The settings hold the vocabulary, width and layers."""
    path, sizes = checkpoint.path, checkpoint.settings.values
    version = int(checkpoint.architecture.removeprefix("rwkv"))
    tensors = renamed(checkpoint.tensors, _NAMES)

    def shape(name: str, layer: int = 0) -> tuple[int, ...]:
        return _get(path, tensors, f"blk.{layer}.{name}.weight").shape

    settings: dict[str, Any] = {
        **sizes,
        "context_length": 2**20,  # llama.cpp wants one, and a count of attention heads
        "attention.head_count": 0,
        "attention.layer_norm_epsilon": 1e-5,
        "feed_forward_length": shape("channel_mix_key")[0],
    }
    width, head_size = math.prod(shape("attn_norm")), 0
    if version > 4:
        per_head, axis = ("time_mix_r_k", -2) if version == 7 else ("time_mix_first", -3)
        heads = (1, 1, *shape(per_head))[axis]
        if width % heads:
            raise tensors[f"blk.0.{per_head}.weight"].error(f"does not fit the width, {width}")
        settings["wkv.head_size"] = head_size = width // heads
    for name, tensor in tensors.items():
        if _VECTOR.search(name):
            tensors[name] = _with_values(tensor, _vector(name, tensor, version, width, head_size))
    if version in _PACKED_MIXES:
        _pack_mixes(path, tensors, _PACKED_MIXES[version])

    if version == 5:
        settings["wkv.head_norm_epsilon"] = version_5_eps
    if version == 6:
        settings["time_mix_extra_dim"] = shape("time_mix_w2")[-1]
        settings["time_decay_extra_dim"] = shape("time_mix_decay_w1")[0]
        settings["rescale_every_n_layers"] = 0
    if version == 7:
        for index in range(3):  # llama.cpp wants these, in these shapes, and never reads them
            stand_in = _get(path, tensors, f"blk.0.time_mix_a{index}.weight")
            tensors[f"blk.0.time_mix_v{index}.weight"] = stand_in
        layer = int(sizes["block_count"] > 1)
        settings |= {key: shape(f"time_mix_{name}", layer)[0] for key, name in _RANKS.items()}

    are_bytes = sizes["vocab_size"] == 256
    return Checkpoint(
        path,
        checkpoint.architecture,
        Settings(path, settings),
        tensors,
        stop_tokens=frozenset() if are_bytes else frozenset([0]),  # in both Pile and World
        tokens_are_bytes=are_bytes,
    )


def _get(path: Path, tensors: Tensors, name: str) -> StoredTensor:
    if name not in tensors:
        raise tensor_error(path, name, "is missing")
    return tensors[name]


def _vector(name: str, tensor: StoredTensor, version: int, width: int, size: int) -> np.ndarray:
    values = to_f32(tensor).reshape(-1)
    is_bonus = name.endswith("first.weight")
    if version < 6 and "_lerp_" in name:
        return 1 - values  # these give the share of the current token, not of the previous one
    if version == 5 and values.size * size == width:
        values = values.repeat(size)  # version 5.1 has one decay and one bonus for each head
    if values.size != width:
        raise tensor.error(f"has shape {tensor.shape}, but the model's width is {width}")
    return values.reshape(-1, size) if is_bonus and size else values


def _pack_mixes(path: Path, tensors: Tensors, letters: str) -> None:
    for name, tensor in list(tensors.items()):
        stem, _, end = name.partition("time_mix_lerp_")
        if end == "w.weight" and f"{stem}time_mix_lerp_fused.weight" not in tensors:
            names = [f"{stem}time_mix_lerp_{letter}.weight" for letter in letters]
            packed = np.stack([to_f32(_get(path, tensors, each)) for each in names])
            for each in names:
                del tensors[each]
        elif end == "fused.weight":
            packed = to_f32(tensor)
        else:
            continue
        packed = packed.reshape(-1, 1, 1, packed.shape[-1])
        tensors[f"{stem}time_mix_lerp_fused.weight"] = _with_values(tensor, packed)


# Reading .pth files, which hold the parameters as training leaves them.

# Training multiplies by these from the right, so they are transposed.
_LOW_RANK = re.compile(r"\.att\.(time_maa_w|time_decay_w|[wavg])[12]$")


def from_pth(checkpoint: Checkpoint) -> Checkpoint:
    path, raw = checkpoint.path, checkpoint.tensors
    if (version := _version_of(raw)) is None:
        raise FileError(f"{path}: damaged, or not RWKV: it has no first layer of any RWKV version")
    embedding = _get(path, raw, "emb.weight")
    sizes = {
        "vocab_size": embedding.shape[0],
        "embedding_length": embedding.shape[-1],
        "block_count": sum(name.endswith(".ln1.weight") for name in raw),
    }
    tensors = {name: for_inference(tensor, version, name) for name, tensor in raw.items()}
    return from_rwkv_cpp(
        Checkpoint(path, f"rwkv{version}", Settings(path, sizes), tensors), HEAD_EPS
    )


def for_inference(tensor: StoredTensor, version: int, name: str) -> StoredTensor:
    """The parameter as rwkv.cpp would keep it. `name` is its name in training."""
    if _LOW_RANK.search(name) and len(tensor.shape) > 1:
        values = np.ascontiguousarray(float_view(tensor).swapaxes(-1, -2))
        data = values.reshape(-1).view(np.uint8)
        return dataclasses.replace(tensor, shape=values.shape, data=data)
    with np.errstate(over="ignore"):
        if name.endswith(".time_decay") and version < 6:
            logarithm = -np.exp(to_f32(tensor).astype(np.float64))
            return _with_values(tensor, logarithm if version == 4 else np.exp(logarithm))
        if name.endswith(".time_first") and version == 5:
            return _with_values(tensor, np.exp(to_f32(tensor)).reshape(-1, 1, 1))
    if name.endswith(".time_faaaa"):
        return _with_values(tensor, to_f32(tensor).reshape(tensor.shape[0], -1, 1))
    return tensor


# Reading the transformers folders of RWKV's authors and of flash-linear-attention (fla).

# Their names -> those of training.
_FOLDER_NAMES = [
    (WRAPPERS + r"(rwkv\d?\.)?", ""),
    (r"^embeddings\.", "emb."),
    (r"^layers\.", "blocks."),
    (r"^(blocks\.0\.)?pre_(ln|norm)\.", "blocks.0.ln0."),
    (r"^norm\.", "ln_out."),
    (r"^lm_head\.", "head."),
    (r"\.attn_norm\.", ".ln1."),
    (r"\.ffn_norm\.", ".ln2."),
    (r"\.(attention|attn)\.", ".att."),
    (r"\.feed_forward\.", ".ffn."),
    (r"\.time_mix_([kvrg])[a-z]+$", r".time_mix_\1"),
    (r"\.g_norm\.", ".ln_x."),
    (r"\.r_proj\.", ".receptance."),
    (r"\.k_proj\.", ".key."),
    (r"\.v_proj\.", ".value."),
    (r"\.o_proj\.", ".output."),
    (r"\.x_x$", ".x_rwkvag"),
    # fla's low-rank pairs are linear layers, so with ".weight" they are not transposed again.
    (r"_lora\.lora\.0\.weight$", "1.weight"),
    (r"_lora\.lora\.2\.weight$", "2.weight"),
    (r"_lora\.lora\.2\.bias$", "0"),
]
# The config's name -> GGUF's, for sizes that are checked against the tensors.
_SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "embedding_length",
    "attention_hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "head_size": "wkv.head_size",
    "head_dim": "wkv.head_size",
}


def from_transformers(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.settings
    config.allow_only("attn")  # fla's layers of softmax attention
    config.allow_only("hidden_act", "sqrelu")
    config.allow_only("norm_first", True)
    config.allow_only("norm_bias", True)
    config.allow_only("head_size_divisor", 8)
    if checkpoint.architecture == "rwkv4":  # transformers' last norm always has this eps
        config.allow_only("layer_norm_epsilon", 1e-5)

    raw = renamed(checkpoint.tensors, _FOLDER_NAMES)
    for name, tensor in raw.items():
        if tensor.dtype not in FLOATS or not tensor.shape or 0 in tensor.shape:
            raise tensor.error(f"is {tensor.dtype} of shape {tensor.shape}, but must hold floats")
        if ".ln_x." in name:  # mlx-lm folds this norm by head, and llama.cpp wants it flat
            raw[name] = dataclasses.replace(tensor, shape=(math.prod(tensor.shape),))
    if config.get("tie_word_embeddings", bool, False):
        for name, other in (("emb.weight", "head.weight"), ("head.weight", "emb.weight")):
            if other in raw:
                raw.setdefault(name, raw[other])
    found = from_pth(dataclasses.replace(checkpoint, tensors=raw))

    settings = dict(found.settings.values)
    for key, name in _SIZES.items():
        if key in config and name in settings and config.size(key) != settings[name]:
            raise config.error(key, f"the tensors call for {settings[name]}")
    key = "norm_eps" if "norm_eps" in config else "layer_norm_epsilon"
    settings["attention.layer_norm_epsilon"] = config.positive(key, 1e-5)
    ends = checkpoint.stop_tokens | found.stop_tokens
    return checkpoint.translated(
        settings, found.tensors, architecture=found.architecture, stop_tokens=ends
    )


def _architecture(version: int, model_type: str) -> Architecture:
    return Architecture(
        f"rwkv{version}",
        functools.partial(build, version=version),
        model_types=(model_type,),
        from_transformers=from_transformers,
        recognises=lambda tensors: _version_of(tensors) == version,
        from_pth=from_pth,
        from_rwkv_cpp=from_rwkv_cpp,
        export=(lambda *_: {}) if version >= 6 else None,
        f32_matrices=tuple(f".time_mix_{x}.weight" for x in ("w1", "w2", "decay_w1", "decay_w2")),
    )


ARCHITECTURES = list(map(_architecture, (4, 5, 6, 7), ("rwkv", "rwkv5", "rwkv6", "rwkv7")))
