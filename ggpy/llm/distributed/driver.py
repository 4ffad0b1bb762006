"""The runner of a model in stages. It keeps the slots, and the workers hold what is in them.

Calls are queued under the runner's lock and awaited outside it, so the stages overlap.
"""

import collections
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

import ggpy as gg
from ggpy.llm.cache.pools import Pool, Pools
from ggpy.llm.distributed import cluster
from ggpy.llm.distributed.parts import cut, survey
from ggpy.llm.distributed.stage import Key, Recipe, StepSummary
from ggpy.llm.distributed.workers import Workers
from ggpy.llm.engine.runner import Runner
from ggpy.llm.engine.step import Logits
from ggpy.llm.layers.network import Network

_STEPS_IN_FLIGHT = 4  # for each stage; more would only pile activations up before a slow one


class StagedRunner(Runner):
    def __init__(
        self, network: Network, pools: list[Pool], recipe: Recipe, stages: int, address: str
    ) -> None:
        self._set_up(network, pools, recipe.context)
        self.lock = _Lock()  # type: ignore[assignment]
        contents = survey(network, pools)
        runs = cut(contents, stages)
        workers = self._workers = Workers(address, stages, recipe.options["backend"])
        loads = {at: (recipe, run, workers.cpus[at]) for at, run in enumerate(runs)}
        try:
            self.largest_step = min(workers.ask("load", loads))
        except BaseException:
            workers.close()
            raise
        owners = {
            pool: at for at, run in enumerate(runs) for x in run for pool in contents[x].pools
        }
        for each in (self.pools, self.shelf):
            for pool in each.states:
                state = _State(workers, owners[pool], each is self.shelf, pools.index(pool))
                each.states[pool] = state  # type: ignore[assignment]
        self.copier = _Copier(workers)  # type: ignore[assignment]
        self._chain = _Chain(workers, runs)

    @property
    def on_one_accelerator(self) -> bool:
        return False

    def grow(self, pools: Pools, slots: int, length: int) -> None:
        self._steps.clear()
        self._workers.ask_all("grow", pools is self.shelf, slots, length, set(pools.taken))
        pools.written += [0] * (slots - pools.slots)
        pools.slots, pools.length = slots, length

    def wait(self, result: Any) -> np.ndarray | None:
        outputs = self._workers.wait(result)
        return np.array(outputs[0]) if outputs else None  # Ray's arrays are read-only

    def _new_step(self, shape: tuple[int, int], logits: Logits) -> Any:
        self._workers.ask_all("prepare", (*shape, logits))
        return _Step(self._chain, shape, logits)


class _Lock:
    """A forked child never waits for it, as the thread that held it may have stayed behind."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        cluster.refuse_in_a_fork()
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


class _Chain:
    """Sends a step through the stages."""

    def __init__(self, workers: Workers, runs: list[range]) -> None:
        self.workers, self.runs = workers, runs
        self._count = 0
        self._in_flight: collections.deque[Any] = collections.deque()

    def send(self, key: Key, inputs: tuple[list[int], list[int], list[int]]) -> Any:
        if len(self._in_flight) == _STEPS_IN_FLIGHT * len(self.workers):
            self.workers.wait(self._in_flight.popleft())
        handed: Any = ()
        for stage in range(len(self.workers)):
            handed = self.workers.send(stage, "run", self._count, key, inputs, handed)
        self._count += 1
        self._in_flight.append(handed)
        return handed


@dataclass(frozen=True)
class StagedPlan:
    """What can be read of a step's plans, which stay in their workers."""

    steps: list[StepSummary]
    text: str

    def explain(self) -> str:
        return self.text

    def profile(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise gg.Error("a model in stages has its plans in the workers; load it without stages")

    to_dot = run = __call__ = profile


class _Step(NamedTuple):
    chain: _Chain
    shape: tuple[int, int]
    logits: Logits
    files: tuple[()] = ()  # each worker checks its own

    @property
    def plan(self) -> StagedPlan:
        workers, steps, texts = self.chain.workers, [], []
        described = workers.ask_all("describe", (*self.shape, self.logits))
        for at, (run, (text, own)) in enumerate(zip(self.chain.runs, described)):
            layers = f"layers {run[0]} to {run[-1]}"
            texts.append(f"stage {at + 1}, on {workers.hosts[at]}: {layers}\n{text}")
            steps += own
        return StagedPlan(steps, "\n\n".join(texts))

    def run(self, slots: list[int], starts: list[int], tokens: list[int]) -> Any:
        return self.chain.send((*self.shape, self.logits), (slots, starts, tokens))


class _State(NamedTuple):
    """Stands for a pool's state in its worker."""

    workers: Workers
    stage: int
    shelf: bool
    pool: int

    def read(self, index: Any) -> np.ndarray:
        return np.array(self.workers.ask("read", {self.stage: (self.shelf, self.pool, index)})[0])

    def write(self, values: np.ndarray, index: Any) -> None:
        self.workers.ask("write", {self.stage: (self.shelf, self.pool, values, index)})


class _Copier(NamedTuple):
    """Has every stage's `Copier` do the same."""

    workers: Workers

    def prepare(self) -> None:
        """Each stage does so as its pools grow."""

    def clear(self, slot: int) -> None:
        self.workers.send_all("clear", slot)

    def fork(self, slot: int, to: int, length: int) -> None:
        self.workers.send_all("fork", slot, to, length)

    def prepare_shelve(self, shelf: Pools) -> None:
        """Waiting for that would empty the pipeline."""

    def shelve(self, slot: int, shelf: Pools, to: int) -> None:
        self.workers.send_all("shelve", slot, to)

    def prepare_rewind(self, shelf: Pools, snapshot: int | None) -> None:
        """As `prepare_shelve`."""

    def rewind(self, slot: int, length: int, shelf: Pools, snapshot: int | None) -> None:
        self.workers.send_all("rewind", slot, length, snapshot)
