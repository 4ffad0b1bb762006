"""RWKV-4 "Dove": each channel averages its past values, weighted by their keys and their age."""

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.blocks import Linear
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network
from ggpy.llm.models.rwkv import architecture, lerp, network, read_mixes


class TimeMix:
    def __init__(self, file: Loader, name: str) -> None:
        width = file.settings.size("embedding_length")
        self.state = file.state(f"{name}_state", 3, width)
        self.mixes = read_mixes(file, name, "kvr", width)
        self.key = Linear(file, f"{name}_key", width, width)
        self.value = Linear(file, f"{name}_value", width, width)
        self.receptance = Linear(file, f"{name}_receptance", width, width)
        self.bonus = file.vector(f"{name}_first.weight", width)
        self.log_decay = file.vector(f"{name}_decay.weight", width)
        self.output = Linear(file, f"{name}_output", width, width)

    def __call__(self, x: Tensor, previous: Tensor, batch: Batch) -> Tensor:
        xk, xv, xr = (lerp(x, previous, mix) for mix in self.mixes)
        k, v, r = self.key(xk), self.value(xv), gg.sigmoid(self.receptance(xr))
        average = batch.recur(self.state, gg.rwkv_wkv4, k, v, self.bonus, self.log_decay)
        return self.output(r * average)


def build(file: Loader) -> Network:
    return network(file, TimeMix)


ARCHITECTURES = [architecture(4, build, model_type="rwkv", exports=False)]
