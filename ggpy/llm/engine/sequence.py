"""One stream of tokens through a model."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, Self, overload

import numpy as np

import ggpy as gg
from ggpy.llm.arguments import check_integer, check_tokens
from ggpy.llm.cache.overflow import CacheOverflowError
from ggpy.llm.cache.pools import Lease
from ggpy.llm.engine import saving
from ggpy.llm.engine.history import History, Snapshot
from ggpy.llm.engine.runner import Runner
from ggpy.llm.engine.step import Logits, Step
from ggpy.rounding import power_above
from ggpy.system.interrupts import Uninterrupted


class _Ahead(NamedTuple):
    """A token that recurrent states took in a step that failed on another sequence's overflow.

    They cannot give it back, so the sequence hands over these logits when it is fed again.
    """

    token: int
    logits: np.ndarray


class Sequence:
    """Holds a slot of the model's pools until it is closed or collected."""

    def __init__(
        self, runner: Runner, identity: Callable[[], saving.Identity], history: int
    ) -> None:
        self._runner = runner
        self._identity = identity
        self._length = 0
        self._is_torn = False
        self._ahead: _Ahead | None = None
        self._began_at_zero = True  # its recurrent states
        self._history = History(history)
        self._takes_snapshots = history > 0 and bool(runner.pools.recurrent)
        with runner.lock:
            self._slot = runner.take_slot()
        self._lease: Lease | None = Lease(runner.pools, self._slot)

    def __len__(self) -> int:
        return self._length

    def __bool__(self) -> bool:
        return True  # even before its first token

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> "Sequence":
        return self.fork()  # the default would put two sequences in one slot

    def close(self) -> None:
        # It takes no lock: the collector closes a generator's sequence in any thread, at any time.
        self._lease, self._history = None, History(0)

    @property
    def state(self) -> np.ndarray:
        """A copy of the recurrent states, layer by layer, as one flat array.

        After it is set, the earlier tokens cannot be rolled back.
        """
        with self._runner.lock, _InUse(self):
            return self._runner.pools.read_recurrent(self._slot)

    @state.setter
    def state(self, flat: np.ndarray) -> None:
        try:
            flat = np.asarray(flat, np.float32)
        except (TypeError, ValueError) as error:
            raise gg.ShapeError(f"state: expected an array of numbers: {error}") from None
        with self._runner.lock, _InUse(self), Uninterrupted():
            self._runner.pools.write_recurrent(self._slot, flat)
            self._history = History(self._history.limit, floor=self._length)
            self._began_at_zero = False

    @overload
    def feed(self, tokens: Iterable[int], logits: Literal[True, "all"] = True) -> np.ndarray: ...
    @overload
    def feed(self, tokens: Iterable[int], logits: Literal[False]) -> None: ...
    def feed(self, tokens: Iterable[int], logits: bool | str = True) -> np.ndarray | None:
        """Append tokens. Returns the logits after the last, after each ("all"), or nothing."""
        if logits not in (True, False, "all"):
            raise gg.Error(f'feed: logits must be True, False or "all", got {logits!r}')
        runner = self._runner
        ids = check_tokens(tokens, runner.network.vocabulary)
        if not ids:
            raise gg.Error("feed: expected at least one token, got none")
        if self._ahead and len(ids) == 1 and self._is_ahead_by(ids[0]):
            row = self._catch_up()
            return row[None] if logits == "all" else row if logits else None
        with runner.lock, _InUse(self):
            wanted: Logits = "all" if logits == "all" else "last"
            if not logits:
                wanted = "probe" if runner.can_overflow else "none"
            start, joined = self._length, None
            if len(ids) == 1 and wanted != "all":  # decoding, where every microsecond shows
                runner.check_room(self._length, 1)
                runner.reserve_length(self._length + 1)
                results = [self._advance(runner.step(1, 1, wanted), ids)]
            else:
                pieces = runner.pieces(self._length, ids, wanted)
                if wanted == "all" and pieces[0].step.shape[1] != len(ids):
                    # Before any step, so that a lack of memory moves nothing.
                    joined = np.empty((len(ids), runner.network.vocabulary), np.float32)
                if self._takes_snapshots and len(pieces) > 1:
                    self._history.before_steps(runner, len(pieces))
                results = [self._advance(*piece) for piece in pieces]
        if joined is not None:
            rows = self._join(joined, results, [len(piece.tokens) for piece in pieces])
        elif (padded := runner.wait(results[-1])) is not None:
            rows = padded[0]
        else:
            return None
        if runner.can_overflow and math.isnan(rows.item(-1)):
            self._undo(start, len(ids))
            raise CacheOverflowError([self])
        return rows if logits else None

    def fork(self) -> "Sequence":
        """An independent copy, with the same history."""
        with self._runner.lock, _InUse(self) as (history,):
            twin = Sequence(self._runner, self._identity, history.limit)
            self._runner.copier.fork(self._slot, twin._slot, self._length)
            twin._length, twin._history = self._length, history.copy()
            twin._began_at_zero = self._began_at_zero
            return twin

    def rollback(self, count: int) -> None:
        """Take back the last `count` tokens, which must lie within the history."""
        count, runner = check_integer("rollback", count, least=0), self._runner
        with runner.lock, _InUse(self):
            most = self._length - self._history.earliest(self._length)
            if count > most:
                raise gg.Error(
                    f"rollback: cannot take back {count} of {self._length} tokens, only {most}; "
                    f"the sequence was made with history={self._history.limit}"
                )
            if not count:
                return
            target = self._length - count
            history = self._history.cut(self._length, target)
            again = history.since_last_snapshot()
            start = target - len(again)
            pieces = runner.pieces(start, again, "none")
            snapshot = history.snapshots[-1].slot if history.snapshots else None
            runner.copier.prepare_rewind(runner.shelf, snapshot)
            with _Moving([self]):
                runner.copier.rewind(self._slot, start, runner.shelf, snapshot)
                for step, tokens in pieces:
                    runner.run(step, [self._slot], [start], tokens)
                    start += len(tokens)
                self._length, self._history = target, history

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the sequence and its history to a file, for `Model.restore`."""
        runner = self._runner
        with runner.lock, _InUse(self) as (history,):
            saved = saving.Saved(
                length=self._length,
                history=history.limit,
                earliest=history.earliest(self._length),
                tokens=list(history.tokens),
                state=runner.pools.read_recurrent(self._slot),
                caches=runner.pools.read_caches(self._slot, self._length),
                snapshots={
                    each.position: runner.shelf.read_recurrent(each.slot)
                    for each in history.snapshots
                },
            )
        saving.write(path, self._identity(), saved)

    def _is_ahead_by(self, token: int) -> bool:
        return bool(self._ahead and self._lease and self._ahead.token == token)

    def _catch_up(self) -> np.ndarray:
        assert self._ahead
        logits, self._ahead, self._length = self._ahead.logits, None, self._length + 1
        return logits

    def _can_undo(self, start: int, count: int) -> bool:
        if self._length != start + count:  # another thread has moved it since
            return False
        is_blank = start == 0 and self._began_at_zero
        in_history = self._history.earliest(self._length) <= start
        return not self._runner.pools.recurrent or is_blank or in_history

    def _undo(self, start: int, count: int) -> None:
        """Take back a feed that overflowed, or else lose the sequence."""
        runner = self._runner
        with runner.lock, _InUse(self), _Moving([self]):
            if not self._can_undo(start, count):
                self._is_torn = True
            elif not runner.pools.recurrent:
                runner.copier.rewind(self._slot, start, runner.shelf, None)
                self._length = start
            elif start == 0 and self._began_at_zero:
                runner.copier.clear(self._slot)
                self._length, self._history = 0, History(self._history.limit)
            else:
                self.rollback(count)

    def _join(self, joined: np.ndarray, results: list[Any], sizes: list[int]) -> np.ndarray:
        """Each result is dropped as it is copied, so that the logits are never held twice."""
        for size, end in zip(sizes, itertools.accumulate(sizes)):
            padded = self._runner.wait(results.pop(0))
            assert padded is not None
            joined[end - size : end] = padded[0, :size]
        return joined

    def _advance(self, step: Step, tokens: list[int]) -> Any:
        if self._takes_snapshots:
            self._history.before_step(self._runner, self._slot, self._length)
        with _Moving([self]):
            result = self._runner.run(step, [self._slot], [self._length], tokens)
            self._length += len(tokens)
            if self._takes_snapshots:
                self._history.tokens += tokens
        return result


class _InUse:
    """Their slots and histories last through this block, even if another thread closes them."""

    def __init__(self, *sequences: Sequence) -> None:
        self._histories = [sequence._history for sequence in sequences]
        self._leases = [sequence._lease for sequence in sequences]
        if not all(self._leases):
            self._leases.clear()  # a traceback would keep them
            raise gg.Error("the sequence is closed")
        if any(sequence._is_torn for sequence in sequences):
            self._leases.clear()
            raise gg.Error("the sequence's state is lost, as a step failed and could not be undone")
        for sequence in sequences:
            if sequence._ahead:
                self._leases.clear()
                raise gg.Error(
                    "the sequence was in a step that overflowed, and its recurrent states cannot "
                    f"go back; feed it that step's token, {sequence._ahead.token}, again"
                )

    def __enter__(self) -> list[History]:
        return self._histories

    def __exit__(self, *exception: object) -> None:
        pass


class _Moving(Uninterrupted):
    """In this block the sequences' states and lengths change together, or the states are lost."""

    def __init__(self, sequences: list[Sequence]) -> None:
        self._sequences = sequences

    def __exit__(self, *exception: object) -> None:
        if exception[0] is not None:
            for sequence in self._sequences:
                sequence._is_torn = True
        super().__exit__(*exception)


def restore_into(sequence: Sequence, saved: saving.Saved) -> None:
    """Fill a new sequence."""
    runner, snapshots = sequence._runner, []
    with runner.lock:
        runner.reserve_length(saved.length)
        runner.pools.write_recurrent(sequence._slot, saved.state)
        runner.pools.write_caches(sequence._slot, saved.caches)
        for position, state in saved.snapshots.items():
            snapshots.append(Snapshot(runner, position))
            runner.shelf.write_recurrent(snapshots[-1].slot, state)
        sequence._length, sequence._began_at_zero = saved.length, not saved.state.any()
        sequence._history = History(saved.history, saved.earliest, snapshots, saved.tokens)


def feed_relayed(sequence: Sequence) -> None:
    """Append the token in the relay, without waiting. The caller holds the lock, and made room."""
    assert not sequence._takes_snapshots  # a history needs its tokens on the host
    sequence._advance(sequence._runner.step(1, 1, "relayed"), [0])


def step_together(runner: Runner, tokens: Mapping[Sequence, int]) -> dict[Sequence, np.ndarray]:
    """Append one token to each sequence. Nothing moves unless all of them can."""
    if not isinstance(tokens, Mapping):
        raise gg.Error(f"step: expected {{sequence: token}}, got a {type(tokens).__name__}")
    sequences = list(tokens)
    ids = check_tokens(list(tokens.values()), runner.network.vocabulary)
    for sequence in sequences:
        if not isinstance(sequence, Sequence) or sequence._runner is not runner:
            raise gg.Error(f"step: {sequence!r} is not a sequence of this model")
    if any(x._ahead and x._is_ahead_by(token) for x, token in zip(sequences, ids)):
        return _step_again(runner, dict(zip(sequences, ids)))
    with runner.lock, _InUse(*sequences):
        slots, starts = [x._slot for x in sequences], [x._length for x in sequences]
        longest = max(starts, default=0)
        runner.check_room(longest, 1)
        runner.reserve_length(longest + 1)
        most = runner.largest_step
        groups = [slice(at, at + most) for at in range(0, len(ids), most)]
        steps = [runner.step(power_above(len(ids[group])), 1, "last") for group in groups]
        for sequence in sequences:
            if sequence._takes_snapshots:
                sequence._history.before_step(runner, sequence._slot, sequence._length)
        results = []
        for step, group in zip(steps, groups):
            with _Moving(sequences[group]):
                results.append(runner.run(step, slots[group], starts[group], ids[group]))
                for sequence, token in zip(sequences[group], ids[group]):
                    sequence._length += 1
                    if sequence._takes_snapshots:
                        sequence._history.tokens.append(token)
    rows: dict[Sequence, np.ndarray] = {}
    for result, group in zip(results, groups):
        logits = runner.wait(result)
        assert logits is not None
        rows.update(zip(sequences[group], logits))  # views: they are copied once, from the device
    if runner.can_overflow and (failed := [x for x in sequences if math.isnan(rows[x].item(-1))]):
        with runner.lock:
            for sequence, start, token in zip(sequences, starts, ids):
                if sequence not in failed and not sequence._can_undo(start, 1):
                    sequence._length -= 1
                    sequence._ahead = _Ahead(token, rows[sequence].copy())
                elif sequence._lease:
                    sequence._undo(start, 1)
        raise CacheOverflowError(failed)
    return rows


def _step_again(runner: Runner, tokens: dict[Sequence, int]) -> dict[Sequence, np.ndarray]:
    """Those that are ahead by this very token only catch up."""
    behind = {x: token for x, token in tokens.items() if not x._is_ahead_by(token)}
    rows = step_together(runner, behind)
    return {x: rows[x] if x in behind else x._catch_up() for x in tokens}
