"""RWKV-7 "Goose": a generalised delta rule over time."""

import math

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.blocks import LayerNorm, Linear, merge_heads, split_heads
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network
from ggpy.llm.models.rwkv import (
    HEAD_EPS,
    LowRank,
    architecture,
    lerp,
    network,
    read_heads,
    read_mixes,
)


class TimeMix:
    def __init__(self, file: Loader, name: str) -> None:
        heads, size = read_heads(file)
        width = heads * size
        self.head_size = size
        self.is_first = name.startswith("blk.0.")
        self.state = file.state(f"{name}_state", heads, size, size)
        self.mixes = read_mixes(file, name, "rwkvag", width)
        self.receptance = Linear(file, f"{name}_receptance", width, width)
        self.key = Linear(file, f"{name}_key", width, width)
        self.value = Linear(file, f"{name}_value", width, width)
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


def build(file: Loader) -> Network:
    return network(file, TimeMix, gated=False)


ARCHITECTURES = [architecture(7, build, model_type="rwkv7", exports=True)]
