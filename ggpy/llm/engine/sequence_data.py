"""The engine's record of one sequence, and the changes that keep it consistent with its slot."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

import ggpy as gg
from ggpy.llm.cache.pools import SlotHandle
from ggpy.llm.engine.history import History
from ggpy.llm.engine.runner import Runner
from ggpy.llm.engine.step import Step
from ggpy.system.interrupts import Uninterrupted


class Pending(NamedTuple):
    """A token that recurrent states consumed in a step that another sequence's overflow failed.

    The states cannot go back, so these logits are returned when the token is fed again.
    """

    token: int
    logits: np.ndarray


class SequenceData:
    def __init__(self, runner: Runner, history: int) -> None:
        self.runner = runner
        self.length = 0
        self.is_lost = False
        self.pending: Pending | None = None
        self.began_at_zero = True  # whether its recurrent states started as zeros
        self.history = History(history)
        self.takes_snapshots = history > 0 and bool(runner.pools.recurrent)
        with runner.lock:
            self.slot = runner.take_slot()
        self.handle: SlotHandle | None = SlotHandle(runner.pools, self.slot)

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
            chunks = runner.prefill_chunks(start, again, "none")
            snapshot = history.snapshots[-1].slot if history.snapshots else None
            runner.slot_ops.prepare_rewind(snapshot)
            with Updating([self]):
                runner.slot_ops.rewind(self.slot, start, snapshot)
                for step, tokens in chunks:
                    runner.run(step, [self.slot], [start], tokens)
                    start += len(tokens)
                self.length, self.history = target, history

    def decode_on_device(self) -> None:
        """Append the token in the sampler buffers. The caller holds the lock and has made room."""
        assert not self.takes_snapshots  # a history needs its tokens on the host
        self.advance(self.runner.step(1, 1, "on_device"), [0])

    def is_pending(self, token: int) -> bool:
        return bool(self.pending and self.handle and self.pending.token == token)

    def take_pending(self) -> np.ndarray:
        assert self.pending
        logits, self.pending, self.length = self.pending.logits, None, self.length + 1
        return logits

    def can_undo(self, start: int, count: int) -> bool:
        if self.length != start + count:  # another thread has moved it since
            return False
        is_blank = start == 0 and self.began_at_zero
        in_history = self.history.earliest(self.length) <= start
        return not self.runner.pools.recurrent or is_blank or in_history

    def undo(self, start: int, count: int) -> None:
        """Take back tokens that overflowed. If that is impossible, mark the sequence as lost."""
        runner = self.runner
        with runner.lock, InUse(self), Updating([self]):
            if not self.can_undo(start, count):
                self.is_lost = True
            elif not runner.pools.recurrent:
                runner.slot_ops.rewind(self.slot, start, None)
                self.length = start
            elif start == 0 and self.began_at_zero:
                runner.slot_ops.clear(self.slot)
                self.length, self.history = 0, History(self.history.limit)
            else:
                self.rollback(count)

    def advance(self, step: Step, tokens: list[int]) -> Any:
        if self.takes_snapshots:
            self.history.before_step(self.runner, self.slot, self.length)
        with Updating([self]):
            result = self.runner.run(step, [self.slot], [self.length], tokens)
            self.length += len(tokens)
            if self.takes_snapshots:
                self.history.tokens += tokens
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
            problem = (
                "the sequence was in a step that overflowed, and its recurrent states cannot "
                f"go back; feed it that step's token, {pending[0].token}, again"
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
