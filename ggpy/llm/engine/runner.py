"""The model runner: chooses the steps that feed some tokens, builds their plans and runs them."""

import bisect
import functools
import logging
import math
import operator
import threading
from collections.abc import Iterable, Mapping
from typing import Any, cast, get_args

import numpy as np

import ggpy as gg
from ggpy.llm.cache.manager import CacheManager
from ggpy.llm.cache.pools import PAGE_SIZE, PAGES, SLOTS, UNITS, Pool, pages_for
from ggpy.llm.cache.storage import LocalStorage, Storage
from ggpy.llm.engine.chunks import (
    MOST_DECODED,
    MOST_LOGIT_ROWS,
    MOST_RAGGED,
    MOST_VERIFIED,
    Chunk,
    decode_chunks,
    ragged_chunks,
)
from ggpy.llm.engine.inputs import StepInputs
from ggpy.llm.engine.placement import (
    FIRST_LENGTH,
    SNAPSHOTS,
    USUAL_LENGTH,
    USUAL_PREFIX_BYTES,
    WIDEST_TABLE,
    Headroom,
    place,
)
from ggpy.llm.engine.sampler_buffers import MOST_IDS, SamplerBuffers
from ggpy.llm.engine.step import Logits, Step, StepKind
from ggpy.llm.engine.verify import VerifyStep
from ggpy.llm.layers.batch import BatchShape
from ggpy.llm.layers.network import Network
from ggpy.rounding import power_above
from ggpy.runtime.budget import Budget, NoRoomError
from ggpy.system.forks import pause_for_forks
from ggpy.system.mapped import MappedFile, unchanged

_log = logging.getLogger("ggpy.load")

_GPU_DECODE_BOUNDS = (1, 8, 32, 128, MOST_DECODED)
"""A plan is fused as suits its bound, and a GPU gains from fusing more when there are few rows."""

_GPU_VERIFY_BOUNDS, _HOST_VERIFY_BOUNDS = (8, 32, 128, MOST_VERIFIED), (16, MOST_VERIFIED)

Scheduled = tuple[Step, Chunk]
_ONE_TOKEN = Chunk(slice(1), slice(1), [1], 1)


class Runner:
    """Callers hold `lock`, as all of a model's sequences share its pools and plans."""

    stages = 1
    """So many steps can run at once."""
    usual_prefix_bytes = USUAL_PREFIX_BYTES

    def __init__(
        self,
        network: Network,
        pools: list[Pool],
        weights: list[gg.Tensor],
        context: int | None,
        sequences: int,
        options: dict[str, Any],
    ) -> None:
        self._set_up(network, pools, context)
        self.sampler_buffers = SamplerBuffers(network.vocabulary)
        budget = Budget(options["backend"], options.get("budgets"), options.get("pin"))
        budget.make_room = functools.partial(_clear, self.plan_caches)
        budget.advice = "; load the model with the sequences= and context= that it will have"
        self._budget = budget
        self.options: dict[str, Any] = options | {"budgets": budget}
        length = context or min(USUAL_LENGTH, self.context or USUAL_LENGTH)
        choices = (options.get(name, True) for name in ("fallback", "offload"))
        devices, self.largest_step = place(
            budget, network, pools, weights, sequences, length, self.context, *choices
        )
        self.uses_a_gpu = not all(x.host for x in budget.devices)
        homes = {x: {pool: on for pool, on in devices.items() if pool.unit == x} for x in UNITS}
        first_pages, headroom = pages_for(min(length, FIRST_LENGTH)), Headroom(budget, weights)
        storages = {
            unit: LocalStorage(
                unit, own, 1 if unit == SLOTS else first_pages, headroom, self.options
            )
            for unit, own in homes.items()
        }
        pages, promised = storages[PAGES], sequences * pages_for(length)
        fits = all(
            pages.bytes_on(x, promised) <= headroom.left(x) for x in {*homes[PAGES].values()}
        )
        storages[SLOTS].leave_room_for(pages, promised if fits else 0, sequences + SNAPSHOTS)
        self.usual_prefix_bytes = headroom.prefix_bytes(devices.values())
        self.states = {pool: storages[pool.unit].states[pool] for pool in devices}
        self.plan_caches += [storage.copy_plans for storage in storages.values()]
        self._use(storages)
        pause_for_forks(self.lock)

    def _set_up(self, network: Network, pools: list[Pool], context: int | None) -> None:
        if context and network.context and context > network.context:
            _log.warning("the model was trained on %d tokens, not %d", network.context, context)
        self.network = network
        self.context = context or network.context
        self.short_context = network.short_context or 0
        self.lock = threading.RLock()
        self.files: list[MappedFile] = []  # the mapped files that hold the weights
        self.can_overflow = any(pool.dtype != "f32" for pool in pools)
        self.is_recurrent = not all(pool.per_token for pool in pools)
        self._steps: dict[StepKind, Step] = {}
        # When memory is short, all plans go, since any of them keeps the arena that they share.
        self.plan_caches: list[dict[Any, Any]] = [self._steps]

    def _use(self, storages: Mapping[str, Storage]) -> None:
        self.cache = CacheManager(storages, self.context)
        self._usual_table = min(self.cache.widest_table, WIDEST_TABLE)
        self._usual_length = self._usual_table * PAGE_SIZE if self.cache.tables else math.inf
        self._one_token = {x: StepKind(x, self._usual_table) for x in get_args(Logits)}

    @property
    def on_one_accelerator(self) -> bool:
        """Whether one GPU runs the whole model. If not, the host takes part in every step."""
        used = self._used_devices()
        return len(used) == 1 and not used.pop().host and self.network.vocabulary <= MOST_IDS

    def _used_devices(self) -> set[gg.Backend]:
        budget = self._budget
        homes = (budget.pins, budget.spilled, budget.device_map or {})
        return {budget.backends[0]}.union(*(each.values() for each in homes))

    @property
    def most_sequences(self) -> int:
        """In one decode step."""
        return min(self.largest_step, MOST_DECODED)

    def check_room(self, length: int, more: int) -> None:
        if self.context is not None and length + more > self.context:
            raise gg.Error(
                f"context: {length} tokens and {more} more do not fit in {self.context}; "
                "load the model with a larger context"
            )

    def reserve(self, starts: list[int], counts: list[int], histories: Iterable[int] = ()) -> None:
        """Make room for so many more tokens in sequences of these lengths.

        With `histories`, their windows slide between the steps, and keep so many tokens more.
        """
        if self.context is not None and max(starts) + max(counts) > self.context:
            for start, count in zip(starts, counts):
                self.check_room(start, count)
        reaches = [x + self.largest_step for x in histories] if self.cache.windows.window else []
        self.cache.reserve_tokens(starts, counts, reaches=reaches or None)

    def schedule(self, starts: list[int], counts: list[int], logits: Logits) -> list[Scheduled]:
        """The steps that feed these tokens, with all their plans built, so that none can fail."""
        while True:
            try:
                return self._scheduled(starts, counts, logits)
            except NoRoomError:
                if self.largest_step == 1 or counts == [1]:
                    raise
            self.halve_steps(is_ragged=max(counts) > 1)

    def halve_steps(self, is_ragged: bool) -> None:
        self.largest_step = (self.largest_step if is_ragged else self.most_sequences) // 2
        _clear(self.plan_caches)
        _log.warning("memory is short, so steps now take %d tokens at most", self.largest_step)

    def schedule_rows(
        self, starts: list[int], counts: list[int], rows: list[int], on_device: bool
    ) -> Scheduled:
        """One step, within the runner's limits, that gives logits for these of its tokens."""
        count, total = len(counts), sum(counts)
        if on_device:
            rows = rows or [total - 1]  # to store no rows would need a plan for each size
            self._reserve_logits(len(rows))
        is_ragged = total > 1 and not total == count == len(rows)
        chunk = Chunk(slice(count), slice(total), counts, len(rows), rows if is_ragged else None)
        longest = max(map(operator.add, starts, counts))
        kind = self._kind(chunk, is_ragged, longest, "on_device" if on_device else "last")
        if is_ragged and len(rows) > kind.most_sequences:
            kind = kind._replace(most_rows=min(self.largest_step, MOST_LOGIT_ROWS))
        return self._prepared(kind, chunk, longest)

    def schedule_verify(self, starts: list[int], counts: list[int], on_device: bool) -> Scheduled:
        """One step with logits for all its tokens, up to `most_verified`. `commit` must follow."""
        count, total = len(counts), sum(counts)
        if on_device:
            self._reserve_logits(total)
        bounds = _GPU_VERIFY_BOUNDS if self.uses_a_gpu else _HOST_VERIFY_BOUNDS
        bound = min(bounds[bisect.bisect_left(bounds, total)], self.most_verified)
        sequences = (1, 1) if count == 1 else (2, min(bound, MOST_RAGGED))
        longest = max(map(operator.add, starts, counts))
        logits: Logits = "on_device" if on_device else "last"
        kind = StepKind(logits, self._widest_table(longest), *sequences, bound, verifies=True)
        chunk = Chunk(slice(count), slice(total), counts, total, list(range(total)))
        return self._prepared(kind, chunk, longest)

    @property
    def most_verified(self) -> int:
        """The tokens in a verify step. It takes `ragged_sequences` at most."""
        return min(self.largest_step, MOST_VERIFIED)

    def commit(
        self, scheduled: Scheduled, slots: list[int], starts: list[int], kept: list[int]
    ) -> None:
        """Keep so many of each sequence's tokens in the last verify step, and at least one.

        If there is no room for that, the sequences keep none, and it raises `NoRoomError`.
        """
        step, chunk = scheduled
        try:
            if self.is_recurrent:
                cast(VerifyStep, step).commit(slots, chunk.counts, kept)
        except NoRoomError:
            kept = [0] * len(kept)
            raise
        finally:
            for slot, start, count, own in zip(slots, starts, chunk.counts, kept):
                if pages_for(start + own) < pages_for(start + count):
                    self.cache.truncate(slot, start + own)

    def _reserve_logits(self, rows: int) -> None:
        if rows > (buffer := self.sampler_buffers.logits).rows:
            self._budget.grow([buffer], power_above(rows))

    def _scheduled(self, starts: list[int], counts: list[int], logits: Logits) -> list[Scheduled]:
        is_ragged, lengths, scheduled = max(counts) > 1, list(starts), []
        if is_ragged:
            chunks = ragged_chunks(counts, self.largest_step, self.ragged_sequences)
        else:
            chunks = decode_chunks(len(counts), self.most_sequences)
        for chunk in chunks:
            lengths[chunk.sequences] = map(operator.add, lengths[chunk.sequences], chunk.counts)
            longest = max(lengths[chunk.sequences])
            if logits == "none":
                chunk = chunk._replace(finished=0)
            kind = self._kind(chunk, is_ragged, longest, logits)
            scheduled.append(self._prepared(kind, chunk, longest))
        return scheduled

    def _prepared(self, kind: StepKind, chunk: Chunk, longest: int) -> Scheduled:
        step = self.step(kind)
        if step.has_fixed_shapes:
            with unchanged(step.files):
                step.prepare(self._sizes(kind, chunk, longest))
        return step, chunk

    def schedule_one(self, start: int, logits: Logits) -> Scheduled:
        """`reserve` and `schedule` for one token, with as little work as can be."""
        self.check_room(start, 1)
        if not start % PAGE_SIZE:
            self.cache.reserve_pages([1])
        step = self._steps.get(self._one_token["last" if logits == "all" else logits])
        if step is None or step.has_fixed_shapes or start >= self._usual_length:
            return self.schedule([start], [1], logits)[0]
        for file in step.files:
            file.check()
        return step, _ONE_TOKEN

    @property
    def ragged_sequences(self) -> int:
        return min(self.largest_step, MOST_RAGGED)

    def _widest_table(self, longest: int) -> int:
        """The bound of the plans that serve a sequence of this length."""
        return max(self._usual_table, self.cache.table_width(longest))

    def _kind(self, chunk: Chunk, is_ragged: bool, longest: int, logits: Logits) -> StepKind:
        table = self._widest_table(longest)
        if is_ragged and self.largest_step > 1:
            logits = logits if logits in ("all", "on_device") else "last"
            return StepKind(logits, table, 1, self.ragged_sequences, self.largest_step)
        count, most = len(chunk.counts), self.most_sequences
        if count == 1:
            logits = "last" if logits == "all" else logits if chunk.finished else "none"
            return StepKind(logits, table)
        bounds = _GPU_DECODE_BOUNDS if self.uses_a_gpu else (1, most)
        at = bisect.bisect_left(bounds, count)
        return StepKind(logits, table, bounds[at - 1] + 1, min(bounds[at], most))

    def _sizes(self, kind: StepKind, chunk: Chunk, longest: int) -> BatchShape:
        tokens = kind.most_tokens and sum(chunk.counts)
        width = self.cache.table_width(longest)
        return BatchShape(len(chunk.counts), tokens, chunk.logit_rows, width)

    def plan(self, tokens: int, sequences: int) -> gg.Plan:
        """The plan of the last step that feeds so many tokens to each of these sequences."""
        self.check_room(0, tokens)
        count = min(sequences, self.most_sequences if tokens == 1 else self.ragged_sequences)
        step, chunk = self.schedule([0] * count, [tokens] * count, "last")[-1]
        return step.plan(self._sizes(step.kind, chunk, tokens))

    def step(self, kind: StepKind) -> Step:
        if kind not in self._steps:
            with unchanged(self.files):  # this uploads the weights
                step = self._new_step(kind)
            self._steps[kind] = step
        step = self._steps[kind]
        for file in step.files:
            file.check()
        return step

    def _new_step(self, kind: StepKind) -> Step:
        make = VerifyStep if kind.verifies else Step
        step = make(self.network, self.states, self.sampler_buffers, kind, self.options)
        gpus = {x.name for x in self._budget.devices if not x.host}
        if not step.backends or step.backends - gpus or any(x.host for x in self._used_devices()):
            step.files = self.files
        return step

    def run(
        self, scheduled: Scheduled, slots: list[int], starts: list[int], tokens: list[int]
    ) -> Any:
        """Run a chunk on its own sequences and tokens. The result is for `wait`."""
        step, (_, _, counts, finished, rows) = scheduled
        pages, windows = self.cache.extend(slots, list(map(operator.add, starts, counts)))
        is_long = [x in self.cache.long_slots for x in slots] if self.short_context else None
        inputs = StepInputs(tokens, slots, starts, counts, finished, pages, rows, windows, is_long)
        result = step.run(inputs)
        for file in step.files:
            file.check()
        return result

    def wait(self, result: Any) -> np.ndarray | None:
        """The logits of a run. This alone is called without the lock."""
        return result[0] if result else None


def _clear(plan_caches: list[dict[Any, Any]]) -> None:
    for plans in plan_caches:
        plans.clear()
