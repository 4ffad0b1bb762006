"""RWKV-5 "Eagle": heads with a matrix of state, and a fixed decay. Version 5.2 adds a gate."""

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.blocks import LayerNorm, Linear, merge_heads, split_heads
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network
from ggpy.llm.models.rwkv import HEAD_EPS, architecture, lerp, network, read_heads, read_mixes


class Heads:
    """From the decay and the mixed inputs to the output; version 6 does the same."""

    def __init__(self, file: Loader, name: str, gated: bool) -> None:
        heads, size = read_heads(file)
        width, eps = heads * size, file.settings.positive("wkv.head_norm_epsilon", HEAD_EPS)
        self.size = size
        self.state = file.state(f"{name}_state", heads, size, size)
        self.key = Linear(file, f"{name}_key", width, width)
        self.value = Linear(file, f"{name}_value", width, width)
        self.receptance = Linear(file, f"{name}_receptance", width, width)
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


class TimeMix:
    def __init__(self, file: Loader, name: str) -> None:
        width, gated = file.settings.size("embedding_length"), f"{name}_gate.weight" in file
        self.mixes = read_mixes(file, name, "kvrg" if gated else "kvr", width)
        self.decay = file.vector(f"{name}_decay.weight", width)
        self.heads = Heads(file, name, gated)

    def __call__(self, x: Tensor, previous: Tensor, batch: Batch) -> Tensor:
        mixed = [lerp(x, previous, mix) for mix in self.mixes]
        return self.heads(gg.repeat(self.decay, x.shape), mixed, batch)


def build(file: Loader) -> Network:
    return network(file, TimeMix)


ARCHITECTURES = [architecture(5, build, model_type="rwkv5", exports=False)]
