"""One forward pass: a network compiled for one batch shape, and the arrays of its inputs."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

import ggpy as gg
from ggpy.llm.cache import overflow
from ggpy.llm.cache.pools import Pools
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.network import Network
from ggpy.system.mapped import MappedFile

Logits = Literal["last", "all", "none", "probe", "on_device"]
"""What a step returns. "probe" is one number, which is NaN if the last logits would be.

An "on_device" step reads its token from the sampler buffers, and leaves its logits there.
"""
ACTIVATIONS = "activations."
"""The prefix of the inputs that hold the previous pipeline stage's outputs."""


class SamplerBuffers:
    """On the device, a step passes its logits to the sampler here, and gets the next token."""

    def __init__(self, vocabulary: int) -> None:
        self.logits = gg.state(np.broadcast_to(np.float32(0), (1, vocabulary)), name="logits")
        self.token = gg.state(np.zeros((1, 1), np.float32), name="token")
        # A plan fetches an id to check it, unless the graph shows that it is in range.
        self.ids = gg.cast(gg.clamp(self.token, 0, vocabulary - 1), "i32")


class Step:
    def __init__(
        self,
        network: Network,
        pools: Pools,
        buffers: SamplerBuffers,
        shape: tuple[int, int],
        logits: Logits,
        options: dict[str, Any],
    ) -> None:
        batch = Batch(pools, *shape)
        if logits == "on_device":
            batch.tokens = buffers.ids
        elif logits == "probe":
            network = dataclasses.replace(network, head=overflow.probe)
        outputs = network.outputs(batch, logits)
        if logits == "on_device":
            batch.updates[buffers.logits] = outputs.pop()
        self.plan = gg.compile(outputs, updates=batch.updates, **options)
        self.shape = shape
        self.files: Sequence[MappedFile] = ()  # the mapped files that a run may read
        self._cache_length = pools.length
        self._offsets = np.arange(shape[1], dtype=np.int32)
        # Made once and only for the inputs in use, as this is on the path of every token.
        self._inputs = {
            name: np.zeros(x.shape, np.int32)
            for name, x in self.plan.inputs.items()
            if not name.startswith(ACTIVATIONS)
        }
        self._flat = [(name, array.reshape(-1)) for name, array in self._inputs.items()]

    def set_activations(self, arrays: Sequence[np.ndarray]) -> None:
        """Give the next run the outputs of the previous stage."""
        named = ((f"{ACTIVATIONS}{at}", array) for at, array in enumerate(arrays))
        self._inputs.update((name, array) for name, array in named if name in self.plan.inputs)

    def run(self, slots: list[int], starts: list[int], tokens: list[int]) -> tuple[np.ndarray, ...]:
        """`tokens` are those of one sequence, or one for each; padding follows them."""
        for name, array in self._flat:
            match name:
                case "tokens":
                    array[:] = tokens + [0] * (len(array) - len(tokens))
                case "slots":
                    array[:] = slots
                case "positions":
                    array[:] = self._counted_from(starts)
                case "cache_rows":
                    rows = [slot * self._cache_length + at for slot, at in zip(slots, starts)]
                    array[:] = self._counted_from(rows)
                case "lengths":
                    array[0] = len(tokens)
                case "last_rows":
                    array[0] = len(tokens) - 1
                case _:
                    raise gg.Error(f"the model has an input {name!r}, which is none of `Batch`'s")
        return self.plan.run(self._inputs)

    def _counted_from(self, starts: list[int]) -> list[int] | np.ndarray:
        return starts if len(self._offsets) == 1 else self._offsets + starts[0]
