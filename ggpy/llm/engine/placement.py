"""Chooses the device map and the largest step, before any weight is loaded."""

import itertools
import math
from collections.abc import Collection
from fnmatch import fnmatchcase

import ggpy as gg
from ggpy.llm.cache.pools import DeviceMap, Pool, Pools, slots_for
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.network import Network
from ggpy.rounding import power_above
from ggpy.runtime.budget import Budget
from ggpy.runtime.device_map import Layers, computed, margin

USUAL_LENGTH = 4096
"""The tokens that caches get room for, unless the caller names a context."""
_LARGEST_STEP, _LARGEST_FAST_STEP, _FAST_FLOPS = 512, 2048, 2e14
"""A fast GPU needs more tokens to fill its SMs, and above all the tiles of each expert."""
_TRACED_TOKENS = 16
_ARENAS = 4  # a prefill holds up to two of the largest step's arenas, and each has scratch memory
_WORKING_SHARE = 1 / 4  # of a device; rather than take more, steps get smaller
_SNAPSHOTS = 4


def place(
    budget: Budget,
    network: Network,
    pools: Pools,
    weights: Collection[gg.Tensor],
    sequences: int,
    length: int,
) -> tuple[DeviceMap, int]:
    """Fill the budget's device map, and return that of the pools and the largest step.

    It keeps room for `sequences` of `length` tokens, but gives that up before it refuses a model.
    """
    first = budget.backends[0]
    slowest = min(x.rates.matmul_flops for x in [*budget.backends, *budget.pins.values()])
    largest = _LARGEST_FAST_STEP if slowest >= _FAST_FLOPS else _LARGEST_STEP
    owners: dict[gg.Tensor, Pool] = {state: pool for pool, state in pools.states.items()}
    if len(budget.backends) == 1 and not budget.pins and not budget.limits:
        # One device and no limits leave nothing to decide, so skip the trace.
        _check(budget, {first: sum(first.footprint(x.nbytes) for x in [*weights, *owners])})
        return dict.fromkeys(pools.states, first), largest

    def grown(x: gg.Tensor) -> int:
        """Its bytes once the pools have grown. While one grows, the old one exists too."""
        if x not in owners:
            return x.nbytes
        slots, one = slots_for(sequences), x.nbytes // pools.slots
        if owners[x].per_token:
            return max(math.ceil(1.5 * slots * length / pools.length), 1) * one
        return (2 * slots + _SNAPSHOTS) * one

    layers = _traced(network, pools)
    token_bytes = _ARENAS * layers.working_bytes / _TRACED_TOKENS
    rooms = {b: budget.room(b) for b in [*budget.backends, *budget.pins.values()]}
    # A device without room for a layer gets none, and must not shrink the others' steps.
    layer_bytes = max(sum(x.nbytes for x in layer) for layer in layers.tensors)
    smallest = min((room for room in rooms.values() if room > layer_bytes), default=math.inf)
    step = min(power_above(length * sequences), largest)
    while step > 1 and step * token_bytes > _WORKING_SHARE * smallest:
        step //= 2
    steps = [step >> halvings for halvings in range(step.bit_length())]
    for headroom, step in itertools.product((True, False), steps):

        def spare(room: float, headroom: bool = headroom, step: int = step) -> int:
            return math.ceil(step * token_bytes) + headroom * margin(room)

        device_map, needs = layers.split(budget, spare, grown if headroom else lambda x: x.nbytes)
        if all(need <= rooms[backend] for backend, need in needs.items()):
            break
    else:
        _check(budget, needs)
    budget.device_map = {x: device for x, device in device_map.items() if x not in owners}
    return ({pool: device_map.get(state, first) for state, pool in owners.items()}, step)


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
