"""The engine's record of one sequence, and the changes that keep it consistent with its slot."""

import contextlib
import sys
from typing import Any, NamedTuple

import numpy as np

import ggpy as gg
from ggpy.llm.cache.allocator import SlotHandle
from ggpy.llm.engine.history import History
from ggpy.llm.engine.runner import Runner, Scheduled
from ggpy.system.interrupts import Uninterrupted


class Pending(NamedTuple):
    """Tokens that recurrent states consumed in a step that another sequence's overflow failed.

    The states cannot go back, so these logits are returned when the tokens are fed again.
    """

    tokens: list[int]
    logits: np.ndarray


class SequenceData:
    def __init__(self, runner: Runner, handle: SlotHandle, history: int) -> None:
        self.runner = runner
        self.length = 0
        self.is_lost = False
        self.pending: Pending | None = None
        self.began_at_zero = True  # whether its recurrent states started as zeros
        self.history = History(history)
        self.first_tokens: list[int] = []  # those within the network's `short_context`
        self.takes_snapshots = history > 0 and runner.is_recurrent
        self.slot = handle.slot
        self.handle: SlotHandle | None = handle

    @classmethod
    def empty(cls, runner: Runner, history: int) -> "SequenceData":
        with runner.lock:
            handle = runner.cache.blank_slot()
        return cls(runner, handle, history)

    @property
    def longest_history(self) -> int:
        """A bound on the tokens that a rollback takes from its caches."""
        return sys.maxsize if self.takes_snapshots else self.history.limit

    def fork(self) -> "SequenceData":
        runner = self.runner
        with runner.lock, InUse(self) as (history,):
            twin = SequenceData(runner, runner.cache.fork(self.slot, self.length), history.limit)
            twin.length, twin.history = self.length, history.copy()
            twin.began_at_zero, twin.first_tokens = self.began_at_zero, list(self.first_tokens)
            return twin

    def rollback(self, count: int) -> None:
        runner = self.runner
        with runner.lock, InUse(self):
            most = self.length - self.history.earliest(self.length)
            if count > most:
                raise gg.Error(
                    f"rollback: cannot take back {count} of {self.length} tokens, only {most}; "
                    f"the sequence was made with history={self.history.limit}"
                )
            if not count:
                return
            target = self.length - count
            history = self.history.cut(self.length, target)
            again = history.since_last_snapshot()
            start = target - len(again)
            runner.cache.prepare_truncate(self.slot, start, target)
            steps = runner.schedule([start], [len(again)], "none") if again else []
            if steps:  # to make room for them, the copy's plan may have gone
                runner.cache.prepare_truncate(self.slot, start, target)
            runner.cache.states.prepare_copy()
            for step, _ in steps:
                step.record()
            with Updating([self]):
                if history.snapshots:
                    runner.cache.states.copy(history.snapshots[-1].slot, self.slot)
                runner.cache.truncate(self.slot, start)
                for step, chunk in steps:
                    at = start + chunk.tokens.start
                    runner.run((step, chunk), [self.slot], [at], again[chunk.tokens])
                self.length, self.history = target, history

    def is_pending(self, tokens: list[int]) -> bool:
        return bool(self.pending and self.handle and self.pending.tokens == tokens)

    def take_pending(self) -> np.ndarray:
        assert self.pending
        (tokens, logits), self.pending = self.pending, None
        self.length += len(tokens)
        return logits

    def can_undo(self, start: int, count: int) -> bool:
        if self.length != start + count:  # another thread has moved it since
            return False
        is_blank = start == 0 and self.began_at_zero
        in_history = self.history.earliest(self.length) <= start
        can_be_cut = not self.runner.is_recurrent and self.runner.cache.earliest(self.slot) <= start
        return can_be_cut or is_blank or in_history

    def undo(self, start: int, count: int) -> None:
        """Take back tokens that overflowed. If that is impossible, mark the sequence as lost."""
        runner = self.runner
        with runner.lock, InUse(self), Updating([self]):
            if not self.can_undo(start, count):
                self.is_lost = True
            elif not runner.is_recurrent or (start == 0 and self.began_at_zero):
                runner.cache.prepare_truncate(self.slot, start, start)
                runner.cache.truncate(self.slot, start)
                self.length = start
                self.history.floor = max(self.history.floor, runner.cache.earliest(self.slot))
                if runner.is_recurrent:
                    runner.cache.states.copy(None, self.slot)
                    self.history = History(self.history.limit)
            else:
                self.rollback(count)


def advance(
    runner: Runner, batch: list[SequenceData], scheduled: Scheduled, tokens: list[int]
) -> Any:
    """Run one step on its sequences and tokens. The caller holds the lock, and has made room."""
    slots, starts = [], []
    for data in batch:
        slots.append(data.slot)
        starts.append(data.length)
        if data.takes_snapshots:
            data.history.before_step(runner.cache, data.slot, data.length)
    runner.cache.slide(slots, (data.history.first_state(data.length) for data in batch))
    scheduled[0].record()
    counts, done = scheduled[1].counts, 0
    with Updating(batch):
        result = runner.run(scheduled, slots, starts, tokens)
        for data, count in zip(batch, counts):
            if (room := runner.short_context - data.length) > 0:
                data.first_tokens[data.length :] = tokens[done : done + min(count, room)]
            data.length += count
            if data.takes_snapshots:
                data.history.tokens += tokens[done : done + count]
            done += count
    return result


class InUse(contextlib.nullcontext[list[History]]):
    """Keeps the sequences' slots and histories alive, even if another thread closes them."""

    def __init__(self, *sequences: SequenceData) -> None:
        super().__init__([sequence.history for sequence in sequences])
        self._handles = [sequence.handle for sequence in sequences]
        if not all(self._handles):
            problem = "the sequence is closed"
        elif any(sequence.is_lost for sequence in sequences):
            problem = "the sequence's state is lost, as a step failed and could not be undone"
        elif pending := [sequence.pending for sequence in sequences if sequence.pending]:
            tokens = pending[0].tokens
            fed = f"token, {tokens[0]}," if len(tokens) == 1 else f"{len(tokens)} tokens"
            problem = (
                "the sequence was in a step that overflowed, and its recurrent states or sliding "
                f"windows cannot go back; feed it that step's {fed} again"
            )
        else:
            return
        self._handles.clear()  # a traceback would keep the slots
        raise gg.Error(problem)


class Updating(Uninterrupted):
    """In this block the sequences' states and lengths change together, or the states are lost."""

    def __init__(self, sequences: list[SequenceData]) -> None:
        self._sequences = sequences

    def __exit__(self, *exception: object) -> None:
        if exception[0] is not None:
            for sequence in self._sequences:
                sequence.is_lost = True
        super().__exit__(*exception)
