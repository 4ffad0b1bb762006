"""RWKV-7 "Goose": a generalised delta rule over time, and a squared-ReLU mix over channels."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.batch import Batch
from ggpy.llm.loader import Loader
from ggpy.llm.models.blocks import Embedding, LayerNorm, Linear, merge_heads, split_heads
from ggpy.llm.network import Network


@dataclass(frozen=True)
class Sizes:
    width: int
    heads: int
    head_size: int
    hidden: int | None  # rwkv.cpp's header does not say
    eps: float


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


class TimeMix:
    def __init__(self, file: Loader, name: str, sizes: Sizes, is_first: bool) -> None:
        width, heads, size = sizes.width, sizes.heads, sizes.head_size
        self.head_size = size
        self.is_first = is_first
        self.shift = file.state(f"{name}_shift", width)
        self.state = file.state(f"{name}_state", heads, size, size)
        self.mixes = file.vector(f"{name}_lerp_fused.weight", 6, width)
        self.receptance = Linear(file, f"{name}_receptance", width, width)
        self.key = Linear(file, f"{name}_key", width, width)
        self.value = Linear(file, f"{name}_value", width, width)
        self.decay = LowRank(file, f"{name}_w", width, gg.tanh)
        self.decay_bias = file.vector(f"{name}_w0.weight", width)
        self.rate = LowRank(file, f"{name}_a", width, None)
        self.rate_bias = file.vector(f"{name}_a0.weight", width)
        self.gate = LowRank(file, f"{name}_g", width, gg.sigmoid)
        if is_first:  # its value is the one that the others mix in
            for index in range(3):
                file.skip(f"{name}_v{index}.weight")
        else:
            self.residual = LowRank(file, f"{name}_v", width, None)
            self.residual_bias = file.vector(f"{name}_v0.weight", width)
        self.k_k = file.vector(f"{name}_k_k.weight", width)
        self.k_a = file.vector(f"{name}_k_a.weight", width)
        self.r_k = file.vector(f"{name}_r_k.weight", heads, size)
        self.norm = LayerNorm(file, f"{name}_ln", heads, size, eps=64e-5)
        self.output = Linear(file, f"{name}_output", width, width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        previous = batch.previous(self.shift, x)
        xr, xw, xk, xv, xa, xg = (x + (previous - x) * self.mixes[i] for i in range(6))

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
            v = v + (batch.carried["first_value"] - v) * share

        removal_key = gg.l2_norm(split_heads(k * self.k_k, self.head_size), 1e-12)
        adjustable = k * self.k_a
        k = k + (a * adjustable - adjustable)

        r, w, k, v, a = (split_heads(each, self.head_size) for each in (r, w, k, v, a))
        out = batch.recur(self.state, gg.rwkv_wkv7, r, w, k, v, -removal_key, removal_key * a)
        out = self.norm(out) + v * gg.sum_rows(k * r * self.r_k)
        return self.output(merge_heads(out) * g)


class ChannelMix:
    def __init__(self, file: Loader, name: str, sizes: Sizes) -> None:
        self.shift = file.state(f"{name}_shift", sizes.width)
        self.mix = file.vector(f"{name}_lerp_k.weight", sizes.width)
        self.key = Linear(file, f"{name}_key", sizes.width, sizes.hidden)
        self.value = Linear(file, f"{name}_value", self.key.outputs, sizes.width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        mixed = x + (batch.previous(self.shift, x) - x) * self.mix
        return self.value(gg.sqr(gg.relu(self.key(mixed))))


class Layer:
    def __init__(self, file: Loader, index: int, sizes: Sizes) -> None:
        name = f"blk.{index}"
        self.time_norm = LayerNorm(file, f"{name}.attn_norm", sizes.width, eps=sizes.eps)
        self.time_mix = TimeMix(file, f"{name}.time_mix", sizes, is_first=index == 0)
        self.channel_norm = LayerNorm(file, f"{name}.attn_norm_2", sizes.width, eps=sizes.eps)
        self.channel_mix = ChannelMix(file, f"{name}.channel_mix", sizes)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.time_mix(self.time_norm(x), batch)
        return x + self.channel_mix(self.channel_norm(x), batch)


def read_sizes(file: Loader) -> Sizes:
    settings = file.settings
    settings.allow_only("token_shift_count", 2)
    width, head_size = settings.size("embedding_length"), settings.size("wkv.head_size")
    if width % head_size:
        raise settings.error("wkv.head_size", f"it must divide the width, {width}")
    hidden = settings.size("feed_forward_length") if "feed_forward_length" in settings else None
    eps = settings.positive("attention.layer_norm_epsilon", 1e-5)
    return Sizes(width, width // head_size, head_size, hidden, eps)


def build(file: Loader) -> Network:
    sizes = read_sizes(file)
    embedding = Embedding(file, sizes.width)
    first_norm = LayerNorm(file, "token_embd_norm", sizes.width, eps=sizes.eps)
    layers = [Layer(file, index, sizes) for index in range(file.settings.size("block_count"))]
    last_norm = LayerNorm(file, "output_norm", sizes.width, eps=sizes.eps)
    output = Linear(file, "output", sizes.width, embedding.vocabulary)
    return Network(
        embedding.vocabulary,
        embed=lambda tokens: first_norm(embedding(tokens)),
        layers=layers,
        head=lambda x: output(last_norm(x)),
    )
