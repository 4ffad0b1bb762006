"""The Ray actors of a model's stages: their placement, their calls and their failures."""

import collections
import math
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import ggpy as gg
from ggpy.llm.distributed import cluster, heartbeat
from ggpy.llm.distributed.stage import Stage

SECONDS_TO_START = 60
_SECONDS_TO_PING = 5


class Workers:
    """The actors end when this is collected. None is restarted, since its states would be lost."""

    def __init__(self, address: str, count: int, backends: Any) -> None:
        ray = self._ray = cluster.connect(address)
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        self._failure: str | None = None
        self._kind: type[gg.Error] = gg.BackendError
        self._job = _job(ray)
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        cpus, gpus = (sum(x["Resources"].get(k, 0) for x in nodes.values()) for k in ("CPU", "GPU"))
        if cpus < count:
            raise gg.Error(f"load: {count} stages need a CPU each, and the cluster has {cpus:g}")
        gpus = gpus if gpus and cluster.may_use_gpus(backends) else 0
        share = 10**4 // math.ceil(count / gpus) / 10**4 if gpus else 0  # Ray's smallest unit
        bundle = {"CPU": 1.0, "GPU": share} if share else {"CPU": 1.0}
        group = ray.util.placement_group([bundle] * count, "SPREAD")
        self._keys = [f"heartbeat-{os.urandom(8).hex()}" for _ in range(count)]
        self._end = weakref.finalize(self, _end, ray, os.getpid(), self._job, group, self._keys)
        self._end.atexit = False  # they end with the job
        if not group.wait(SECONDS_TO_START):
            self._end()
            raise gg.Error(
                f"load: after {SECONDS_TO_START} s the cluster still has no room for {count} "
                f"stages of {bundle}; `ray status` shows what is in use"
            )
        places = ray.util.placement_group_table(group)["bundles_to_node_id"]
        nodes = {node["NodeID"]: node for node in ray.nodes()}
        sharing = collections.Counter(places.values())
        self.hosts = [nodes[places[at]]["NodeManagerHostname"] for at in range(count)]
        self.cpus = [
            int(nodes[places[at]]["Resources"]["CPU"]) // sharing[places[at]] for at in range(count)
        ]
        actor = ray.remote(num_cpus=1, num_gpus=share, max_restarts=0)(Stage)
        strategies = (PlacementGroupSchedulingStrategy(group, at) for at in range(count))
        self._actors = [
            actor.options(scheduling_strategy=each).remote(key)
            for each, key in zip(strategies, self._keys)
        ]

    def __len__(self) -> int:
        return len(self._actors)

    def close(self) -> None:
        self._end()

    def send(self, stage: int, method: str, *arguments: Any) -> Any:
        """Queue a call, and return its future. An argument may be another's future."""
        self._check()
        return self._actors[stage].call_async.remote(method, *arguments)

    def send_all(self, method: str, *arguments: Any) -> None:
        for stage in range(len(self)):
            self.send(stage, method, *arguments)

    def wait(self, future: Any) -> Any:
        """The result of a `send`."""
        self._check()
        try:
            return self._get(future)
        except self._ray.exceptions.RayError as error:
            if isinstance(getattr(error, "cause", None), gg.FileError):  # the model has changed
                self._kind = gg.FileError
            self._fail(self._failed_stage() or f"a stage failed: {_cause(error)}")

    def ask(self, method: str, arguments: Mapping[int, Sequence[Any]]) -> list[Any]:
        """Call these stages, and wait. A `gg.Error` of theirs is raised as it is."""
        self._check()
        calls = [self._actors[at].call.remote(method, *own) for at, own in arguments.items()]
        try:
            return self._get(calls)
        except self._ray.exceptions.RayError as error:
            cause, failed = getattr(error, "cause", None), self._failed_stage()
            if isinstance(cause, gg.Error) and not failed:
                raise cause from None
            self._fail(failed or f"a stage failed: {_cause(error)}")

    def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        return self.ask(method, dict.fromkeys(range(len(self)), arguments))

    def _get(self, futures: Any) -> Any:
        """Wait for results, for as long as every worker sends heartbeats."""
        listener = heartbeat.Listener(self._keys)
        while True:
            try:
                return self._ray.get(futures, timeout=heartbeat.INTERVAL_SECONDS)
            except self._ray.exceptions.GetTimeoutError:
                pass
            self._check()
            if silence := listener.silent():
                at, seconds = silence
                self._fail(f"{self._named(at)} has not answered for {seconds:g} s")

    def _named(self, at: int) -> str:
        return f"stage {at + 1} of {len(self)}, on {self.hosts[at]},"

    def _check(self) -> None:
        if self._failure:
            self._fail(self._failure)
        if _job(self._ray) != self._job:  # Ray would start or join some cluster on its own
            self._fail("the connection to the cluster was shut down")

    def _fail(self, failure: str) -> NoReturn:
        self._failure = self._failure or failure
        self.close()
        raise self._kind(f"{self._failure}. All sequences are lost; load the model again")

    def _failed_stage(self) -> str | None:
        """The first stage that is dead or has failed. Those after it only miss its results."""
        errors = self._ray.exceptions
        for at, actor in enumerate(self._actors):
            who = self._named(at)
            try:
                self._ray.get(actor.call.remote("ping"), timeout=_SECONDS_TO_PING)
            except errors.GetTimeoutError:
                continue  # it is busy
            except errors.RayTaskError as error:
                return f"{who} failed: {_cause(error)}"
            except errors.RayError:
                return f"{who} died, as when it is killed, runs out of memory or loses its node"
        return None


def _cause(error: Exception) -> str:
    return str(getattr(error, "cause", None) or error).strip().partition("\n")[0].rstrip(".")


def _job(ray: Any) -> object:
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.gcs_address, context.get_job_id()


def _end(ray: Any, process: int, job: object, group: Any, keys: list[str]) -> None:
    if os.getpid() == process and _job(ray) == job:  # a forked child leaves them to its parent
        ray.util.remove_placement_group(group)
        heartbeat.forget(keys)
