"""One pipeline stage, which runs in a Ray worker. It tracks no sequences; the driver does."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import ggpy as gg
from ggpy.llm import reading
from ggpy.llm.cache.pools import Pools
from ggpy.llm.checkpoint import identity
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.distributed import heartbeat
from ggpy.llm.distributed.partition import StageNetwork, layer_contents
from ggpy.llm.engine.runner import Runner
from ggpy.llm.engine.step import Logits, Step
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network
from ggpy.runtime import discovery

# Smaller than one device would take, so that a prompt or a batch is in several stages at once.
_LARGEST_HOST_STEP, _LARGEST_GPU_STEP = 64, 256

Key = tuple[int, int, Logits]


class LoadSpec(NamedTuple):
    """All that `llm.load` needs to make the same model in another process."""

    source: str
    architecture: str
    build: Callable[[Loader], Network]
    fingerprint: object
    context: int | None
    sequences: int
    options: dict[str, Any]


class SpanSummary(NamedTuple):
    backend: str
    pattern: str | None
    ops: list[str]


def fingerprint(checkpoint: Checkpoint) -> object:
    """Identifies a model by their settings, shapes and samples, without reading all of it."""
    layout = {name: (each.dtype, each.shape) for name, each in checkpoint.tensors.items()}
    return layout, identity.sketch(checkpoint)


class Stage:
    """Calls come in the driver's order, through `call` or `call_async`."""

    def __init__(self, heartbeat_key: str | None = None) -> None:
        if heartbeat_key:
            heartbeat.start(heartbeat_key)
        self._failure: Exception | None = None
        self._runs = 0

    def call(self, method: str, *arguments: Any) -> Any:
        """Run a method that the driver waits for. The stage stays usable if it fails."""
        if self._failure:
            raise self._failure
        return getattr(self, method)(*arguments)

    def call_async(self, method: str, *arguments: Any) -> Any:
        """Run a method that the driver does not wait for. If it fails, so do all later calls."""
        try:
            return self.call(method, *arguments)
        except Exception as error:
            self._failure = error
            raise

    def ping(self) -> int:
        return self._runs

    def load(self, spec: LoadSpec, layers: range, cpus: int) -> int:
        """Returns the most tokens that a step should take."""
        options = dict(spec.options)
        if not options.get("threads") and cpus < (os.cpu_count() or 1):
            options["threads"] = cpus  # it shares its node
        gg.compile([], **options)
        checkpoint = reading.read(spec.source, [spec.architecture])
        if fingerprint(checkpoint) != spec.fingerprint:
            raise gg.FileError(f"{spec.source}: a worker has another model there")
        loader = Loader(checkpoint, exact=options.get("precision") == "exact")
        network = spec.build(loader)
        contents = layer_contents(network, loader.pools)[layers.start : layers.stop]
        self._all_pools = loader.pools
        self._network = StageNetwork(**vars(network), own=layers, pools=loader.pools)
        pools = [pool for each in contents for pool in each.pools]
        weights = list(set[gg.Tensor]().union(*(each.weights for each in contents)))
        runner = self._runner = Runner(
            self._network, pools, weights, spec.context, spec.sequences, options
        )
        runner.files = identity.mapped_files(checkpoint)
        runner.slot_ops.prepare()
        on_a_host = discovery.listed(options["backend"])[0].host
        return min(runner.largest_step, _LARGEST_HOST_STEP if on_a_host else _LARGEST_GPU_STEP)

    def prepare(self, key: Key) -> None:
        self._step(key)

    def describe(self, key: Key) -> tuple[str, list[SpanSummary]]:
        plan = self._step(key).plan
        return plan.explain(), [SpanSummary(x.backend, x.pattern, x.ops) for x in plan.steps]

    def run(
        self,
        number: int,
        key: Key,
        inputs: tuple[list[int], list[int], list[int]],
        activations: Sequence[np.ndarray],
    ) -> Any:
        if number != self._runs:  # Ray drops a call whose input was lost
            raise gg.BackendError("the activations of a step were lost on their way")
        self._runs += 1
        step = self._step(key)
        step.set_activations(activations)
        return self._runner.run(step, *inputs)

    def grow(self, is_checkpoint: bool, slots: int, length: int, taken: set[int]) -> None:
        pools = self._pools(is_checkpoint)
        pools.taken = taken
        # They are larger than the driver knows if another stage once failed to grow.
        self._runner.grow(pools, max(slots, pools.slots), max(length, pools.length))

    def slot_op(self, method: str, *arguments: Any) -> None:
        getattr(self._runner.slot_ops, method)(*arguments)

    def read(self, is_checkpoint: bool, pool: int, index: Any) -> np.ndarray:
        return self._pools(is_checkpoint).states[self._all_pools[pool]].read(index)

    def write(self, is_checkpoint: bool, pool: int, values: np.ndarray, index: Any) -> None:
        pools = self._pools(is_checkpoint)
        if self._all_pools[pool].per_token:
            pools.written[index[0]] = max(pools.written[index[0]], len(values))
        pools.states[self._all_pools[pool]].write(values, index)

    def _pools(self, is_checkpoint: bool) -> Pools:
        return self._runner.checkpoint_pool if is_checkpoint else self._runner.pools

    def _step(self, key: Key) -> Step:
        sequences, tokens, logits = key
        return self._runner.step(sequences, tokens, logits if self._network.is_last else "all")
