"""The driver's side of pipeline parallelism. It assigns slots, and the workers hold their contents.

Calls are queued under the runner's lock and awaited outside it, so the stages overlap.
"""

import collections
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

import ggpy as gg
from ggpy.llm.cache.pools import Pool, Pools
from ggpy.llm.distributed import cluster
from ggpy.llm.distributed.partition import layer_contents, partition
from ggpy.llm.distributed.stage import Key, LoadSpec, SpanSummary
from ggpy.llm.distributed.workers import Workers
from ggpy.llm.engine.runner import Runner
from ggpy.llm.engine.step import Logits
from ggpy.llm.layers.network import Network

_STEPS_IN_FLIGHT = 4  # for each stage; more would only pile activations up before a slow one


class StagedRunner(Runner):
    def __init__(
        self, network: Network, pools: list[Pool], spec: LoadSpec, stages: int, address: str
    ) -> None:
        self._set_up(network, pools, spec.context)
        self.lock = _Lock()  # type: ignore[assignment]
        contents = layer_contents(network, pools)
        layer_ranges = partition(contents, stages)
        workers = self._workers = Workers(address, stages, spec.options["backend"])
        loads = {at: (spec, run, workers.cpus[at]) for at, run in enumerate(layer_ranges)}
        try:
            self.largest_step = min(workers.ask("load", loads))
        except BaseException:
            workers.close()
            raise
        owners = {
            pool: at
            for at, run in enumerate(layer_ranges)
            for x in run
            for pool in contents[x].pools
        }
        for each in (self.pools, self.checkpoint_pool):
            for pool in each.states:
                state = _RemoteState(
                    workers, owners[pool], each is self.checkpoint_pool, pools.index(pool)
                )
                each.states[pool] = state  # type: ignore[assignment]
        self.slot_ops = _RemoteSlotOps(workers)  # type: ignore[assignment]
        self._pipeline = _Pipeline(workers, layer_ranges)

    @property
    def on_one_accelerator(self) -> bool:
        return False

    def grow(self, pools: Pools, slots: int, length: int) -> None:
        self._steps.clear()
        self._workers.ask_all(
            "grow", pools is self.checkpoint_pool, slots, length, set(pools.taken)
        )
        pools.written += [0] * (slots - pools.slots)
        pools.slots, pools.length = slots, length

    def wait(self, result: Any) -> np.ndarray | None:
        outputs = self._workers.wait(result)
        return np.array(outputs[0]) if outputs else None  # Ray's arrays are read-only

    def _new_step(self, shape: tuple[int, int], logits: Logits) -> Any:
        self._workers.ask_all("prepare", (*shape, logits))
        return _RemoteStep(self._pipeline, shape, logits)


class _Lock:
    """A forked child never waits for it, as the thread that held it may have stayed behind."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        cluster.refuse_in_a_fork()
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


class _Pipeline:
    """Sends a step through the stages."""

    def __init__(self, workers: Workers, layer_ranges: list[range]) -> None:
        self.workers, self.layer_ranges = workers, layer_ranges
        self._count = 0
        self._in_flight: collections.deque[Any] = collections.deque()

    def send(self, key: Key, inputs: tuple[list[int], list[int], list[int]]) -> Any:
        if len(self._in_flight) == _STEPS_IN_FLIGHT * len(self.workers):
            self.workers.wait(self._in_flight.popleft())
        activations: Any = ()
        for stage in range(len(self.workers)):
            activations = self.workers.send(stage, "run", self._count, key, inputs, activations)
        self._count += 1
        self._in_flight.append(activations)
        return activations


@dataclass(frozen=True)
class StagedPlan:
    """What can be read of a step's plans, which stay in their workers."""

    steps: list[SpanSummary]
    text: str

    def explain(self) -> str:
        return self.text

    def profile(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise gg.Error("a model in stages has its plans in the workers; load it without stages")

    to_dot = run = __call__ = profile


class _RemoteStep(NamedTuple):
    pipeline: _Pipeline
    shape: tuple[int, int]
    logits: Logits
    files: tuple[()] = ()  # each worker checks its own

    @property
    def plan(self) -> StagedPlan:
        workers, steps, texts = self.pipeline.workers, [], []
        described = workers.ask_all("describe", (*self.shape, self.logits))
        for at, (run, (text, own)) in enumerate(zip(self.pipeline.layer_ranges, described)):
            layers = f"layers {run[0]} to {run[-1]}"
            texts.append(f"stage {at + 1}, on {workers.hosts[at]}: {layers}\n{text}")
            steps += own
        return StagedPlan(steps, "\n\n".join(texts))

    def run(self, slots: list[int], starts: list[int], tokens: list[int]) -> Any:
        return self.pipeline.send((*self.shape, self.logits), (slots, starts, tokens))


class _RemoteState(NamedTuple):
    """A proxy for a pool's state in its worker."""

    workers: Workers
    stage: int
    is_checkpoint: bool
    pool: int

    def read(self, index: Any) -> np.ndarray:
        return np.array(
            self.workers.ask("read", {self.stage: (self.is_checkpoint, self.pool, index)})[0]
        )

    def write(self, values: np.ndarray, index: Any) -> None:
        self.workers.ask("write", {self.stage: (self.is_checkpoint, self.pool, values, index)})


class _RemoteSlotOps(NamedTuple):
    """Forwards each call to the `SlotOps` of every stage."""

    workers: Workers

    def __getattr__(self, method: str) -> Callable[..., None]:
        # Each stage prepares when its pools grow. Waiting for plans here would drain the pipeline.
        if method.startswith("prepare"):
            return lambda *arguments: None
        return partial(self.workers.send_all, "slot_op", method)
