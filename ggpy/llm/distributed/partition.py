"""Splits a network into pipeline stages with about equal bytes of weights, and builds the graph
of one stage."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.cache.pools import Pool
from ggpy.llm.engine.step import ACTIVATIONS
from ggpy.llm.layers.batch import Batch, BatchShape
from ggpy.llm.layers.network import Network, through
from ggpy.runtime.device_map import computed, stored_inputs


class LayerContents(NamedTuple):
    """A layer's weights and pools. The first layer includes the embedding, the last the head."""

    weights: set[Tensor]
    pools: list[Pool]
    borrowed: list[Pool]  # the caches of earlier layers that it reads


def layer_contents(network: Network, pools: list[Pool]) -> list[LayerContents]:
    """Traces one decode step to find which weights and pools each layer reads."""
    batch, found = Batch.blank(pools, BatchShape()), list[LayerContents]()
    x, seen, left = network.embed(batch.tokens), set[Tensor](), list(pools)
    for at, layer in enumerate(network.layers, 1):
        x, is_last = layer(x, batch), at == len(network.layers)
        roots = [network.head(x) if is_last else x, *batch.carried.values()]
        nodes = computed([*roots, *batch.updates.values()], stop=seen)
        seen.update(nodes)
        stored = {tensor for node in nodes for tensor in stored_inputs(node)}
        own = [pool for pool in left if is_last or batch.states[pool][0] in stored]
        left = [pool for pool in left if pool not in own]
        weights: set[Tensor] = {x for x in stored if not isinstance(x, gg.State)}
        found.append(LayerContents(weights, own, [x for x in batch.attended if x not in own]))
        batch.attended.clear()
    return found


def partition(contents: list[LayerContents], stages: int) -> list[range]:
    """The layers of each stage. Those that share a cache stay together."""
    count = len(contents)
    if stages > count:
        raise gg.Error(f"load: {stages} stages need as many layers, and the model has {count}")
    owners = {pool: at for at, each in enumerate(contents) for pool in each.pools}
    joined = {
        cut
        for at, each in enumerate(contents)
        for pool in each.borrowed
        for cut in range(owners[pool] + 1, at + 1)
    }
    cuts = [at for at in range(1, count) if at not in joined]
    if stages > len(cuts) + 1:
        raise gg.Error(f"load: layers that share caches allow {len(cuts) + 1} stages, not {stages}")
    totals = [0, *itertools.accumulate(sum(x.nbytes for x in each.weights) for each in contents)]
    ends = [0]
    for stage in range(1, stages):
        share = totals[-1] * stage / stages
        places = (at for at in cuts[: len(cuts) - stages + stage + 1] if at > ends[-1])
        ends.append(min((abs(totals[at] - share), at) for at in places)[1])
    return list(itertools.starmap(range, itertools.pairwise([*ends, count])))


@dataclass(frozen=True, kw_only=True)
class StageNetwork(Network):
    """A stage's layers. Its inputs and outputs are the activations and `batch.carried`."""

    own: range
    pools: list[Pool]  # of the whole network

    @property
    def is_last(self) -> bool:
        return self.own.stop == len(self.layers)

    def outputs(self, batch: Batch, logits: str) -> list[Tensor]:
        x, earlier = self._start(batch)
        layers = self.layers[self.own.start : self.own.stop]
        if self.is_last:
            outputs = self.ending(x, layers, batch, logits)
        else:
            outputs = [through(layers, x, batch), *batch.carried.values()]
        nodes = computed([*outputs, *batch.updates.values()])
        if not earlier.isdisjoint(nodes):
            raise gg.Error("stages: layers must pass values on through `batch.carried` alone")
        return outputs

    def _start(self, batch: Batch) -> tuple[Tensor, set[Tensor]]:
        """The first layer's input, and the nodes of a step that only other stages can compute."""
        if not self.own.start:
            return self.embed(batch.tokens), set()
        # The earlier layers are traced only for the shapes of their results.
        before = Batch.blank(self.pools, batch.shape)
        x = through(self.layers[: self.own.start], self.embed(before.tokens), before)
        values = [x, *before.carried.values()]
        x, *carried = (
            gg.input(f"{ACTIVATIONS}{at}", v.shape, v.dtype) for at, v in enumerate(values)
        )
        batch.carried.update(zip(before.carried, carried))
        theirs = {before.tokens, *itertools.chain(*before.states.values())}
        return x, {node for node in computed(values) if any(x.base in theirs for x in node.inputs)}
