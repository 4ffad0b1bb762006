"""Decides, before any weight is loaded, where a model's layers live and how large a step may be."""

import itertools
import math
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import NamedTuple

import ggpy as gg
from ggpy.llm.cache.pools import LARGEST_STEP, Pool, Pools, slots_for
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.network import Network
from ggpy.rounding import power_above
from ggpy.runtime.budget import Budget
from ggpy.runtime.device_map import Layers, computed, margin

USUAL_LENGTH = 4096
"""The tokens that caches get room for, unless the caller names a context."""
_TRACED_TOKENS = 16
_ARENAS = 4  # a feed holds up to two of the largest step's arenas, and each has scratch memory
_WORKING_SHARE = 1 / 4  # of a device; rather than take more, steps get smaller
_SNAPSHOTS = 4


class Wish(NamedTuple):
    """What to leave room for."""

    sequences: int
    length: int


class Fit(NamedTuple):
    homes: dict[Pool, gg.Backend]
    largest_step: int


def fit(
    budget: Budget, network: Network, pools: Pools, weights: Collection[gg.Tensor], wish: Wish
) -> Fit:
    """Settle `budget.homes`. Room to grow is given up before the model is refused."""
    first = budget.backends[0]
    owners: dict[gg.Tensor, Pool] = {state: pool for pool, state in pools.states.items()}
    if len(budget.backends) == 1 and not budget.pins and not budget.limits:
        # The usual case has nothing to decide, and so no time to spend on a trace.
        _check(budget, {first: sum(first.footprint(x.nbytes) for x in [*weights, *owners])})
        return Fit(dict.fromkeys(pools.states, first), LARGEST_STEP)

    def grown(x: gg.Tensor) -> int:
        """While a pool grows, the old one exists too."""
        if x not in owners:
            return x.nbytes
        slots, one = slots_for(wish.sequences), x.nbytes // pools.slots
        if owners[x].per_token:
            return max(math.ceil(1.5 * slots * wish.length / pools.length), 1) * one
        return (2 * slots + _SNAPSHOTS) * one

    layers = _traced(network, pools)
    for_a_token = _ARENAS * layers.working_bytes / _TRACED_TOKENS
    rooms = {b: budget.room(b) for b in [*budget.backends, *budget.pins.values()]}
    # A device without room for a layer gets none, and must not shrink the others' steps.
    layer_bytes = max(sum(x.nbytes for x in layer) for layer in layers.tensors)
    smallest = min((room for room in rooms.values() if room > layer_bytes), default=math.inf)
    step = min(power_above(wish.length * wish.sequences), LARGEST_STEP)
    while step > 1 and step * for_a_token > _WORKING_SHARE * smallest:
        step //= 2
    steps = [step >> halvings for halvings in range(step.bit_length())]
    for roomy, step in itertools.product((True, False), steps):

        def spare(room: float, roomy: bool = roomy, step: int = step) -> int:
            return math.ceil(step * for_a_token) + roomy * margin(room)

        homes, needs = layers.split(budget, spare, grown if roomy else lambda x: x.nbytes)
        if all(need <= rooms[backend] for backend, need in needs.items()):
            break
    else:
        _check(budget, needs)
    budget.homes = {x: home for x, home in homes.items() if x not in owners}
    return Fit({pool: homes.get(state, first) for state, pool in owners.items()}, step)


def _traced(network: Network, pools: Pools) -> Layers:
    batch = Batch(pools, 1, _TRACED_TOKENS)
    return Layers(computed([*network.outputs(batch, "all"), *batch.updates.values()]))


def check_pins(globs: Collection[str], network: Network, pools: list[Pool]) -> None:
    layers = _traced(network, Pools(pools, _TRACED_TOKENS)).tensors if globs else []
    names = [x.name for layer in layers for x in layer if x.name]
    for glob in globs:
        if not any(fnmatchcase(name, glob) for name in names):
            example = f"; they have names such as {min(names)!r}" if names else ""
            raise gg.Error(f"load: the pin {glob!r} matches no weight or state{example}")


def _check(budget: Budget, needs: dict[gg.Backend, int]) -> None:
    if lacking := [backend for backend, need in needs.items() if need > budget.room(backend)]:
        others = [b for b in budget.backends if b not in lacking and math.isfinite(budget.room(b))]
        shares = "; ".join(
            f"{b.name} would take {needs.get(b, 0):,}, and {budget.described(b)}"
            for b in others + lacking
        )
        raise gg.BackendError(
            f"the model does not fit: it needs {sum(needs.values()):,} bytes ({shares}). "
            "List more backends, raise a budget, or use a smaller quantisation"
        )
