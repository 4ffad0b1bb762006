"""A network compiled for one size of step, and the filling of its inputs."""

from typing import Any, Literal, NamedTuple

import numpy as np

import ggpy as gg
from ggpy.llm.batch import Batch
from ggpy.llm.network import Network
from ggpy.llm.pools import Pools

Logits = Literal["last", "all", "none"]


class Row(NamedTuple):
    """One sequence's part in a step."""

    slot: int
    start: int
    tokens: list[int]


class Step:
    def __init__(
        self,
        network: Network,
        pools: Pools,
        shape: tuple[int, int],
        logits: Logits,
        options: dict[str, Any],
    ) -> None:
        batch = Batch(pools, *shape)
        x = network.embed(batch.tokens)
        for layer in network.layers:
            x = layer(x, batch)
        outputs = (
            [] if logits == "none" else [network.head(x if logits == "all" else batch.last(x))]
        )
        self.plan = gg.compile(outputs, updates=batch.updates, **options)
        self._cache_length = pools.length
        self._offsets = np.arange(shape[1], dtype=np.int32)
        # Made once and only for the inputs in use, as this is on the path of every token.
        self._inputs = {name: np.zeros(x.shape, np.int32) for name, x in self.plan.inputs.items()}

    def run(self, rows: list[Row]) -> np.ndarray | None:
        for name, array in self._inputs.items():
            self._fill(name, array, rows)
        outputs = self.plan.run(self._inputs)
        return outputs[0] if outputs else None

    def _fill(self, name: str, array: np.ndarray, rows: list[Row]) -> None:
        width = len(self._offsets)
        for index, (slot, start, tokens) in enumerate(rows):
            match name:
                case "tokens":
                    array[index] = tokens + [0] * (width - len(tokens))
                case "slots":
                    array[index] = slot
                case "positions":
                    array[index] = self._offsets + start
                case "cache_rows":
                    array[index] = self._offsets + (slot * self._cache_length + start)
                case "lengths":
                    array[index] = len(tokens)
                case "last_rows":
                    array[index] = index * width + max(len(tokens) - 1, 0)
                case _:
                    raise gg.Error(f"the model has an input {name!r}, which is none of `Batch`'s")
