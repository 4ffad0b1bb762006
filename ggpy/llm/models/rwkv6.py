"""RWKV-6 "Finch": version 5, with a decay and mixes that depend on the token."""

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.blocks import Linear
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network
from ggpy.llm.models.rwkv import LowRank, architecture, lerp, network, read_mixes
from ggpy.llm.models.rwkv5 import Heads


class TimeMix:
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


def build(file: Loader) -> Network:
    return network(file, TimeMix, halve_every=file.settings.get("rescale_every_n_layers", int, 0))


ARCHITECTURES = [architecture(6, build, model_type="rwkv6", exports=True)]
