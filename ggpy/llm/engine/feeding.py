"""Appends tokens to sequences, in as many steps as they need."""

import collections
from typing import Any

import numpy as np

from ggpy.llm.engine.runner import Runner, Scheduled
from ggpy.llm.engine.sequence_data import InUse, SequenceData, advance
from ggpy.llm.engine.step import Logits
from ggpy.system.interrupts import Uninterrupted


def refeed_if_crossing(batch: list[SequenceData], counts: list[int]) -> None:
    """Rewrite the caches of those that will end on the other side of the `short_context`.

    That takes a new slot, so a failure changes nothing. The caller holds the lock.
    """
    for data, count in zip(batch, counts):
        runner = data.runner
        is_long = data.length + count > runner.short_context
        if is_long == (data.slot in runner.cache.long_slots):
            continue
        with InUse(data):
            runner.check_room(data.length, count)
            again = SequenceData.empty(runner, data.history.limit)
            if is_long:
                runner.cache.long_slots.add(again.slot)
            if tokens := data.first_tokens[: data.length]:
                run(runner, [again], prepare(runner, [again], [len(tokens)], "none"), tokens)
            with Uninterrupted():
                data.slot, data.handle = again.slot, data.handle and again.handle


def prepare(
    runner: Runner, batch: list[SequenceData], counts: list[int], logits: Logits
) -> list[Scheduled]:
    """All that can fail, before any sequence changes. The caller holds the lock."""
    starts = [data.length for data in batch]
    runner.reserve(starts, counts, (data.longest_history for data in batch))
    steps = runner.schedule(starts, counts, logits)
    if len(steps) > 1 and runner.is_recurrent:
        remembering = (x for _, chunk in steps for x in batch[chunk.sequences] if x.takes_snapshots)
        steps_of = collections.Counter(remembering)
        runner.cache.reserve_slots(sum(x.history.new_slots(n) for x, n in steps_of.items()))
        runner.cache.states.prepare_copy()
    return steps


def run(
    runner: Runner, batch: list[SequenceData], steps: list[Scheduled], tokens: list[int]
) -> list[Any]:
    """The results, for `Runner.wait`."""
    return [advance(runner, batch[x[1].sequences], x, tokens[x[1].tokens]) for x in steps]


def feed(data: SequenceData, tokens: list[int], logits: Logits) -> tuple[int, np.ndarray | None]:
    """Feed one sequence. Returns its length before, and the rows of logits."""
    runner, joined = data.runner, None
    with runner.lock:
        if runner.short_context:
            refeed_if_crossing([data], [len(tokens)])
        with InUse(data):
            start = data.length
            if len(tokens) == 1:
                results = [advance(runner, [data], runner.schedule_one(start, logits), tokens)]
            else:
                steps = prepare(runner, [data], [len(tokens)], logits)
                if logits == "all" and len(steps) > 1:
                    # Allocated before any step, so that running out of memory changes nothing.
                    joined = np.empty((len(tokens), runner.network.vocabulary), np.float32)
                results = run(runner, [data], steps, tokens)
    if joined is not None:
        for _, chunk in steps:  # each result is dropped, so that the logits are never held twice
            joined[chunk.tokens] = runner.wait(results.pop(0))
        return start, joined
    rows = runner.wait(results[-1])
    if rows is None or logits == "none":
        return start, None
    return start, rows[0] if rows.ndim == 3 else rows
